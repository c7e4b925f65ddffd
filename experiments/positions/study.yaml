question: Do sinusoids extrapolate to twice the training length, and is order lost with no positions?
# Training and validation have up to 14 words. Two of the report's five length groups lie within that.
base:
  - data=toy
  - data.words=[3,14]
  - data.test_words=[3,31]
  - data.scored_pairs=500
  - data.batch_tokens=500
  - model.width=64
  - model.layers=2
  - model.ff_width=128
  - model.dropout=0.0
  - optim.lr=1e-2
  - trainer.max_steps=600
  - trainer.val_check_interval=300
axes:
  model.positions: [sinusoidal, learned, rotary, none]
seeds: [0, 1, 2]
metric: test/bleu

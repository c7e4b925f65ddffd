question: Does attention translate better than one fixed vector?
base:
  - data=toy
  - data.batch_tokens=500
  - model.width=64
  - model.dropout=0.0
  - optim.lr=1e-2
  - trainer.max_steps=400
variants:
  seq2seq: [model=seq2seq]
  bahdanau: [model=bahdanau]
  transformer: [model=transformer, model.layers=2, model.ff_width=128]
seeds: [0, 1, 2]
baseline: seq2seq
metric: test/bleu

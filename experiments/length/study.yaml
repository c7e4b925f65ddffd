question: Does a fixed vector fail beyond about 20 words, while attention does not?
# Training has sentences of every length that is tested. The fixed-vector models get four times the updates,
# which favours them.
base:
  - data=toy
  - data.words=[4,38]
  - data.train_pairs=50000
  - data.scored_pairs=500
  - data.batch_tokens=500
  - model.dropout=0.0
  - trainer.val_check_interval=2000
variants:
  fixed_64: [model=seq2seq, model.width=64, optim.lr=1e-2, trainer.max_steps=2000]
  fixed_128: [model=seq2seq, model.width=128, optim.lr=5e-3, trainer.max_steps=2000]
  attention_64: [model=bahdanau, model.width=64, optim.lr=1e-2, trainer.max_steps=500]
seeds: [0, 1, 2]
baseline: attention_64
metric: test/bleu

question: Did each step from IBM Model 1 to the Transformer improve translation?
# Every network has about 1.5 million parameters, and trains for about 30 epochs. It is sized for a GPU.
# All get the default optimiser, Muon.
base:
  - data=multi30k
  - data.vocab_size=4000
  - data.batch_tokens=8000
  - model.dropout=0.2
  - optim.momentum=0.9
  - optim.weight_decay=0.15
  - trainer.max_steps=2000
variants:
  ibm1: [model=ibm1]
  seq2seq: [model=seq2seq, model.width=192]
  bahdanau: [model=bahdanau, model.width=176]
  bytenet: [model=bytenet, model.width=192]
  convs2s: [model=convs2s, model.width=128]
  transformer: [model=transformer, model.width=128, model.layers=3, model.ff_width=256]
baseline: {seq2seq: ibm1, bahdanau: seq2seq, bytenet: bahdanau, convs2s: bahdanau, transformer: convs2s}
tune: {optim.lr: [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2, 8e-2]}
tune_steps: 600
seeds: [0, 1, 2]
metric: test/bleu

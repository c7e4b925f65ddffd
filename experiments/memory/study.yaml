question: Does a plain RNN forget, do gates help, and does attention ignore distance?
# The head reads the last step, and the recurrences read left to right, so the state must retain the first input
# over the whole sequence.
code: .
base:
  - data=first_sign
  - data.batch_examples=32
  - model.width=32
  - model.layers=1
  - model.dropout=0.0
  - optim=adamw
  - trainer.max_steps=600
  - trainer.val_check_interval=200
axes:
  data.length: [10, 20, 40, 160]
  model:
    rnn: [model=seq2seq, model.bidirectional=false, model.cell=rnn]
    gru: [model=seq2seq, model.bidirectional=false, model.cell=gru]
    lstm: [model=seq2seq, model.bidirectional=false, model.cell=lstm]
    lstm_open: [model=open_lstm]
    transformer: [model=transformer, model.heads=2, model.ff_width=64]
baseline: {model: rnn}  # At the same length.
tune: {optim.lr: [3e-3, 1e-2, 3e-2]}
seeds: [0, 1, 2, 3, 4]
metric: test/accuracy

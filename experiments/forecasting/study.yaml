question: Do Transformers beat LSTMs on ETTh1, and do both beat simple baselines?
# The LSTM and the Transformer get the same head, on all steps. The report adds last_value and seasonal automatically.
base:
  - data=etth1
  - data.lookback=96
  - data.batch_windows=32
  - trainer.max_steps=600
  - trainer.val_check_interval=100
variants:
  linear: [model=linear]
  lstm: [model=seq2seq, model.cell=lstm, model.width=32, model.layers=1, task.head=all]
  transformer: [model=transformer, model.width=32, model.layers=1, model.ff_width=64, task.head=all]
  patchtst: [model=patchtst, model.layers=1]
baseline: {lstm: linear, transformer: lstm, patchtst: lstm}
tune: {optim.lr: [3e-4, 1e-3, 3e-3]}
seeds: [0, 1, 2, 3, 4]
metric: test/mse

question: Which model forecasts this series best?
# For your own file: seqlab study forecast data=csv data.path=FILE.csv
# The report adds the baselines last_value, seasonal and linear automatically.
base: [data=sine]
variants:
  linear: [model=linear]
  linear_mlp: [model=linear_mlp]
  seq2seq: [model=seq2seq, model.width=32]
  bahdanau: [model=bahdanau, model.width=32]
  transformer: [model=transformer, model.width=32, model.layers=2, model.ff_width=64]
  patchtst: [model=patchtst]
seeds: [0, 1, 2]
baseline: linear
metric: test/mse

question: Does PatchTST beat least squares on ETTh1?
base: [recipe=patchtst_etth1]
axes:
  data.horizon: [96, 192, 336, 720]
  model: [patchtst, linear]
tune:  # Long horizons overfit sooner, so the number of updates is tuned for each variant.
  trainer.max_steps: [100, 200, 400]
  task.objective: [mse, mae]
seeds: [0, 1, 2]
baseline: {model: linear}  # At the same horizon.
metric: test/mse

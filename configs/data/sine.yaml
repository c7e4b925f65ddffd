# @package _global_
# Synthetic: 3 sin(0.05 t) + 0.1 t plus noise, for t from 0 to 2,000 in steps of 0.1.
defaults:
  - /task: forecasting
  - _self_

data:
  _target_: seqlab.tasks.forecasting.sine.Sine
  noise: 0.3
  seed: 0  # Of the noise, which is the same for every training seed.
  lookback: 24
  horizon: 3
  default_steps: 500

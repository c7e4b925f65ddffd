# @package _global_
# Hourly load and oil temperature of an electricity transformer (Zhou et al. 2021), with the published split.
defaults:
  - /task: forecasting
  - _self_

data:
  _target_: seqlab.tasks.forecasting.csv_series.DownloadedSeries
  base_url: https://raw.githubusercontent.com/zhouhaoyi/ETDataset/1d16c8f4f943005d613b5bc962e9eeb06058cf07/ETT-small/
  name: ett/ETTh1.csv
  split: [8640, 2880, 2880]
  lookback: 336
  horizon: 96
  batch_windows: 128
  default_steps: 400

# @package _global_
# Your own series: data.path=FILE.csv
defaults:
  - /task: forecasting
  - _self_

data:
  _target_: seqlab.tasks.forecasting.csv_series.CsvSeries
  default_steps: 500

# @package _global_
# The second transformer of the same data set.
defaults:
  - etth1
  - _self_

data:
  name: ett/ETTh2.csv

# @package _global_
defaults: [fashion, _self_]
data:
  _target_: points.Points
  points: 128

# @package _global_
# A synthetic substitute for Fashion-MNIST.
defaults: [images, _self_]
data:
  _target_: points.ShapePoints
  points: 48
  batch_examples: 32
  default_steps: 100

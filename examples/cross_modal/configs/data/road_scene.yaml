# @package _global_
task:
  _target_: sharpening.Sharpening
data:
  _target_: sharpening.RoadScene
  folder: data/RoadScene  # A clone of github.com/hanna-xu/RoadScene. null: synthetic shapes.
  scale: 8                # The downsampling factor of the thermal image.
  displacement: 4         # The maximum shift of the visible image along each axis, in pixels.
  crop: 80
  batch_examples: 4
  default_steps: 2000

# @package _global_
task:
  _target_: denoising.Denoising
data:
  _target_: denoising.NoisyImages
  folder: data/DnCNN  # A clone of github.com/cszn/DnCNN. null: synthetic shapes.
  sigma: 25           # The standard deviation of the noise, for pixel values from 0 to 255.
  crop: 64
  batch_examples: 4
  default_steps: 5000

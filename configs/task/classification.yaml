# @package _global_
task:
  _target_: seqlab.tasks.classification.Classification
  pooling: mean  # How the encoder's states are pooled: mean or last.
  label_smoothing: 0.0

data:
  batch_examples: 64

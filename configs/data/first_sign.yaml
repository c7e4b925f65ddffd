# @package _global_
# Synthetic: random numbers, whose class is the sign of the first.
defaults:
  - /task: classification
  - _self_

task:
  pooling: last  # The model must then carry the sign through the whole sequence.

data:
  _target_: seqlab.tasks.classification.first_sign.FirstSign
  length: 50
  train_examples: 20000
  scored_examples: 1000  # In each of val and test.
  seed: 0                # Of the numbers, which are the same for every training seed.
  default_steps: 300

# @package _global_
# Your own images: data.train=DIRECTORY, with a subdirectory for each class, or data.train=[images_file,labels_file] in IDX form.
defaults:
  - /task: classification
  - _self_

data:
  _target_: seqlab.tasks.classification.images.Images
  train: null
  val: null    # null: held out from train.
  test: null
  size: null   # Resize to this many pixels a side. null: unchanged if all have one size of at most 64.
  patch: null  # Pixels a side. null: 7, or an eighth of the image if that is more.
  bit_depth: null  # The bits that 16-bit images use, such as 12. null: those that the training images use.
  batch_examples: 128
  default_steps: 2000

# @package _global_
task:
  _target_: speech.Recognition
  label_smoothing: 0.1
search:
  beam: 4
  length_penalty: 1.0
  max_ratio: 1.0
  max_extra: 2
  max_length: 24
data:
  _target_: digits.SpokenDigits
  folder: data/free-spoken-digit-dataset  # A clone of github.com/Jakobovski/free-spoken-digit-dataset. null: synthetic tones.
  val_speaker: theo
  test_speaker: yweweler
  most_digits: 5       # The maximum number of digits in a string.
  train_strings: 6000  # The minimum number of training strings.
  batch_examples: 16
  default_steps: 3000

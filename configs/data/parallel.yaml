# @package _global_
# Your own files: data.train=[source_file,target_file] or data.train=FILE.tsv
defaults:
  - /task: translation
  - _self_

data:
  _target_: seqlab.tasks.translation.data.Parallel
  default_steps: 2000

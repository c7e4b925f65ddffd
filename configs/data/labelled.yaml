# @package _global_
# Your own texts and labels: data.train=FILE.csv
defaults:
  - /task: classification
  - _self_

optim:
  lr: 1.0e-3

data:
  _target_: seqlab.tasks.classification.labelled.Labelled
  train: null
  val: null         # null: held out from train.
  test: null
  columns: null     # [text,label] or [text,text_2,label], by name or by number. null: by the usual names.
  header: null      # Whether a table has a header. null: by its names.
  missing: null     # Labels that mean "no label", such as [-1]. Their rows are left out. []: every label is a class.
  encoding: null    # null: UTF-8.
  sheet: null       # Of a workbook that has several.
  vocab_size: 8000  # The maximum. A small corpus gives fewer tokens.
  max_length: 512   # Texts are truncated to this many tokens. The audit counts the texts that reach it.
  batch_examples: 32
  default_steps: 500

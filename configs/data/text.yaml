# @package _global_
# Language modelling, on data.train=FILE or on one side of a corpus: data.preset=multi30k data.lang=en
task:
  _target_: seqlab.tasks.language.LanguageModelling
  mask_share: 0.15  # Of the tokens, for a model that is only an encoder.

data:
  _target_: seqlab.tasks.language.data.Text
  train: null         # Each line of a text file, or each document of a table, is one sequence.
  val: null           # null: the preset's, or held out from train.
  test: null
  more_train: {}      # Further training text: +data.more_train.NAME=FILE
  columns: null       # The table's text column. null: found by its name.
  header: null        # Whether a table has a header. null: inferred from the names.
  encoding: null      # null: UTF-8.
  sheet: null         # The sheet to read, if a workbook has several.
  tokenizer: null     # The path of a sentencepiece model. null: one is fitted on the training text.
  preset: null        # multi30k, multi30k_tok, mafand or toy
  lang: null          # null: the preset's source language.
  vocab_size: 4000    # An upper limit: a small corpus yields fewer pieces.
  batch_tokens: 2000
  max_length: 1024    # Training drops, and counts, lines with more pieces. Documents are cut at line ends to fit.
  default_steps: 1000

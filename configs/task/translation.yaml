# @package _global_
task:
  _target_: seqlab.tasks.translation.Translation
  label_smoothing: 0.1
  token_dropout: 0.0    # The fraction of source and decoder input tokens that training drops.
  tie_embeddings: true  # One table for the source, the target and the output layer.

search:
  beam: 5
  length_penalty: 1.0  # Outputs are ranked by log-probability / length ** length_penalty.
  # An output has at most max_ratio * its source's tokens + max_extra tokens, and never more than max_length.
  max_ratio: 2.0
  max_extra: 10
  max_length: 1024

data:
  # Each is [source_file,target_file] or one table. null: the preset's, or held out from train.
  train: null
  val: null             # This and test may list further references: [source_file,reference_1,reference_2].
  test: null
  more_train: {}        # Further training corpora: +data.more_train.NAME=FILE
  columns: null         # The table's source and reference columns. null: found in its header, or [1,2].
  header: null          # Whether a table has a header. null: inferred from the names; a TSV file may have none.
  encoding: null        # null: UTF-8.
  sheet: null           # The sheet to read, if a workbook has several.
  src_lang: null
  tgt_lang: null
  tokenizer: null       # The path of a sentencepiece model. null: one is fitted on the training text.
  bleu_tokenizer: null  # null: by the target's language or script.
  vocab_size: 8000      # For both languages. An upper limit: a small corpus yields fewer pieces.
  batch_tokens: 2000    # The mean number of non-padding target tokens in a micro-batch, at most.
  max_length: 256       # Training drops, and counts, pairs with more pieces on either side.

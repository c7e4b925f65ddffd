# @package _global_
# Synthetic English-German, generated from a small grammar.
defaults:
  - /task: translation
  - _self_

data:
  _target_: seqlab.tasks.translation.toy.Toy
  src_lang: en
  tgt_lang: de
  words: [4, 20]    # The minimum and maximum number of English words in a sentence.
  test_words: null  # Other lengths for the test set.
  train_pairs: 20000
  scored_pairs: 300  # In each of val and test.
  seed: 0            # Of the text, which is the same for every training seed.
  vocab_size: 1200
  default_steps: 300  # The number of updates, unless trainer.max_steps, max_epochs or max_time is set.

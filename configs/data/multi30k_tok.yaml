# @package _global_
# Multi30k as its authors lowercased and tokenised it: the form that most published scores use.
defaults:
  - /task: translation
  - _self_

data:
  _target_: seqlab.tasks.translation.presets.Downloaded
  base_url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok/
  pattern: multi30k_tok/{split}.lc.norm.tok.{lang}
  src_lang: en
  tgt_lang: de
  val_set: val
  test_set: test_2016_flickr  # Or test_2017_flickr, test_2017_mscoco.
  bleu_tokenizer: none
  default_steps: 2000

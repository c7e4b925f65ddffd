# @package _global_
# Image captions in en, de and fr (Elliott et al. 2016), as raw text.
defaults:
  - /task: translation
  - _self_

data:
  _target_: seqlab.tasks.translation.presets.Downloaded
  base_url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/
  pattern: multi30k/{split}.{lang}.gz
  src_lang: en
  tgt_lang: de
  val_set: val
  test_set: test_2016_flickr  # Or test_2017_flickr, test_2017_mscoco, test_2018_flickr.
  default_steps: 2000

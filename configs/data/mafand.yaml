# @package _global_
# English-Swahili news from MAFAND-MT (Adelani et al. 2022).
defaults:
  - /task: translation
  - _self_

data:
  _target_: seqlab.tasks.translation.presets.Downloaded
  base_url: https://raw.githubusercontent.com/masakhane-io/lafand-mt/d441f8b063d63e95eafb72e84317359e27abf95e/data/text_files/en-swa/
  pattern: mafand/{split}.{lang}
  src_lang: en
  tgt_lang: swa
  val_set: dev
  test_set: test
  default_steps: 4000

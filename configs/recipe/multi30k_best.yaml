# @package _global_
# A good score on tokenised Multi30k within an hour on two cores: a small, deep model, much regularised.
defaults:
  - override /data: multi30k_tok
  - override /model: transformer
  - override /optim: muon

data:
  vocab_size: 6000
  batch_tokens: 4000
model:
  width: 128
  layers: 4
  heads: 4
  ff_width: 384
  positions: rotary
  dropout: 0.25
task:
  token_dropout: 0.1
search:
  length_penalty: 2.0  # With 1, its outputs are 3% shorter than the validation set's references.
optim:
  lr: 5.0e-3
  warmup_share: 0.04
  weight_decay: 0.15
trainer:
  max_steps: 4200
  val_check_interval: 600
  average_decay: 0.997

# @package _global_
# About 35 cased BLEU on Multi30k as soon as two cores can. So short a run is too brief to overfit.
defaults:
  - override /data: multi30k
  - override /model: transformer
  - override /optim: muon

data:
  vocab_size: 4000
  batch_tokens: 1500
model:
  width: 128
  layers: 2
  heads: 4
  ff_width: 384
  positions: rotary
  dropout: 0.0
optim:
  lr: 1.0e-2
  momentum: 0.9
  weight_decay: 0.15
trainer:
  max_steps: 900
  val_check_interval: 450

# @package _global_
# The textbook Transformer forecaster.
defaults:
  - override /data: sine
  - override /model: transformer
  - override /optim: adamw

data:
  batch_windows: 32
model:
  width: 64
  layers: 2
  heads: 4
  ff_width: 128
  norm: pre
  activation: gelu
  bias: true
  dropout: 0.1
  attention_dropout: 0.1
  ff_dropout: 0.1
task:
  head: last
optim:
  lr: 1.0e-3
  weight_decay: 1.0e-4
  betas: [0.9, 0.999]
  schedule: one_cycle
  warmup_share: 0.3
trainer:
  max_epochs: 20
  gradient_clip_val: 1.0

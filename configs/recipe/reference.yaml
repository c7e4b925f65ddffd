# @package _global_
# The Transformer on which speed is compared with other toolkits.
defaults:
  - override /data: multi30k
  - override /model: transformer
  - override /optim: adamw

data:
  vocab_size: 8000
  batch_tokens: 1800
model:
  width: 256
  layers: 3
  heads: 4
  ff_width: 1024
  norm: pre
  positions: sinusoidal
  activation: relu
  dropout: 0.1
  attention_dropout: 0.1
  ff_dropout: 0.1

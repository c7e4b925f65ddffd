# @package _global_
# The base model of Vaswani et al. 2017, with its optimiser and schedule. Bring the data: it was made for WMT14.
defaults:
  - override /model: transformer
  - override /optim: adamw

data:
  vocab_size: 37000
  batch_tokens: 3125  # Eight make the paper's 25,000.
model:
  width: 512
  layers: 6
  heads: 8
  ff_width: 2048
  norm: post
  positions: sinusoidal
  activation: relu
  bias: true
  dropout: 0.1
optim:
  schedule: inverse_sqrt
  warmup: 4000
  lr: 6.9877e-4  # The peak of the paper's equation 3: (512 * 4000) ** -0.5
  weight_decay: 0.0
  betas: [0.9, 0.98]
  eps: 1.0e-9
search:
  beam: 4
  length_penalty: 0.6  # The paper divides by ((5 + length) / 6) ** 0.6, and seqlab by length ** 0.6.
  max_ratio: 1.0
  max_extra: 50
trainer:
  max_steps: 100000
  accumulate_grad_batches: 8
  gradient_clip_val: null
  average_decay: 0.9997  # In place of the paper's mean of the last five checkpoints.

# @package _global_
# The best of 30 settings on ETTh1's validation part, at horizon 96.
defaults:
  - override /data: etth1
  - override /model: patchtst
  - override /optim: muon

data:
  batch_windows: 128
model:
  layers: 1
  norm: pre
optim:
  lr: 1.0e-3
trainer:
  max_steps: 400
  val_check_interval: 50

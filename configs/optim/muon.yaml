defaults:
  - adamw
  - _self_

_target_: seqlab.training.optimization.Muon
lr: 3.0e-3
momentum: 0.95

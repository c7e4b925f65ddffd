defaults:
  - transformer
  - _self_

_target_: distance_penalty.DistancePenalty

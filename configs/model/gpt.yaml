defaults:
  - transformer
  - _self_

_target_: seqlab.models.gpt.GPT
width: 192
layers: 4
ff_width: 512
positions: rotary
activation: gelu

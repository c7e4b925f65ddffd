defaults:
  - transformer
  - _self_

_target_: seqlab.models.vit.ViT
width: 96
layers: 4
ff_width: 256
positions: learned
activation: gelu
dropout: 0.0

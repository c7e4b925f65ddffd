_target_: seqlab.models.linear_mlp.LinearMLP
width: 256
layers: 1
dropout: 0.1

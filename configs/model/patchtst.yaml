_target_: seqlab.models.patchtst.PatchTST
width: 16
layers: 3
heads: 4
ff_width: 128
norm: pre   # pre, or post as in the paper
dropout: 0.3
patch: 16   # Steps in a patch.
stride: 8

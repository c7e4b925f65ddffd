_target_: restormer.Restormer
width: 32           # The first level's width. Each coarser level doubles the width and the heads.
heads: 1
depths: [1, 1, 1]   # The number of blocks at each level, in the encoder and again in the decoder.
attention: channel  # channel or spatial

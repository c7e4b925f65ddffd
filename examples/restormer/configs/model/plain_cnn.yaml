_target_: restormer.PlainCNN
width: 64
blocks: 5  # Residual blocks of two convolutions each.

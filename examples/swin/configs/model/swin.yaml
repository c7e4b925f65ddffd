_target_: swin.Swin
width: 24          # The first stage's width. Each later stage doubles the width and the heads.
heads: 1
depths: [2, 2, 2]  # The number of blocks in each stage.
window: 4          # The side length of a window, in patches.
shift: true

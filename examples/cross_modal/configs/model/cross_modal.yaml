_target_: cross_modal.CrossModal
width: 32
blocks: 2          # Residual blocks after the fusion layer.
fusion: attention  # concatenation, attention, deformable, or none, which ignores the visible image
reach: 2           # The window radius of attention, in units of two pixels.
points: 4          # Sampling points per query in deformable attention.

_target_: seqlab.models.convs2s.ConvS2S
width: 192
layers: 4            # In each stack.
kernel_size: 3
positions: learned   # learned, sinusoidal or none
max_positions: 1024  # The size of the table of learned positions.
dropout: 0.1

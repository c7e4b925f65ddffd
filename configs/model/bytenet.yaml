_target_: seqlab.models.bytenet.ByteNet
width: 256
layers: 6                # Residual blocks in each stack.
kernel_size: 3
dilations: [1, 2, 4]     # Of the blocks in turn. The paper has [1,2,4,8,16], for characters.
stretch: 1.1             # Target step t reads source step t / stretch. About the ratio of their lengths.
dropout: 0.1

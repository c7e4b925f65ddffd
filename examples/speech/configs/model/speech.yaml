# seqlab's Transformer, with Whisper's activation and biases.
defaults: [transformer, _self_]
width: 96
layers: 2
ff_width: 256
activation: gelu
bias: true

_target_: seqlab.models.transformer.Transformer
width: 256
layers: 3              # In each stack.
decoder_layers: null   # null: as many as `layers`.
heads: 4
kv_heads: null         # Grouped queries: the heads of keys and values. null: one for each head.
qk_norm: false         # Normalise each head's queries and keys.
ff_width: 1024
norm: pre              # pre or post
norm_type: layer       # layer or rms
positions: sinusoidal  # sinusoidal, learned, rotary, alibi, t5 or none
max_positions: 1024    # The size of the table of learned positions.
attention: full        # Self-attention: full, or window, block or linear for long inputs.
window: 64             # The attention span of `window`, and the size of a `block`.
block_links: [1, 8]    # A block also attends to the first one, and those this many blocks away.
scale_attention: true  # Divide scores by the square root of a head's width.
activation: relu       # relu, gelu, relu2, or swiglu, which has a third matrix of ff_width rows
bias: false
dropout: 0.1           # On embeddings and residual branches.
attention_dropout: 0.0
ff_dropout: 0.0

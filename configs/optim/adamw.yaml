_target_: seqlab.training.optimization.Optimization
lr: 2.0e-3
schedule: linear    # After the warm-up: linear, cosine, inverse_sqrt, one_cycle or constant.
warmup: null        # In updates. null: the fraction warmup_share of the run.
warmup_share: 0.08
decay_share: 0.7    # linear and cosine hold the rate, then decay over this last fraction of the run.
weight_decay: 0.05  # On matrices and embeddings, not on gains or biases.
betas: [0.9, 0.98]
eps: 1.0e-8

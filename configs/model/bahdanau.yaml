_target_: seqlab.models.bahdanau.Bahdanau
width: 256
layers: 1          # In each stack.
cell: gru          # gru, lstm or rnn
scoring: additive  # additive, dot or bilinear
query_token: true  # Add the previous token to the attention query. false is the paper's form.
attention: soft    # soft, or hard: one source state at each step.
dropout: 0.1

defaults:
  - seq2seq
  - _self_

_target_: open_lstm.OpenLSTM
cell: lstm
bidirectional: false
forget_bias: 4.0  # The forget gate starts at 0.98. With torch's default initialisation, it starts at 0.5.

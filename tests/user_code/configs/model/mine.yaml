defaults:
  - seq2seq
  - _self_

_target_: my_model.Mine

_target_: seqlab.models.seq2seq.Seq2Seq
width: 256
layers: 1  # In each stack.
cell: gru  # gru, lstm or rnn
bidirectional: true
dropout: 0.1

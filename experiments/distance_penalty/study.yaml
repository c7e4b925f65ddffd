question: Does a learned penalty on distance help with sentences longer than any in training?
code: .  # This directory holds the model's module, and its YAML under configs/.
base:
  - data=toy
  - data.words=[4,12]
  - data.test_words=[13,24]
  - data.batch_tokens=500
  - model.width=64
  - model.layers=2
  - model.ff_width=128
  - model.dropout=0.0
  - optim.lr=1e-2
  - trainer.max_steps=400
axes:
  model: [transformer, distance_penalty]
seeds: [0, 1, 2, 3, 4]
metric: test/bleu

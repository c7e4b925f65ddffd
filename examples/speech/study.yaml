question: Does the Transformer transcribe an unheard speaker better than Bahdanau's model?
code: .
base: [data=digits, optim.lr=5e-3, trainer.max_steps=2000, trainer.precision=32-true]
variants:
  bahdanau: [model=bahdanau, model.width=128]
  speech: [model=speech]
seeds: [0, 1, 2]

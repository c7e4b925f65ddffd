question: Does shifting the windows help on Fashion-MNIST, and does Swin beat a ViT of its size?
code: .
base: [data=fashion, trainer.max_steps=3000, trainer.val_check_interval=1500]
variants:
  swin: [model=swin, data.patch=2]
  no_shift: [model=swin, model.shift=false, data.patch=2]
  vit: [model=vit, model.width=80, model.ff_width=208, data.patch=4]
tune: {optim.lr: [1e-3, 3e-3, 1e-2]}
tune_steps: 600
seeds: [0, 1, 2]

question: Does attention across channels denoise better than spatial attention, or than none?
code: .
base: [data=bsd, trainer.max_steps=5000, trainer.val_check_interval=2500]
variants:
  restormer: [model=restormer, optim.lr=1e-2]
  spatial: [model=restormer, model.attention=spatial, optim.lr=1e-2]
  plain_cnn: [model=plain_cnn, optim.lr=3e-3]
seeds: [0, 1, 2]
table: [test/psnr, test/ssim, parameters, train_seconds]
names: {restormer: Restormer, spatial: Spatial attention, plain_cnn: Plain CNN, test/psnr: PSNR, test/ssim: SSIM}

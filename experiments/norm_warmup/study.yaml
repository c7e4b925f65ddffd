question: Does Post-LN need warm-up, while Pre-LN does not?
# Eight layers in each stack. No gradient clipping, which could substitute for the warm-up.
base:
  - data=toy
  - data.words=[4,8]
  - data.batch_tokens=250
  - model.width=48
  - model.layers=8
  - model.ff_width=96
  - model.dropout=0.0
  - optim=adamw
  - trainer.max_steps=600
  - trainer.val_check_interval=200
  - trainer.gradient_clip_val=null
  - trainer.log_layer_norms=true
axes:
  model.norm: [post, pre]
  optim.warmup_share: [0.25, 0.0]
baseline: {optim.warmup_share: 0.25}  # With the same norm.
tune: {optim.lr: [5e-4, 1e-3, 2e-3, 4e-3]}
seeds: [0, 1, 2]
metric: test/bleu

question: Does one head cost about 8 BLEU, and does training diverge without the scale?
# The head dimension is 16 with eight heads and 128 with one; the 2017 paper's was 64.
# It uses neither Muon nor gradient clipping, which could hide a divergence.
base:
  - data=multi30k
  - data.vocab_size=2000
  - data.batch_tokens=800
  - model.width=128
  - model.layers=2
  - model.ff_width=256
  - model.dropout=0.0
  - optim=adamw
  - trainer.max_steps=800
  - trainer.val_check_interval=800
  - trainer.gradient_clip_val=null
variants:
  eight_heads: [model.heads=8]
  one_head: [model.heads=1]
  eight_unscaled: [model.heads=8, model.scale_attention=false]
  one_unscaled: [model.heads=1, model.scale_attention=false]
baseline: {one_head: eight_heads, eight_unscaled: eight_heads, one_unscaled: one_head}
tune: {optim.lr: [1.5e-3, 4e-3]}
seeds: [0, 1, 2]
metric: test/bleu

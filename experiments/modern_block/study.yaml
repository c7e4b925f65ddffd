question: Does each part of the modern block help on Multi30k, at equal size?
base: [recipe=multi30k_fast, model.positions=sinusoidal]
variants:
  baseline: []
  rms_norm: [model.norm_type=rms]
  swiglu: [model.activation=swiglu]
  rotary: [model.positions=rotary]
  grouped: [model.kv_heads=1]
match: {parameters: model.ff_width}
seeds: [0, 1, 2]

# The following keys were added after the runs had finished. prepare.py writes the files.
evaluations:
  greedy: [search.beam=1]
  news: ["data.test=[data/modern_block/news.en,data/modern_block/news.A.de,data/modern_block/news.B.de]"]
outputs:
  T5 small: {test: data/modern_block/t5.test.de, news: data/modern_block/t5.news.de}
table: [test/bleu, greedy/bleu, test/chrf, test/ter, news/bleu, news/ter, parameters]
names:
  baseline: Transformer
  rms_norm: + RMSNorm
  swiglu: + SwiGLU
  rotary: + rotary positions
  grouped: + grouped queries

# A W&B sweep: wandb sweep experiments/sweep.yaml, and then the `wandb agent` command that it prints.
method: bayes
metric: {name: val/bleu, goal: maximize}  # Never a test score.
run_cap: 20
parameters:
  optim.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  model.dropout: {values: [0.0, 0.1, 0.2]}
command: [seqlab, train, recipe=multi30k_fast, "${args_no_hyphens}"]

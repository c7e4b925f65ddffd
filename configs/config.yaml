defaults:
  - _self_
  - optim: muon
  - optional data: toy  # A fork may have deleted it.
  - model: transformer
  - recipe: null

seed: 0
out: null   # The run directory. null: a name under runs/ that the settings determine.
init: null  # A run whose weights this one starts from, wherever their names and shapes match.
code: null  # A directory of your own modules, with their YAML files under its configs/.

# Every interval counts updates.
trainer:
  max_steps: null           # With both null, data.default_steps. With both set, the shorter.
  max_epochs: null
  extended_at: []           # Written by `seqlab extend`: the lengths of the runs that this one continues.
  val_check_interval: null  # null: a fifth of the run, within 50 to 2,000. The last update always validates.
  log_every_n_steps: 20
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  monitor: null             # The metric that selects the checkpoint. null: the task's first, such as val/bleu.
  patience: null            # Stop after this many validations without a new best.
  average_decay: null       # Validate and test a moving average of the weights, such as 0.999.

  accelerator: auto         # auto, cpu or cuda
  devices: 1                # For each node: GPUs, or processes on a CPU.
  num_nodes: 1
  strategy: auto            # auto or ddp
  precision: auto           # auto, 32-true, bf16-mixed or 16-mixed
  threads: null             # For each process. null: torch's choice.
  deterministic: false      # Deterministic GPU kernels.
  cuda_graphs: auto         # Replays steps on a GPU as CUDA graphs. See docs/gpu.md.
  compile: false
  activation_checkpointing: false

  save_minutes: 5           # Besides the save after each validation.
  log_layer_norms: false    # The gradient norm of each layer.
  enable_progress_bar: true

  # These are Lightning's own. Add any other argument of its Trainer with a plus: +trainer.num_sanity_val_steps=2
  max_time: null            # Stop after this long, as in "00:12:00:00" (days, hours, minutes, seconds).
  limit_val_batches: null   # Validate on this many batches, or on this fraction of them.
  profiler: null            # simple, advanced or pytorch
  detect_anomaly: false
  fast_dev_run: false       # This and the next make a debugging run, which gives no result.
  overfit_batches: 0

# Each is a name with a _target_ and its arguments: +callbacks.lr._target_=lightning.pytorch.callbacks.LearningRateMonitor
callbacks: {}
loggers: {}

wandb:
  mode: ${oc.env:WANDB_MODE,offline}  # offline, online or disabled
  project: ${oc.env:WANDB_PROJECT,seqlab}
  entity: ${oc.env:WANDB_ENTITY,null}
  group: ${oc.env:WANDB_RUN_GROUP,null}  # null: in a study, its name.
  name: ${oc.env:WANDB_NAME,null}        # null: the run directory's name. In a study, it goes before each run's name.
  tags: []          # []: those in WANDB_TAGS.
  fields: {}        # More entries for the run's config in W&B. A study adds one for each axis.
  log_model: false  # Store best.ckpt and config.yaml as an artifact.

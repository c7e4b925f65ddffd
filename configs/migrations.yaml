# What has been renamed since runs were stored. docs/stored_runs.md explains each part. Add to the end of a part.

targets:   # old.module.Class: new.module.Class. A module or a package may stand for all that it holds.
  seqlab.data.parallel: seqlab.tasks.translation.data
  seqlab.data.presets: seqlab.tasks.translation.presets
  seqlab.data.toy: seqlab.tasks.translation.toy
  seqlab.data.csv_series: seqlab.tasks.forecasting.csv_series
  seqlab.data.sine: seqlab.tasks.forecasting.sine
  seqlab.data.labelled: seqlab.tasks.classification.labelled
  seqlab.data.images: seqlab.tasks.classification.images
  seqlab.data.first_sign: seqlab.tasks.classification.first_sign
  seqlab.data.monolingual: seqlab.tasks.language.data
  seqlab.models.last_value: seqlab.models.naive
  seqlab.models.seasonal: seqlab.models.naive
settings:  # the current _target_, or trainer, search or wandb: {old_name: new_name}. null drops the setting.
weights:   # a regular expression for the old name: its replacement

# @package _global_
task:
  _target_: seqlab.tasks.forecasting.Forecasting
  # last, all: the encoder alone, with a head on its last step or on all. rollout: the decoder, step by step.
  # null: rollout for the recurrent models, which differ in their decoders, and last for the others.
  head: null
  convolution: 1           # The kernel size of the causal input projection.
  objective: mse           # mse or mae. The logged loss is always the squared error.
  normalize_windows: true  # Standardise each window, and invert that on the forecast.

optim:
  lr: 1.0e-3  # Series are small, and a higher rate overfits them within a few epochs.

data:
  # null: inferred from the file. The audit before training shows the result.
  path: null
  layout: auto     # long: a row for each time step. wide: a row for each series. auto: long, or an error if ambiguous.
  time: null       # A column; several, such as [date,clock] or [year,month,day]; or [] for the order of the rows.
  time_type: null  # Of a time column of numbers: dates (20240131, 202405, Unix time) or steps.
  series: null     # The column, or columns, that identify each series of a long file.
  future: null     # Columns that are known in advance, such as a price.
  targets: null    # null: every measured numeric column.
  inputs: null     # Read but not forecast. null: the measured columns that are not targets.
  lookback: null
  horizon: null
  season: null
  frequency: null  # Such as 15min, h, D, B, W or MS. Times are rounded down to it.
  day_first: null
  decimal: null    # point or comma
  missing: null    # Missing-value markers, besides an empty cell, NA and the like. []: a code such as -999 is real.
  repeated: refuse # Rows of one time that disagree: refuse, first, last or mean.
  split: [0.7, 0.1, 0.2]  # Training, validation and test, in time order: proportions or, past a sum of 100, rows.
  split_by: null   # null or time: all series at the same times. series: each by its own rows, which can leak.
  encoding: null   # null: UTF-8, UTF-16 or Windows-1252.
  sheet: null      # Of a workbook that has several.
  calendar: []     # Any of hour, weekday and month.
  holidays: null   # A country, such as US or DE-BY.
  batch_windows: 32

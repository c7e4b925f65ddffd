"""Train PatchTST at its paper's ETTh1 size, and print the rate. Runs in neuralforecast's environment.

neuralforecast_train.py CSV_PATH PRECISION WARM_UP_STEPS MEASURED_STEPS
"""

import sys
import time

import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import PatchTST
from pytorch_lightning import Callback

WINDOWS_PER_BATCH = 128 * 7
step_end_times = []  # Global, so that it is also filled if neuralforecast copies the callback.


class StepTimer(Callback):
    def on_train_batch_end(self, *_: object) -> None:
        step_end_times.append(time.perf_counter())


csv_path, precision = sys.argv[1:3]
warm_up_steps, measured_steps = map(int, sys.argv[3:])
table = pd.read_csv(csv_path, parse_dates=["date"], nrows=8640).rename(columns={"date": "ds"})
model = PatchTST(
    h=96,
    input_size=336,
    patch_len=16,
    stride=8,
    dropout=0.3,
    fc_dropout=0.0,
    encoder_layers=3,
    n_heads=4,
    hidden_size=16,
    linear_hidden_size=128,
    res_attention=False,  # As in seqlab, and it lets neuralforecast use the fused kernel.
    num_lr_decays=1,  # Without a decay, neuralforecast passes an invalid step size to torch.
    loss=MSE(),
    optimizer=torch.optim.AdamW,
    windows_batch_size=WINDOWS_PER_BATCH,
    max_steps=warm_up_steps + measured_steps,
    accelerator="cpu",
    precision=precision,
    callbacks=[StepTimer()],
    logger=False,
    enable_progress_bar=False,
    enable_checkpointing=False,
)
NeuralForecast([model], freq="h").fit(table.melt("ds", var_name="unique_id", value_name="y"))
seconds = step_end_times[-1] - step_end_times[warm_up_steps - 1]
print("windows a second:", WINDOWS_PER_BATCH * measured_steps / seconds)

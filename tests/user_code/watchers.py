"""A user's own callbacks."""

from pathlib import Path

import torch
from lightning import Callback


class Noisy(Callback):
    """It has a state, prepares each epoch, draws random numbers and changes the weights."""

    def __init__(self, size):
        self.size, self.batches = size, 0

    def on_train_epoch_start(self, trainer, task):
        self.scale = self.size * (trainer.current_epoch + 1)

    def on_train_batch_start(self, trainer, task, batch, index):
        self.batches += 1
        task.output_weight.data += self.scale * torch.randn_like(task.output_weight)
        task.log("train/batches", float(self.batches))
        task.log("train/index", float(index))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Trap(Callback):
    def __init__(self):
        Path("sprung").touch()


class Pictures(Callback):
    def on_validation_end(self, trainer, task):
        trainer.logger.log_image("mine", [torch.rand(3, 4, 4).mul(255).byte()])
        for _ in range(9):  # This runs W&B's own count of steps ahead of the updates.
            trainer.logger.experiment.log({"direct": 1})

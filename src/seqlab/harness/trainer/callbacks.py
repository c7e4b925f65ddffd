"""The callbacks that decide when a run validates and stops, and which weights it scores."""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from seqlab.training import collectives
from seqlab.training.lightning_internals import LoggedValue, get_logged_epoch_values, is_update_boundary

UNREACHABLE_INTERVAL = sys.maxsize


@dataclass(eq=False)
class ValidationScheduler(Callback):
    """Validates and logs by the count of updates. Lightning's `val_check_interval` counts micro-batches.

    Before each micro-batch, it sets the Trainer's intervals to 1 if validation is due after that micro-batch. It must
    precede the user's callbacks, because those such as `LearningRateMonitor` read the logging interval.
    """

    validate_every_n_steps: int
    validate_at_steps: list[int]  # The last update, and that of each run which this one extends.
    validate_every_n_epochs: int | None
    log_every_n_steps: int
    logs_first_step: bool  # The first update's gradients are those of the initial weights, which papers compare.

    def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
        trainer.val_check_batch = UNREACHABLE_INTERVAL
        trainer.log_every_n_steps = self.log_every_n_steps
        if self._is_validation_due(trainer):
            trainer.val_check_batch = 1
            trainer.log_every_n_steps = 1
        elif self.logs_first_step and trainer.global_step == 0:
            trainer.log_every_n_steps = 1

    def _is_validation_due(self, trainer: Trainer) -> bool:
        if not is_update_boundary(trainer):
            return False
        step = trainer.global_step + 1
        if step % self.validate_every_n_steps == 0 or step in self.validate_at_steps:
            return True
        if not self.validate_every_n_epochs:
            return False
        return trainer.is_last_batch and (trainer.current_epoch + 1) % self.validate_every_n_epochs == 0


class StopAtUpdateBoundary(Callback):
    """Defers `trainer.should_stop` to the end of the update. It must follow the callbacks that set it, such as a timer."""

    _is_stop_requested = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._is_stop_requested |= trainer.should_stop
        trainer.should_stop = self._is_stop_requested and is_update_boundary(trainer)


class BestCheckpointSelector(Callback):
    """Keeps the weights with the best validation score, and stops after `patience` validations without a better one.

    Unlike `ModelCheckpoint`, it holds those weights in its state. So last.ckpt alone is enough to resume, and is
    consistent wherever the run was killed or its directory moved.
    """

    def __init__(self, monitor: str, lower_is_better: bool, patience: int | None) -> None:
        self.monitor = monitor
        self.lower_is_better = lower_is_better
        self.patience = patience
        self.best: dict[str, Any] | None = None
        self.validations_since_best = 0

    @property
    def state_key(self) -> str:
        return "Selection"

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        metrics = {f"val/{name}": value for name, value in task.scores.metrics.items()}
        if self._is_improvement(metrics):
            self.best = {
                "step": trainer.global_step,
                "metrics": metrics,
                "state_dict": {name: tensor.to("cpu", copy=True) for name, tensor in task.state_dict().items()},
                "count": task.scores.count,
                "signatures": task.scores.signatures,
                "notes": task.scores.notes,
            }
            self.validations_since_best = 0
        else:
            self.validations_since_best += 1
        if self.patience is not None and self.validations_since_best >= self.patience:
            trainer.should_stop = True

    def _is_improvement(self, metrics: dict[str, float]) -> bool:
        if not (math.isfinite(metrics[self.monitor]) and math.isfinite(metrics["val/loss"])):
            return False
        return self.best is None or self._get_sort_key(metrics) < self._get_sort_key(self.best["metrics"])

    def _get_sort_key(self, metrics: dict[str, float]) -> tuple[float, float]:
        """Lower is better. The loss breaks ties, as when BLEU is still 0."""
        sign = 1 if self.lower_is_better else -1
        return sign * metrics[self.monitor], metrics["val/loss"]

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validations_since_best": self.validations_since_best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]
        self.validations_since_best = state_dict["validations_since_best"]


class WeightAverage(Checkpoint):
    """Keeps an exponential moving average of the weights, and swaps it in during validation.

    Lightning calls `Checkpoint` callbacks last, so a user's `ModelCheckpoint` saves the weights that were scored.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.averages: list[Tensor] = []
        self.weights: list[Tensor] = []  # Empty until training starts, so that a sanity check swaps nothing.
        self.last_averaged_step = 0

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.weights = [parameter.detach() for parameter in task.parameters()]
        if not self.averages:
            self.averages = self.weights
        self.averages = [tensor.to(task.device, copy=True) for tensor in self.averages]
        self.last_averaged_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step = trainer.global_step
        if step > self.last_averaged_step:
            self.last_averaged_step = step
            # The decay warms up, or a short run's average would be mostly its random initialisation.
            decay = min(self.decay, step / (step + 9))
            torch._foreach_lerp_(self.averages, self.weights, 1 - decay)

    def on_validation_start(self, *_: Any) -> None:
        self._swap_weights()

    def on_validation_end(self, *_: Any) -> None:
        self._swap_weights()

    def _swap_weights(self) -> None:
        for weight, average in zip(self.weights, self.averages, strict=False):
            previous_weight = weight.clone()
            weight.copy_(average)
            average.copy_(previous_weight)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self.averages}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.averages = state_dict["averages"]


class LoggedMetricsReducer(Callback):
    """Reduces what a task passes to `self.log` in a test over the batches of all ranks, into `values`.

    Lightning gives one rank's value, or with `sync_dist` miscounts the items.
    """

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def on_test_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        values_by_name: dict[str, list[LoggedValue]] = defaultdict(list)
        for rank_values in collectives.all_gather(get_logged_epoch_values(trainer)):
            for name, value in rank_values.items():
                values_by_name[name].append(value)
        for name, values in values_by_name.items():
            totals = [value.total for value in values]
            weights = [value.weight for value in values if value.weight is not None]
            if weights:
                self.values[name] = sum(totals) / sum(weights)
            else:
                self.values[name] = float(values[0].reduce(torch.tensor(totals)))

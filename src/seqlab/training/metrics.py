"""Log the training loss, the learning rate, the gradient norm and the throughput at the Trainer's logging interval."""

import copy
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from seqlab.training import collectives
from seqlab.training.lightning_internals import is_update_boundary
from seqlab.utils.hardware import to_float64


class DivergenceError(Exception):
    def __init__(self, step: int) -> None:
        super().__init__(f"the loss was not finite at update {step}")
        self.step = step


@dataclass
class Totals:
    """Sums over a range of updates and over all ranks. The field names are keys in checkpoints."""

    items: int = 0
    seconds: float = 0.0  # Without validation.
    sums: dict[str, float] = field(default_factory=dict)  # Of the loss and of its named terms.

    def add_sums(self, sums: dict[str, float]) -> None:
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value


@dataclass
class _PendingUpdate:
    """An update that is not yet in the totals. Its sums are still on the device."""

    item_count: int  # Over all ranks.
    batch_sums: list[dict[str, Tensor]]  # For each micro-batch of this rank.

    def read_batch_sums(self) -> list[dict[str, float]]:
        host_sums = []
        for sums in self.batch_sums:
            host_sums.append({name: float(total) for name, total in sums.items()})
        return host_sums


class TrainingMetrics(Callback):
    """Logs each loss as its mean over all items of all ranks since it was last logged.

    Logging in `training_step` would give one micro-batch's value, and a progress bar would synchronise the GPU for it.
    """

    def __init__(self, log_layer_norms: bool = False, stops_on_divergence: bool = False) -> None:
        self.log_layer_gradient_norms = log_layer_norms
        self.stops_on_divergence = stops_on_divergence
        self.run_totals = Totals()
        self.interval_totals = Totals()  # Since the last logged update.
        self._optimizer_values: dict[str, Any] = {}  # Of the current update.
        self._batch_sums: list[dict[str, Tensor]] = []  # Of the current update.
        self._pending_updates: list[_PendingUpdate] = []

    def restart_timer(self, *_: Any) -> None:
        self._timer_start = time.perf_counter()

    on_train_start = restart_timer  # type: ignore[assignment]
    on_validation_end = restart_timer  # type: ignore[assignment]

    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Any) -> None:
        self._optimizer_values = {"train/lr": optimizer.param_groups[0]["lr"]}
        if self.log_layer_gradient_norms and _is_logged(trainer.global_step + 1, trainer):
            self._optimizer_values |= _compute_layer_gradient_norms(task)

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        sums = task.loss_sums
        task.loss_sums = {}
        if not sums and outputs and "loss" in outputs:  # An override of `training_step` returns a mean.
            sums = {"loss": outputs["loss"] * batch.update_item_count / trainer.world_size}
        self._batch_sums.append(sums)
        if not is_update_boundary(trainer):
            return
        self._pending_updates.append(_PendingUpdate(batch.update_item_count, self._batch_sums))
        self._batch_sums = []
        is_logged = _is_logged(trainer.global_step, trainer)
        # At the end of an epoch the loggers may skip the values, but a progress bar or a ModelCheckpoint reads them.
        if is_logged or trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self.reduce_totals(trainer)
            self._log_totals(task)
        if is_logged:
            self.interval_totals = Totals()

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        self.reduce_totals(trainer)

    def reduce_totals(self, trainer: Trainer) -> None:
        """Add the pending updates of all ranks to the totals. All ranks must call it, and all then raise `DivergenceError`."""
        if not self._pending_updates:
            return
        sums_by_rank = collectives.all_gather([update.read_batch_sums() for update in self._pending_updates])
        seconds = time.perf_counter() - self._timer_start
        first_step = trainer.global_step - len(self._pending_updates) + 1
        for totals in (self.run_totals, self.interval_totals):
            totals.seconds += seconds
            for update_index, update in enumerate(self._pending_updates):
                totals.items += update.item_count
                for rank_sums in sums_by_rank:
                    for sums in rank_sums[update_index]:
                        totals.add_sums(sums)
                if self.stops_on_divergence and not math.isfinite(totals.sums.get("loss", 0.0)):
                    raise DivergenceError(first_step + update_index)
        self._pending_updates = []
        self.restart_timer()

    def _log_totals(self, task: Any) -> None:
        interval = self.interval_totals
        values: dict[str, Any] = {}
        for name, total in interval.sums.items():
            values[f"train/{name}"] = total / interval.items
        values |= self._optimizer_values
        values["train/grad_norm"] = task.gradient_norm
        values["train/items_per_second"] = interval.items / interval.seconds
        values["train/items"] = self.run_totals.items
        values["train/seconds"] = self.run_totals.seconds
        for name, value in values.items():
            if isinstance(value, Tensor):
                task.log(name, to_float64(value))
            elif value is not None:
                task.log(name, torch.tensor(value, dtype=torch.float64), prog_bar=name == "train/loss")

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning has called `state_dict` already, when the totals lacked the pending updates."""
        self.reduce_totals(trainer)
        checkpoint["callbacks"][self.state_key] = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"run": asdict(self.run_totals), "recent": asdict(self.interval_totals)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_totals = Totals(**copy.deepcopy(state_dict["run"]))
        self.interval_totals = Totals(**copy.deepcopy(state_dict["recent"]))


def _is_logged(step: int, trainer: Any) -> bool:
    interval = trainer.log_every_n_steps
    return bool(trainer.should_stop or (interval > 0 and step % interval == 0))


def _compute_layer_gradient_norms(network: nn.Module) -> dict[str, Tensor]:
    norms = {}
    for name, module in network.named_modules():
        gradients = [parameter.grad for parameter in module.parameters(recurse=False) if parameter.grad is not None]
        if gradients:
            norms[f"grad_norm/{name}"] = nn.utils.get_total_norm(gradients)
    return norms

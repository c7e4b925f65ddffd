"""The learning rate schedule as a torch scheduler, and the timer that lets it follow `trainer.max_time`."""

import math
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Timer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from seqlab.data.base import Data
from seqlab.data.stream import TrainingBatches
from seqlab.errors import SeqlabError
from seqlab.training import collectives, lightning_internals
from seqlab.training.optimization import Optimization

UNLIMITED_STEPS = 10**9  # The `max_steps` of a run that only `trainer.max_time` ends.
# Without max_steps, a warm-up above this came from `warmup_share * UNLIMITED_STEPS`, and follows the elapsed time.
_MAX_COUNTED_WARMUP = UNLIMITED_STEPS // 1_000


def count_total_updates(trainer: Any) -> float:
    """Return the length of the run, which may be infinite. Lightning's estimate assumes epochs of equal length."""
    limits_batches = repr(trainer.limit_train_batches) != "1.0"  # The integer 1 equals 1.0, but means one batch.
    if trainer.max_epochs == -1 or limits_batches or not isinstance(trainer.datamodule, Data):
        return trainer.estimated_stepping_batches
    stream = TrainingBatches(trainer.datamodule, 0, trainer.accumulate_grad_batches)
    update_count = stream.get_first_update(trainer.max_epochs)
    if trainer.max_steps == -1:
        return update_count
    return min(update_count, trainer.max_steps)


class Schedule(LRScheduler):
    """Sets each group's learning rate to `Optimization.rate` times its initial lr / `optim.lr`, after every update."""

    elapsed_time_fraction = 0.0  # Of `trainer.max_time`. `TimeLimit` sets it.

    def __init__(self, optimizer: Optimizer, optimization: Optimization, total_updates: float) -> None:
        self.optimization = optimization
        self.depends_on_length = optimization.schedule not in ("constant", "inverse_sqrt")
        if math.isinf(total_updates) and (self.depends_on_length or optimization.warmup is None):
            raise SeqlabError(
                f"optim.schedule={optimization.schedule} with optim.warmup={optimization.warmup} needs the length of "
                "the run. Give the Trainer max_steps or max_epochs."
            )
        # An extended run follows the schedule of each shorter run up to that run's end.
        self.schedule_lengths = [*optimization.extended_at, total_updates]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        total_updates = self.schedule_lengths[-1]
        update = min(self.last_epoch + 1, total_updates)
        if self.elapsed_time_fraction > 0:  # The learning rate must have decayed at whichever limit comes first.
            warmup = self.optimization.get_warmup_updates(total_updates)
            if warmup > _MAX_COUNTED_WARMUP or (self.depends_on_length and update > warmup):
                update = max(update, min(self.elapsed_time_fraction, 1) * total_updates)
        run_length = next(length for length in self.schedule_lengths if update <= length)
        lr = self.optimization.rate(int(update), run_length)
        return [base_lr / self.optimization.lr * lr for base_lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Recompute the learning rates, because the run may have been extended since they were saved."""
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr


class TimeLimit(Timer):
    """Lightning's `Timer`, which also passes the elapsed time to the `Schedule`."""

    @property
    def state_key(self) -> str:
        return "Timer"

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        super().on_train_start(trainer, task)
        if trainer.max_steps != UNLIMITED_STEPS:
            return
        for config in trainer.lr_scheduler_configs:
            if not (isinstance(config.scheduler, Schedule) or config.reduce_on_plateau):
                raise SeqlabError(
                    f"The scheduler {type(config.scheduler).__name__} cannot follow trainer.max_time. "
                    "Also set trainer.max_steps."
                )

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(trainer, *args, **kwargs)
        duration = lightning_internals.get_timer_duration(self)
        local_fraction = self.time_elapsed() / duration if duration else 0.0
        fraction = max(collectives.all_gather(local_fraction))  # All ranks must use the same learning rate.
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, Schedule):
                config.scheduler.elapsed_time_fraction = fraction

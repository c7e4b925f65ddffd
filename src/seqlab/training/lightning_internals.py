"""Every use of a private name of Lightning. After an upgrade of Lightning, check this file first."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning import LightningModule, Trainer
from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.fabric.utilities.data import AttributeDict
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.trainer.connectors import data_connector
from torch import Tensor

from seqlab.data.stream import TrainingBatches

# The training loop


def is_update_boundary(trainer: Trainer) -> bool:
    """Return whether the current micro-batch is the last of its update."""
    return not trainer.fit_loop._should_accumulate()


def can_stop_early(trainer: Trainer) -> bool:
    """Return whether `min_steps` and `min_epochs` are reached, so that `trainer.should_stop` takes effect."""
    return trainer.fit_loop._can_stop_early


def clear_restarting_flag(trainer: Trainer) -> None:
    """Make a resumed epoch end like any other. Lightning would skip the step of a scheduler that monitors a metric."""
    trainer.fit_loop._restarting = False


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Stop Lightning from broadcasting its SIGTERM flag, which synchronises the GPU at every batch."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def is_detecting_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly


def get_eval_dataset(trainer: Trainer) -> Any:
    """Return the dataset of the running validation or test, or None unless that has exactly one DataLoader."""
    combined_loader = trainer._evaluation_loop._combined_loader
    if combined_loader is None:
        return None
    return getattr(combined_loader.iterables, "dataset", None)


def get_timer_duration(timer: Timer) -> float | None:
    """Return the time limit in seconds."""
    return timer._duration


# The loop's counters in a checkpoint


@dataclass(frozen=True)
class BatchProgress:
    total_count: int  # Micro-batches that one rank has processed since the start of training.
    epoch_count: int  # The same since the start of the epoch.
    is_last_batch: bool


def read_batch_progress(checkpoint: dict[str, Any]) -> BatchProgress | None:
    """Return None for a checkpoint without loop state, such as one that holds only weights."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    if not progress:
        return None
    return BatchProgress(progress["total"]["processed"], progress["current"]["processed"], progress["is_last_batch"])


def reset_fit_loop_state(checkpoint: dict[str, Any], trainer: Trainer) -> None:
    """Replace the loop's counters in `checkpoint` by those that `trainer` has after `checkpoint["global_step"]` updates.

    The saved counters are wrong in the middle of an update, and after a change of the world size or the accumulation.
    """
    step = checkpoint["global_step"]
    stream = TrainingBatches(trainer.datamodule, 0, trainer.accumulate_grad_batches)  # type: ignore[attr-defined]
    epoch = stream.get_epoch(step)
    update_counts = {"total": step, "current": step - stream.get_first_update(epoch)}

    state = copy.deepcopy(trainer.fit_loop.state_dict())
    epoch_progress = state["epoch_progress"]
    batch_progress = state["epoch_loop.batch_progress"]
    for scope, update_count in update_counts.items():
        epoch_progress[scope] = dict.fromkeys(epoch_progress[scope], epoch)
        batch_progress[scope] = dict.fromkeys(batch_progress[scope], update_count * stream.accumulate_grad_batches)
    batch_progress["is_last_batch"] = False
    state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]["completed"] = step
    state["epoch_loop.manual_optimization.optim_step_progress"]["total"]["completed"] = step
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    checkpoint.setdefault("loops", {})["fit_loop"] = state


# Values passed to `self.log`


@dataclass(frozen=True)
class LoggedValue:
    """What one rank has accumulated for a name during an epoch."""

    total: float
    weight: float | None  # The sum of the batch sizes if the reduction is a mean, and otherwise None.
    reduce: Callable[[Tensor], Tensor]


def set_log_batch_size(trainer: Trainer, batch_size: int) -> None:
    """Set the default `batch_size` of `self.log` for the current batch. Lightning would infer it from a tensor."""
    assert trainer._results is not None
    trainer._results.batch_size = batch_size


def get_logged_epoch_values(trainer: Trainer) -> dict[str, LoggedValue]:
    """Return, by name, the numbers that this rank has logged with `on_epoch=True` in the running loop."""
    values: dict[str, LoggedValue] = {}
    if trainer._results is None:
        return values
    for metric in trainer._results.values():
        if metric.is_tensor and metric.meta.on_epoch:
            weight = float(metric.cumulated_batch_size) if metric.meta.is_mean_reduction else None
            values[metric.meta.name] = LoggedValue(float(metric.value), weight, metric.meta.reduce_fx)
    return values


def find_synchronized_log_name(trainer: Trainer, *, include_epoch_values: bool) -> str | None:
    """Return a name that a step method has logged with `sync_dist=True` and `on_step=True`, if there is one.

    With `include_epoch_values`, a name with `on_step=False` counts too.
    """
    assert trainer._results is not None
    for metric in trainer._results.values():
        is_synchronized = metric.meta.sync.should and metric.meta.fx.endswith("_step")
        if is_synchronized and (metric.meta.on_step or include_epoch_values):
            return str(metric.meta.name)
    return None


def make_dummy_experiment() -> Any:
    """Return the object whose methods all do nothing, which Lightning's loggers give on ranks other than 0."""
    return _DummyExperiment()


# The LightningModule


def set_hyperparameters(task: LightningModule, hyperparameters: dict[str, Any]) -> None:
    """Replace `task.hparams`. Unlike `save_hyperparameters`, this works outside the constructor."""
    saved = AttributeDict(hyperparameters)
    vars(task).update(_hparams=saved, _hparams_initial=saved, _log_hyperparams=True)


def has_trainer(task: LightningModule) -> bool:
    """Return whether `task` is attached to a Trainer. `task.trainer` raises if it is not."""
    return task._trainer is not None


def get_schedulers(optimizer_config: Any) -> list[Any]:
    """Return the schedulers in a return value of `configure_optimizers`, whichever of Lightning's forms it has."""
    _, scheduler_configs, _ = _configure_optimizers(optimizer_config)
    return [config["scheduler"] if isinstance(config, dict) else config for config in scheduler_configs]


def suppress_batch_transfer_warning() -> None:
    """Mark as shown the warning that Lightning gives for `Task.on_before_batch_transfer` if there is a data module.

    Lightning does call the hook. A warnings filter would be lost at the end of an enclosing `catch_warnings`.
    """
    data_connector.warning_cache.add(
        "You have overridden `on_before_batch_transfer` in `LightningModule` but have passed in a"
        " `LightningDataModule`. It will use the implementation from `LightningModule` instance."
    )


# Random number generators


def get_rng_states(*, include_cuda: bool) -> dict[str, Any]:
    """Return the states of the global generators of torch, NumPy and Python."""
    return _collect_rng_states(include_cuda=include_cuda)


def set_rng_states(states: dict[str, Any]) -> None:
    _set_rng_states(states)

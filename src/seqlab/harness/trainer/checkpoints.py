"""Save and load checkpoints, so that a stopped run resumes exactly."""

import copy
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import CheckpointIO

from seqlab.errors import SeqlabError
from seqlab.harness.config import migrations
from seqlab.harness.trainer.callbacks import BestCheckpointSelector, WeightAverage
from seqlab.harness.trainer.signals import SignalInterrupt, set_stop_signal_handler
from seqlab.training import collectives, lightning_internals
from seqlab.training.compatibility import get_checkpoint_settings
from seqlab.training.metrics import TrainingMetrics
from seqlab.utils.files import FORMAT, check_archive, check_format, make_corrupt_file_error, open_atomic

StateDict = dict[str, Any]


def save_checkpoint(checkpoint: StateDict, path: Path) -> None:
    try:
        with open_atomic(path) as file:
            torch.save({**checkpoint, "format": FORMAT}, file)
    except (OSError, RuntimeError) as error:
        raise SeqlabError(
            f"Could not save {path}: {_describe_write_error(error)}.\n"
            "The previous checkpoint is intact. Free some disk space, then run the same command to resume."
        ) from error


def _describe_write_error(error: BaseException) -> str:
    if isinstance(error, RuntimeError) and error.__context__ is not None:  # torch wraps a failed write.
        error = error.__context__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)


def load_checkpoint(path: Path) -> StateDict:
    """Return the checkpoint at `path`, migrated to the current format. Loading executes no code from the file."""
    if not path.is_file():
        raise SeqlabError(f"{path} is missing.")
    check_archive(path)
    try:
        checkpoint = check_format(torch.load(path, map_location="cpu", weights_only=True), path)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise make_corrupt_file_error(path, "it cannot be read, or holds more than tensors and plain values") from error
    checkpoint = migrations.migrate_checkpoint(checkpoint)
    for key in ("global_step", "metadata", "state_dict"):
        if key not in checkpoint:
            raise make_corrupt_file_error(path, f"it has no {key}")
    return checkpoint


def save_best_checkpoint(best: StateDict, task: Any, path: Path) -> None:
    """Save `best`, which a `BestCheckpointSelector` holds, as a checkpoint without optimiser state."""
    checkpoint = {
        "state_dict": best["state_dict"],
        "global_step": best["step"],
        **get_checkpoint_settings(task),
        "pytorch-lightning_version": lightning.__version__,
    }
    save_checkpoint(checkpoint, path)


class SafeCheckpointIO(CheckpointIO):
    """Saves atomically. Lightning's default stages in $TMPDIR, does not call fsync, and ignores permission errors."""

    def __init__(self, load: Callable[[Path], StateDict] = load_checkpoint) -> None:
        self.load = load

    def save_checkpoint(self, checkpoint: StateDict, path: Any, storage_options: Any = None) -> None:
        save_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> StateDict:
        return self.load(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink()


@dataclass
class _MidEpochState:
    """The loaded state, which is set aside while a resumed epoch repeats its `on_train_epoch_start` hooks."""

    callback_states: list[StateDict]
    weights: StateDict


class ResumeCheckpoint(Callback):
    """Saves last.ckpt after each validation, every `save_minutes`, at the end and on a signal, and resumes from it.

    It saves just before an update's first micro-batch, when every hook and scheduler has finished the previous update.

    A resumed epoch repeats its `on_train_epoch_start` hooks, because they may set what no checkpoint holds. For those
    hooks, `user_callbacks` get the state that they had before the epoch. They get the loaded state back afterwards.
    """

    def __init__(
        self,
        last_path: Path,
        best_path: Path,
        save_minutes: float,
        training_metrics: TrainingMetrics,
        selector: BestCheckpointSelector,
        user_callbacks: list[Callback],
    ) -> None:
        self.last_path = last_path
        self.best_path = best_path
        self.save_interval_seconds = 60 * save_minutes
        self.training_metrics = training_metrics
        self.selector = selector
        self.user_callbacks = user_callbacks
        self._signal_number = 0
        self._has_unsaved_validation = False
        self._states_before_epoch: dict[int, list[StateDict]] = {}  # By epoch, for the current epoch only.
        # Each of these is set on a resume, and cleared by the hook that applies it.
        self._loaded_checkpoint: StateDict | None = None
        self._loaded_trainer_state: StateDict | None = None
        self._mid_epoch_state: _MidEpochState | None = None

    # Resuming, in the order of the hooks

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: StateDict) -> None:
        checkpoint["loops"] = {}
        lightning_internals.reset_fit_loop_state(checkpoint, trainer)
        self._loaded_checkpoint = checkpoint
        if "mid_epoch" in checkpoint:
            self._loaded_trainer_state = checkpoint["mid_epoch"]
            self._states_before_epoch = checkpoint["mid_epoch"]["before_epoch"]

    def on_fit_start(self, trainer: Any, task: Any) -> None:
        """Match the saved state to the order of the weights. The optimiser is built, and has not yet loaded it."""
        if len(trainer.optimizers) > 1:
            raise SeqlabError(
                f"`configure_optimizers` returned {len(trainer.optimizers)} optimisers, but `seqlab train` counts the "
                "updates of one optimiser. For several, use `seqlab.build`."
            )
        checkpoint = self._loaded_checkpoint
        self._loaded_checkpoint = None
        if checkpoint is None or list(checkpoint["state_dict"]) == list(task.state_dict()):
            return
        migrations.reorder_optimizer_state(checkpoint, task, trainer.optimizers[0])
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAverage):
                callback.load_state_dict(checkpoint["callbacks"][callback.state_key])

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self._last_save_time = time.monotonic()
        self._has_unsaved_validation = False
        set_stop_signal_handler(self._record_signal)

    def on_train_epoch_start(self, trainer: Trainer, task: Any) -> None:
        states_before_epoch = self._states_before_epoch.get(trainer.current_epoch)
        if states_before_epoch:
            self._mid_epoch_state = _MidEpochState(self._copy_callback_states(), copy.deepcopy(task.state_dict()))
            self._load_callback_states(states_before_epoch)
        self._states_before_epoch = {trainer.current_epoch: self._copy_callback_states()}

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        self._finish_resuming(trainer, task)
        if batch_idx % trainer.accumulate_grad_batches == 0 and trainer.global_step > 0:
            has_interval_passed = time.monotonic() - self._last_save_time >= self.save_interval_seconds
            self._save_if_due(trainer, task, self._has_unsaved_validation or has_interval_passed)

    def _finish_resuming(self, trainer: Trainer, task: Any) -> None:
        if self._mid_epoch_state is not None:
            self._load_callback_states(self._mid_epoch_state.callback_states)
            task.load_state_dict(self._mid_epoch_state.weights)
            self._mid_epoch_state = None
        if self._loaded_trainer_state is not None:
            lightning_internals.clear_restarting_flag(trainer)
            for name, value in self._loaded_trainer_state["metrics"].items():
                trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)
            trainer.should_stop = self._loaded_trainer_state["should_stop"]  # A stop may be waiting for `min_steps`.
            self._loaded_trainer_state = None

    def _copy_callback_states(self) -> list[StateDict]:
        return copy.deepcopy([callback.state_dict() for callback in self.user_callbacks])

    def _load_callback_states(self, states: list[StateDict]) -> None:
        for callback, state in zip(self.user_callbacks, states, strict=True):
            if state:
                callback.load_state_dict(state)

    # Saving

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._has_unsaved_validation = True

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._save_if_due(trainer, task, is_due=True)

    def _record_signal(self, signal_number: int) -> None:
        self._signal_number = signal_number

    def _save_if_due(self, trainer: Trainer, task: Any, is_due: bool) -> None:
        """Save if any rank has `is_due` or has received a signal, and raise `SignalInterrupt` in the second case."""
        # A signal may reach only one rank, and the ranks' clocks differ.
        signal_number = 0
        for rank_signal_number, is_due_on_rank in collectives.all_gather((self._signal_number, is_due)):
            signal_number = max(signal_number, rank_signal_number)
            is_due |= is_due_on_rank
        if is_due or signal_number:
            trainer.save_checkpoint(self.last_path, weights_only=False)  # False: with the optimiser's state.
            best = self.selector.best
            if trainer.is_global_zero and best is not None and best["step"] == trainer.global_step:
                save_best_checkpoint(best, task, self.best_path)
            self._last_save_time = time.monotonic()
            self._has_unsaved_validation = False
            self.training_metrics.restart_timer()
        if signal_number:
            raise SignalInterrupt(signal_number)

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: StateDict) -> None:
        checkpoint["mid_epoch"] = {
            "before_epoch": self._states_before_epoch,
            "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
            "should_stop": trainer.should_stop,
        }
        checkpoint["groups"] = _get_group_indices(checkpoint["state_dict"], task, trainer.optimizers[0])
        checkpoint["stopped_early"] = trainer.should_stop and lightning_internals.can_stop_early(trainer)
        lightning_internals.reset_fit_loop_state(checkpoint, trainer)


def _get_group_indices(state_dict: StateDict, task: Any, optimizer: torch.optim.Optimizer) -> list[list[int]]:
    """Return the index in `state_dict` of each group's parameters, for later code that builds them in another order."""
    index_by_name = {name: index for index, name in enumerate(state_dict)}
    index_by_parameter = {parameter: index_by_name[name] for name, parameter in task.named_parameters()}
    group_indices = []
    for group in optimizer.param_groups:
        group_indices.append([index_by_parameter[parameter] for parameter in group["params"]])
    return group_indices

"""The callback that every task needs. Its code is not in `Task`, so a subclass can override hooks without `super`."""

from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from seqlab.data.base import Data
from seqlab.data.stream import Batch, EvalBatches, TrainingBatches
from seqlab.errors import SeqlabError
from seqlab.training import lightning_internals
from seqlab.training.compatibility import check_metadata_matches, get_checkpoint_settings
from seqlab.training.lightning_internals import BatchProgress
from seqlab.training.schedule import Schedule, count_total_updates
from seqlab.utils.hardware import force_float32, get_float64_device


class TaskHooks(Callback):
    """Checks that the data matches the task, starts and finishes scoring, and logs the scores."""

    _caller_rng_states: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        lightning_internals.suppress_batch_transfer_warning()
        if stage == "fit" and task.device.type == "cpu" and task.dtype == torch.float32:
            with torch.no_grad(), force_float32(task.device):
                task.check_fast_paths()

    # Training

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        # Lightning keeps each module's mode, so the task of a loaded run would train without dropout.
        task.restore_training_mode()
        # `optim.schedule` also applies if an override of `configure_optimizers` returns no scheduler.
        if task.automatic_optimization and not trainer.lr_scheduler_configs:
            schedule = Schedule(trainer.optimizers[0], task.optimization, count_total_updates(trainer))
            trainer.lr_scheduler_configs.append(LRSchedulerConfig(schedule, interval="step"))

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        stream = getattr(trainer.train_dataloader, "dataset", None)
        if isinstance(stream, TrainingBatches):
            _check_data_matches(task, stream.data)
        self._caller_rng_states = lightning_internals.get_rng_states(include_cuda=task.on_gpu)

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        if not isinstance(batch, Batch):
            return
        expected_count = trainer.accumulate_grad_batches * trainer.world_size
        if batch.batches_per_update != expected_count:
            raise SeqlabError(
                f"The batches were made for another accumulation: batch.batches_per_update={batch.batches_per_update}, but "
                f"accumulate_grad_batches * world_size = {expected_count}. "
                "Call `trainer.fit(task, datamodule=data)`, and keep accumulate_grad_batches constant."
            )
        lightning_internals.set_log_batch_size(trainer, batch.examples)

    def on_train_end(self, *_: Any) -> None:
        """Restore the caller's RNG states. Otherwise a random search would draw the same values after each `fit`."""
        if self._caller_rng_states is not None:
            lightning_internals.set_rng_states(self._caller_rng_states)
            self._caller_rng_states = None

    on_exception = on_train_end  # type: ignore[assignment]

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint |= get_checkpoint_settings(task)
        checkpoint["muon_trains_stacks"] = task.muon_trains_3d_weights

    def on_load_checkpoint(self, trainer: Any, task: Any, checkpoint: dict[str, Any]) -> None:
        task.muon_trains_3d_weights = checkpoint.get("muon_trains_stacks", False)
        progress = lightning_internals.read_batch_progress(checkpoint)
        if progress is None or not isinstance(trainer.datamodule, Data) or not task.automatic_optimization:
            return
        if _needs_loop_reset(trainer, task, progress, checkpoint["global_step"]):
            lightning_internals.reset_fit_loop_state(checkpoint, trainer)

    # Validation and testing

    def on_validation_epoch_start(self, trainer: Trainer, task: Any) -> None:
        batches = lightning_internals.get_eval_dataset(trainer)
        if not isinstance(batches, EvalBatches):
            raise SeqlabError(
                "Validation and testing need exactly one loader of seqlab's data module, as in "
                "`trainer.test(task, datamodule=data)`."
            )
        _check_data_matches(task, batches.data)
        self._has_idle_rank = len(batches) < trainer.world_size
        self._data_notes = batches.data.get_score_notes(batches.split)
        task.eval_batch_count = 0
        task.start_scoring(batches.data, batches.split)

    def on_validation_batch_start(self, trainer: Trainer, task: Any, batch: Any, *_: Any) -> None:
        if batch is not None:
            lightning_internals.set_log_batch_size(trainer, batch.examples)

    def on_validation_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if task.eval_batch_count != batch_idx + 1:
            method = "test_step" if trainer.testing else "validation_step"
            raise SeqlabError(f"Your `{method}` must call `super().{method}(batch)` once, which scores the batch.")
        if trainer.world_size == 1:
            return
        name = lightning_internals.find_synchronized_log_name(trainer, include_epoch_values=self._has_idle_rank)
        if name is not None:
            raise SeqlabError(f"{name} cannot use sync_dist, because the ranks score unequal numbers of batches.")

    def on_validation_epoch_end(self, trainer: Trainer, task: Any) -> None:
        task.scores = task.finish_scoring()
        task.scores.notes = [*task.scores.notes, *self._data_notes]
        split = "test" if trainer.testing else "val"
        primary_metric = next(iter(task.metrics))
        for name, value in task.scores.metrics.items():
            score = torch.tensor(value, dtype=torch.float64, device=get_float64_device(task.device))
            # All ranks have the same value. "max" returns it exactly, while "mean" would add rounding error.
            task.log(f"{split}/{name}", score, prog_bar=name == primary_metric, reduce_fx="max", sync_dist=True)

    on_test_epoch_start = on_validation_epoch_start  # type: ignore[assignment]
    on_test_batch_start = on_validation_batch_start  # type: ignore[assignment]
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end  # type: ignore[assignment]

    def on_predict_start(self, trainer: Trainer, task: Any) -> None:
        batches = getattr(trainer.predict_dataloaders, "dataset", None)
        if isinstance(batches, EvalBatches):
            _check_data_matches(task, batches.data)


def _check_data_matches(task: Any, data: Any) -> None:
    if data.has_fitted_metadata:
        check_metadata_matches(task.metadata, data.metadata(), "data")


def _needs_loop_reset(trainer: Any, task: Any, progress: BatchProgress, step: int) -> bool:
    """Return whether the stored `progress` must be replaced by that at the end of update `step`.

    A checkpoint holds no gradients, so an update that was partly accumulated is repeated from its first micro-batch.
    """
    accumulation = trainer.accumulate_grad_batches
    if repr(trainer.limit_train_batches) != "1.0":  # The integer 1 equals 1.0, but means one batch.
        if progress.epoch_count % accumulation != 0 and not progress.is_last_batch:
            raise _make_mid_update_error(step, accumulation, "limit_train_batches is set")
        return False
    pending_count = progress.total_count - step * accumulation
    if 0 < pending_count < accumulation:
        state_names = task.state_dict().keys()
        for name, _ in task.named_buffers():
            if name in state_names:
                reason = f"its micro-batches may have changed the buffer {name}"
                raise _make_mid_update_error(step, accumulation, reason)
    # Lightning would compare a finished epoch's batch count with the length of the next epoch, which may differ.
    stream = TrainingBatches(trainer.datamodule, 0, accumulation)
    ends_uneven_epoch = progress.is_last_batch and stream.batches_per_epoch % stream.batches_per_update != 0
    return bool(pending_count != 0 or ends_uneven_epoch)


def _make_mid_update_error(step: int, accumulation: int, reason: str) -> SeqlabError:
    return SeqlabError(
        f"The checkpoint was saved in the middle of update {step + 1} (accumulate_grad_batches={accumulation}), which "
        f"cannot be repeated exactly, because {reason}. Resume from a checkpoint that was saved at the end of an "
        "update, as by ModelCheckpoint(every_n_train_steps=N)."
    )

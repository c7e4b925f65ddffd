"""Resolve a requested config: load its data, and fill in the settings that depend on the data or the machine."""

import copy
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from seqlab.data.base import SPLITS, Data
from seqlab.data.overlap import Overlap, TrainingFingerprints, describe_overlap
from seqlab.errors import SeqlabError
from seqlab.harness.config.components import Components
from seqlab.harness.run.experiment import Experiment, Identity, build_data, compute_identity
from seqlab.harness.run.pretrained import describe_input_run_overlap
from seqlab.harness.trainer.settings import (
    TrainerSettings,
)
from seqlab.tasks.base import Task
from seqlab.training.optimization import Optimization
from seqlab.training.schedule import UNLIMITED_STEPS
from seqlab.utils import hardware
from seqlab.utils.config import Config
from seqlab.utils.provenance.code_directory import user_code

_DEFAULT_VALIDATION_COUNT = 5
_MIN_VALIDATION_INTERVAL = 50
_MAX_VALIDATION_INTERVAL = 2_000


@dataclass(frozen=True, eq=False)
class ResolvedExperiment:
    """An experiment with its data loaded, and with the settings that depend on the data or the machine filled in."""

    requested: Experiment
    config: Config
    trainer_settings: TrainerSettings

    @property
    def data(self) -> Data:
        return self.requested.data

    @property
    def components(self) -> Components:
        return replace(self.requested.components, config=self.config)

    def build_task(self) -> Task:
        """Return a new task, with weights initialised from `seed`."""
        return self.components.build_task(self.data, self.data.metadata())

    def build_data(self) -> Data:
        """Return a second, unloaded DataModule with the resolved settings."""
        return build_data(self.components, self.requested.pretrained, self.requested.reader_settings)

    def build_optimization(self) -> Optimization:
        return self.components.build_optimization()

    def load_pretrained_weights(self, task: Task) -> dict[str, Any] | None:
        """Copy the matching weights of `init` into `task`, and return the record of it. Without `init`, return None."""
        if self.requested.pretrained is None:
            return None
        return self.requested.pretrained.load_pretrained_weights(task, self.config["model"])

    def get_identity(self) -> Identity:
        """Return the identity of the resolved config. A run is named and compared by that of the requested one."""
        return compute_identity(self.requested, self.config)

    @cached_property
    def training_fingerprints(self) -> TrainingFingerprints:
        """The hashes of the training examples, including those of `init`."""
        pretrained = self.requested.pretrained
        return TrainingFingerprints.from_data(
            self.data, pretrained.read_training_fingerprints() if pretrained else None
        )

    @cached_property
    def overlap(self) -> dict[str, Overlap]:
        """For `val` and `test`, the number of items that training has used, by source. An unknown number is None."""
        pretrained = self.requested.pretrained
        unknown: Overlap = {}
        if pretrained and not pretrained.has_training_fingerprints():
            unknown["init"] = None
        return {
            split: unknown | self.training_fingerprints.count_overlap(self.data, split) for split in ("val", "test")
        }

    def get_overlap_notes(self) -> list[str]:
        notes = []
        for split, counts in self.overlap.items():
            if counts:
                notes.append(f"{split}: {describe_overlap(counts, self.data.count(split))}.")
        return notes

    def get_input_run_notes(self) -> list[str]:
        return describe_input_run_overlap(self.config, self.data)

    def describe_data(self) -> str:
        """Return the summary of the data that is printed before training."""
        title = f"data    {self.config['chosen']['data']}"
        if self.data.synthetic:
            title += " (synthetic)"
        lines = [title, self.data.describe()]
        for note in self.get_overlap_notes():
            lines.append(f"overlap {note}")
        return "\n".join(lines)


def resolve_hardware(experiment: Experiment) -> TrainerSettings:
    """Return the `trainer` settings with `precision` and `threads` filled in, and configure this process for them."""
    trainer = experiment.trainer_settings
    trainer.check_device()
    if trainer.precision == "auto":
        precision: Any = "32-true"
        if trainer.accelerator == "cuda" or experiment.task_class.benefits_from_cpu_bf16:
            precision = hardware.select_precision(trainer.accelerator)
        trainer = replace(trainer, precision=precision)
    thread_count = torch.get_num_threads() if trainer.threads is None else trainer.threads
    torch.set_num_threads(thread_count)
    if torch.distributed.is_initialized():  # Without this variable, Lightning would choose another thread count.
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
    hardware.disable_malloc_trim()
    return replace(trainer, threads=thread_count)


def resolve_experiment(experiment: Experiment, trainer: TrainerSettings | None = None) -> ResolvedExperiment:
    """Load the data of `experiment`, and fill in the settings that depend on it.

    `trainer` is the result of `resolve_hardware`. Without it, the settings that depend on the machine stay unresolved.
    """
    if trainer is None:
        trainer = experiment.trainer_settings
    data = experiment.data
    user_code.activate(experiment.code_directory)
    data.setup()
    _check_sequence_length(data, experiment.model.max_sequence_length)
    trainer = _resolve_step_counts(trainer, data)

    config = copy.deepcopy(experiment.config)
    config["data"] |= data.get_resolved_settings()
    for name in ("precision", "threads", "max_steps", "val_check_interval"):
        config["trainer"][name] = getattr(trainer, name)
    optimization = replace(experiment.components, config=config).build_optimization()
    config["optim"]["warmup"] = optimization.get_warmup_updates(trainer.schedule_lengths[0])

    resolved = ResolvedExperiment(experiment, config, trainer)
    if experiment.pretrained:  # Report a mismatch before the run directory is created.
        experiment.pretrained.match_weights(resolved.build_task(), config["model"])
    return resolved


def _check_sequence_length(data: Data, max_length: int | None) -> None:
    if not max_length:
        return
    longest_length = max(int(data.lengths(split).max()) for split in SPLITS)
    if longest_length > max_length:
        raise SeqlabError(
            f"The data has sequences of {longest_length:,} steps. Raise model.max_positions ({max_length:,})."
        )


def _resolve_step_counts(trainer: TrainerSettings, data: Data) -> TrainerSettings:
    """Return `trainer` with `max_steps` and `val_check_interval` filled in for the loaded `data`."""
    step_limits = []
    if trainer.max_steps:
        step_limits.append(trainer.max_steps)
    if trainer.max_epochs:
        batch_count = trainer.max_epochs * _count_epoch_batches(trainer, data)
        step_limits.append(math.ceil(batch_count / (trainer.world_size * trainer.accumulate_grad_batches)))
    max_steps = min(step_limits, default=UNLIMITED_STEPS if trainer.max_time else data.default_steps)
    schedule_lengths = [*trainer.extended_at, max_steps]
    if schedule_lengths != sorted(set(schedule_lengths)):
        raise SeqlabError(
            f"trainer.extended_at={trainer.extended_at} must increase, and stay below trainer.max_steps={max_steps}."
        )

    if trainer.val_check_interval:
        interval = trainer.val_check_interval
    elif trainer.extra_arguments.get("check_val_every_n_epoch"):
        interval = max_steps
    else:
        interval = math.ceil(max_steps / _DEFAULT_VALIDATION_COUNT)
        interval = min(max(interval, _MIN_VALIDATION_INTERVAL), _MAX_VALIDATION_INTERVAL)
    return replace(trainer, max_steps=max_steps, val_check_interval=interval)


def _count_epoch_batches(trainer: TrainerSettings, data: Data) -> int:
    """Return the number of micro-batches in an epoch, over all ranks, under Lightning's limits."""
    batch_count = data.batches_per_epoch()
    limit = trainer.overfit_batches if trainer.overfit_batches else trainer.extra_arguments.get("limit_train_batches")
    if isinstance(limit, int):  # A number of batches for each rank.
        return min(batch_count, limit * trainer.world_size)
    if isinstance(limit, float):  # A fraction of the epoch.
        return min(batch_count, max(int(limit * batch_count), 1))
    return batch_count

"""The `trainer` settings, and the Lightning Trainer that they describe."""

import inspect
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import torch
from annotated_types import Le, Len
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from pydantic import StringConstraints

from seqlab.bounds import Count, NonNegative, Positive, Rate, Whole
from seqlab.errors import SeqlabError
from seqlab.harness.trainer.callbacks import UNREACHABLE_INTERVAL, ValidationScheduler
from seqlab.harness.trainer.checkpoints import SafeCheckpointIO
from seqlab.harness.trainer.signals import StopTestOnSignal
from seqlab.training import lightning_internals
from seqlab.training.cuda_graphs import CudaGraphs
from seqlab.training.hooks import TaskHooks
from seqlab.utils import hardware

SPEED_SETTINGS = (
    "devices",
    "num_nodes",
    "threads",
    "deterministic",
    "compile",
    "activation_checkpointing",
    "cuda_graphs",
)
# These decide where and how fast a run trains, and what it logs. The other settings decide what it learns.
RUNTIME_SETTINGS = (
    "accelerator",
    "strategy",
    "accumulate_grad_batches",
    *SPEED_SETTINGS,
    "save_minutes",
    "log_every_n_steps",
    "log_layer_norms",
    "enable_progress_bar",
    "profiler",
    "detect_anomaly",
)
# Arguments of the Trainer that are not fields of `TrainerSettings` count as runtime settings, except for these.
RESULT_AFFECTING_ARGUMENTS = (
    "min_steps",
    "min_epochs",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "sync_batchnorm",
)

# The fields that the Trainer takes unchanged.
_FORWARDED_FIELDS = (
    "accelerator",
    "devices",
    "num_nodes",
    "deterministic",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "log_every_n_steps",
    "limit_val_batches",
    "profiler",
    "detect_anomaly",
    "fast_dev_run",
    "overfit_batches",
)
# The arguments of the Trainer that a config cannot set, each with its remedy.
_RESERVED_ARGUMENTS = {
    "logger": "Add one with +loggers.NAME._target_=CLASS.",
    "callbacks": "Add one with +callbacks.NAME._target_=CLASS.",
    "plugins": "To use other plugins, pass the result of `seqlab.build` to your own Trainer.",
    "limit_predict_batches": "It does not call `predict`.",
    "reload_dataloaders_every_n_epochs": "The data module reloads its loaders when it needs to.",
}
_IGNORED_WARNINGS = (
    ".*LeafSpec",
    "GPU available but not used",
    "The `srun` command",
    ".*broadcast_buffers",
    "The number of training batches",
    "You requested to overfit",
)


def split_arguments(section: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the `trainer` section into the fields of `TrainerSettings` and the further arguments of the Trainer.

    An unknown name goes with the fields, whose validation reports it.
    """
    extra_names = inspect.signature(Trainer).parameters.keys() - TrainerSettings.__annotations__.keys()
    fields = {}
    extra_arguments = {}
    for name, value in section.items():
        if name in _RESERVED_ARGUMENTS:
            raise SeqlabError(f"seqlab sets trainer.{name} itself. {_RESERVED_ARGUMENTS[name]}")
        if name in extra_names:
            extra_arguments[name] = value
        else:
            fields[name] = value
    return fields, extra_arguments


@dataclass(frozen=True)
class TrainerSettings:
    """configs/config.yaml explains each field. Resolving a config replaces `auto`, and the nulls that have a default."""

    max_steps: Count | None
    max_epochs: Positive | None
    extended_at: list[Count]
    val_check_interval: Count | None
    log_every_n_steps: Count
    accumulate_grad_batches: Count
    gradient_clip_val: NonNegative | None
    monitor: str | None
    patience: Count | None
    average_decay: Rate | None
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: Count | Annotated[list[Whole], Len(1)] | Literal["auto", -1]
    num_nodes: Count
    strategy: Literal["auto", "ddp"]
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", 32]
    threads: Count | None
    deterministic: bool
    compile: bool
    activation_checkpointing: bool
    save_minutes: NonNegative
    log_layer_norms: bool
    enable_progress_bar: bool
    cuda_graphs: bool | Literal["auto"] = False
    max_time: (
        Annotated[str, StringConstraints(pattern=r"^\d+:\d\d?:\d\d?:\d\d?$")]
        | dict[Literal["days", "hours", "minutes", "seconds"], Positive]
        | None
    ) = None
    limit_val_batches: Count | Annotated[Positive, Le(1)] | None = None
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    detect_anomaly: bool = False
    fast_dev_run: bool | Whole = False
    overfit_batches: Whole | Annotated[Positive, Le(1)] = 0
    # Further arguments of the Trainer, as in +trainer.NAME=VALUE.
    extra_arguments: dict[str, Any] = field(kw_only=True)

    @classmethod
    def from_config(cls, section: dict[str, Any]) -> Self:
        fields, extra_arguments = split_arguments(section)
        return cls(**fields, extra_arguments=extra_arguments)

    @property
    def debugging_settings(self) -> list[str]:
        """The names of the settings that make this a debugging run, which gives no result."""
        names = [name for name in ("fast_dev_run", "overfit_batches") if getattr(self, name)]
        for name in ("limit_train_batches", "limit_test_batches"):
            # The integer 1 equals 1.0, but means one batch.
            if repr(self.extra_arguments.get(name)) not in ("None", "1.0"):
                names.append(name)
        return names

    @property
    def uses_cuda_graphs(self) -> bool:
        if self.cuda_graphs != "auto":
            return self.cuda_graphs
        prevents_capture = self.compile or self.activation_checkpointing or self.detect_anomaly
        return self.accelerator == "cuda" and not prevents_capture

    @property
    def local_world_size(self) -> int:
        """The number of ranks on each node."""
        if isinstance(self.devices, list):
            return len(self.devices)
        return int(self.devices)

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        return self.local_world_size * self.num_nodes

    @property
    def schedule_lengths(self) -> list[int]:
        """The update counts of the shorter runs that this one extends, followed by `max_steps`."""
        assert self.max_steps is not None
        return [*self.extended_at, self.max_steps]

    def check_device(self) -> None:
        """Raise `SeqlabError` if this machine has fewer GPUs than `devices`, or this rank's GPU cannot run torch."""
        if self.accelerator != "cuda":
            return
        indices = list(range(self.local_world_size))
        if isinstance(self.devices, list):
            indices = self.devices
        required_count = max(indices) + 1
        device_count = torch.cuda.device_count()
        if required_count > device_count:
            raise SeqlabError(
                f"trainer.devices={self.devices} needs {required_count} GPU(s), and this machine has {device_count}. "
                "Lower it, or use trainer.accelerator=cpu."
            )
        local_rank = 0
        if len(indices) > 1:
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
        hardware.check_cuda_device(indices[local_rank])

    def build_interval_callback(self) -> ValidationScheduler:
        epoch_interval = self.extra_arguments.get("check_val_every_n_epoch")
        if epoch_interval == 0:
            raise SeqlabError("trainer.check_val_every_n_epoch must be 1 or more. The last update always validates.")
        return ValidationScheduler(
            validate_every_n_steps=UNREACHABLE_INTERVAL if self.val_check_interval is None else self.val_check_interval,
            validate_at_steps=self.schedule_lengths,
            validate_every_n_epochs=epoch_interval,
            log_every_n_steps=self.log_every_n_steps,
            logs_first_step=self.log_layer_norms,
        )

    def build_trainer(
        self, callbacks: list[Callback], loggers: Sequence[Logger] = (), checkpoint_io: CheckpointIO | None = None
    ) -> Trainer:
        """Build the Trainer. It joins the process group if one is initialised."""
        task_callbacks: list[Callback] = [TaskHooks()]
        if self.uses_cuda_graphs:
            task_callbacks.append(CudaGraphs())
        if checkpoint_io is None:
            checkpoint_io = SafeCheckpointIO()
        strategy: DDPStrategy | str = "auto"
        environment: ClusterEnvironment = LightningEnvironment()
        if torch.distributed.is_initialized():
            strategy = _build_ddp_strategy()
            environment = TorchElasticEnvironment()  # Under every launcher, torchrun's variables have been set.
        try:
            trainer = Trainer(
                **self._get_trainer_arguments(callbacks),
                strategy=strategy,
                plugins=[environment, self._build_precision_plugin(), checkpoint_io],
                callbacks=[*task_callbacks, *callbacks, StopTestOnSignal()],
                logger=list(loggers),
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise SeqlabError(f"Lightning rejects the `trainer` settings: {error}") from error
        lightning_internals.disable_sigterm_broadcast(trainer)  # `ResumeCheckpoint` makes the ranks agree on a signal.
        return trainer

    def _get_trainer_arguments(self, callbacks: list[Callback]) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in _FORWARDED_FIELDS}
        arguments["max_steps"] = -1 if self.max_steps is None else self.max_steps
        # Rounding up is safe, because `max_steps` is reached no later.
        arguments["max_epochs"] = -1 if self.max_epochs is None else math.ceil(self.max_epochs)
        arguments["enable_progress_bar"] = any(isinstance(callback, ProgressBar) for callback in callbacks)

        # A config may override these defaults.
        arguments["num_sanity_val_steps"] = 0
        arguments["enable_model_summary"] = False
        arguments["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
        if self.debugging_settings:
            arguments["limit_test_batches"] = 1
        arguments |= self.extra_arguments

        # `ValidationScheduler` decides when to validate.
        arguments["val_check_interval"] = UNREACHABLE_INTERVAL
        arguments["check_val_every_n_epoch"] = None
        return arguments

    def _build_precision_plugin(self) -> Precision:
        if self.precision == "bf16-mixed":
            return MixedPrecision("bf16-mixed", self.accelerator)
        if self.precision == "16-mixed":  # Given only the name, Lightning would use bf16 on a CPU.
            return MixedPrecision("16-mixed", self.accelerator, torch.amp.GradScaler(self.accelerator))
        return Precision()


def _build_ddp_strategy() -> DDPStrategy:
    # `find_unused_parameters` lets a step skip parameters, as a mixture of experts does. It also stops DDP from
    # rebuilding its buckets after the first step, which would change the order of sums in a resumed run.
    # Ranks score unequal numbers of batches, so a forward pass must not broadcast anything.
    return DDPStrategy(broadcast_buffers=False, find_unused_parameters=True)


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Hide Lightning's info messages and `_IGNORED_WARNINGS`. They describe a Trainer that the user did not build."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # A profile is printed at this level.
    with warnings.catch_warnings():
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        yield

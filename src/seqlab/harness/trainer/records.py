"""The callbacks that record how a run trained: the rows of metrics.jsonl, and the diagnostics in result.json."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from lightning import Callback, Trainer
from torch import nn
from torch.optim import Optimizer

from seqlab.errors import SeqlabError
from seqlab.layers.dropout import Dropout
from seqlab.training.metrics import DivergenceError
from seqlab.training.optimizer import MuonAdamW
from seqlab.utils.console import report_note
from seqlab.utils.files import compute_digest, write_text

_MAX_LISTED_NAMES = 5


class BufferingLogger(Protocol):
    """What `MetricsFileWriter` needs of the run's logger."""

    def pop_scalars(self) -> dict[str, float]: ...

    def log_row(self, row: dict[str, float]) -> None: ...


class MetricsFileWriter(Callback):
    """Between two updates, appends the logger's buffered scalars to `path` as one row, and then logs that row.

    It also collects the sample outputs of each validation, and raises `DivergenceError` if its loss is not finite.
    """

    def __init__(self, path: Path, logger: BufferingLogger, read_rows: Callable[[Path], list[dict[str, Any]]]) -> None:
        self.path = path
        self.logger = logger
        self.read_rows = read_rows
        self.samples: list[dict[str, Any]] = []
        self._saved_rows_digest: str | None = None  # Of the rows that were on disk at the last checkpoint.
        self._first_step = 0
        self._is_writer = False

    @property
    def state_key(self) -> str:
        return "History"

    def truncate_rows(self, step: int) -> list[dict[str, float]]:
        """Delete the rows after `step`, which a run that resumes from there writes again, and return the others."""
        if step > 0 and not self.path.exists():
            report_note(f"{self.path.name} was missing, so the history will begin after update {step}.")
            return []
        rows = [row for row in self.read_rows(self.path) if step > 0 and row["step"] <= step]
        if self._saved_rows_digest not in (None, compute_digest(rows)):
            raise SeqlabError(
                f"{self.path} has been cut or changed since update {step} was saved. "
                "Restore it from a copy, or delete it to resume without the earlier history."
            )
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self._first_step = trainer.global_step
        self._is_writer = trainer.is_global_zero

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._write_row(trainer)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._write_row(trainer)

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        if trainer.sanity_checking:
            return
        for sample in trainer.datamodule.samples("val", task.scores.predictions):
            self.samples.append({"step": trainer.global_step, **sample})
        has_diverged = not math.isfinite(task.scores.metrics["loss"])
        if has_diverged or trainer.state.fn != "fit":  # No later hook would write the row.
            self._write_row(trainer)
        if has_diverged:
            raise DivergenceError(trainer.global_step)

    def _write_row(self, trainer: Trainer) -> None:
        scalars = {name: value for name, value in self.logger.pop_scalars().items() if math.isfinite(value)}
        was_written_before_resume = trainer.global_step > 0 and trainer.global_step == self._first_step
        if not scalars or not trainer.is_global_zero or was_written_before_resume:
            return
        row = {"step": trainer.global_step, **scalars}
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.logger.log_row(row)

    def state_dict(self) -> dict[str, Any]:
        if self._is_writer:
            with self.path.open("ab") as file:  # After a power failure, the rows must be on disk if the checkpoint is.
                os.fsync(file.fileno())
            self._saved_rows_digest = compute_digest(self.read_rows(self.path))
        return {"samples": self.samples, "written": self._saved_rows_digest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.samples = list(state_dict["samples"])
        self._saved_rows_digest = state_dict.get("written")


class TrainingDiagnostics(Callback):
    """Holds the run's notes and each optimiser's share of the parameters, for result.json. Checkpoints store both.

    `notes` is the list of the run's `collect_notes` context. The modules are inspected at the first update of each
    epoch, at the first update after each validation, and at the last update.
    """

    def __init__(self, notes: list[str]) -> None:
        self.notes = notes
        self.optimizer_shares: dict[str, float] = {}
        self._is_inspection_due = True

    @property
    def state_key(self) -> str:
        return "TrainingRecord"

    def on_train_epoch_start(self, trainer: Trainer, task: Any) -> None:
        self._is_inspection_due = True

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self._is_inspection_due = True

    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Optimizer) -> None:
        is_last_update = trainer.global_step + 1 == trainer.max_steps
        if not (self._is_inspection_due or is_last_update):
            return
        self._is_inspection_due = False
        self.optimizer_shares = compute_optimizer_shares(task, optimizer)
        if not trainer.is_global_zero:
            return
        module_names = find_modules_training_in_eval_mode(task, "task")
        if module_names:
            report_note(
                "Modules trained in eval mode, so without dropout or updates of running statistics: "
                f"{_format_names(module_names)}."
            )
        parameter_names = find_unoptimized_parameters(task, optimizer)
        if parameter_names:
            report_note(f"Parameters have gradients but are in no optimiser group: {_format_names(parameter_names)}.")

    def state_dict(self) -> dict[str, Any]:
        return {"notes": list(self.notes), "optimizer_shares": self.optimizer_shares}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored_notes = state_dict["notes"]
        new_notes = [note for note in self.notes if note not in stored_notes]
        self.notes[:] = stored_notes + new_notes
        self.optimizer_shares = state_dict["optimizer_shares"]


def compute_optimizer_shares(network: nn.Module, optimizer: Optimizer) -> dict[str, float]:
    """Return the fraction of the trainable parameters of `network` that each update rule of `optimizer` trains."""
    trainable_count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    counts = Counter[str]()
    for group in optimizer.param_groups:
        rule_name = type(optimizer).__name__
        if isinstance(optimizer, MuonAdamW):
            rule_name = "Muon" if "momentum" in group else "AdamW"
        for parameter in group["params"]:
            if parameter.requires_grad:
                counts[rule_name] += parameter.numel()
    return {rule_name: count / trainable_count for rule_name, count in counts.items()}


def find_modules_training_in_eval_mode(module: nn.Module, name: str) -> list[str]:
    """Return the names of the outermost modules in eval mode that learn, or that are dropout inside one that learns.

    Call it after the backward pass. A module none of whose parameters has a gradient, such as a teacher, is skipped.
    """
    parameters = list(module.parameters())
    if parameters and all(parameter.grad is None for parameter in parameters):
        return []
    is_dropout = isinstance(module, Dropout | nn.modules.dropout._DropoutNd)
    if not module.training and (parameters or is_dropout):
        return [name]
    names = []
    for child_name, child in module.named_children():
        names += find_modules_training_in_eval_mode(child, f"{name}.{child_name}")
    return names


def find_unoptimized_parameters(network: nn.Module, optimizer: Optimizer) -> list[str]:
    """Return the names of the parameters of `network` that have a gradient and that `optimizer` does not update."""
    optimized = set()
    for group in optimizer.param_groups:
        optimized.update(group["params"])
    names = []
    for name, parameter in network.named_parameters():
        if parameter.grad is not None and parameter not in optimized:
            names.append(name)
    return names


def _format_names(names: list[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        return f"{listed} and {len(names) - _MAX_LISTED_NAMES:,} more"
    return listed

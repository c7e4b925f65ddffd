"""Score a task on the test split, and assemble the content of result.json."""

import math
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from seqlab.data.base import Data
from seqlab.harness.run.records import Record
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.trainer.callbacks import LoggedMetricsReducer
from seqlab.harness.trainer.records import TrainingDiagnostics
from seqlab.tasks.base import Scores, Task
from seqlab.training.metrics import TrainingMetrics
from seqlab.training.schedule import UNLIMITED_STEPS
from seqlab.utils.console import collect_notes
from seqlab.utils.files import compute_digest


def run_test(trainer: Trainer, task: Task, data: Data) -> Scores:
    """Call `trainer.test`, and return the task's scores together with the values that it passed to `self.log`."""
    reducer = LoggedMetricsReducer()
    trainer.callbacks.append(reducer)  # type: ignore[attr-defined]
    device = trainer.strategy.root_device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), collect_notes() as notes:
        torch.manual_seed(data.training_seed)  # For a search that samples, or dropout that stays on.
        metrics_by_loader = trainer.test(task, datamodule=data, verbose=False)
    task.scores.notes += notes
    logged_metrics = dict(metrics_by_loader[0]) if metrics_by_loader else {}
    for name, value in (logged_metrics | reducer.values).items():
        if math.isfinite(value):
            task.scores.metrics.setdefault(name.removeprefix("test/").removeprefix("val/"), value)
    return task.scores


def build_result(
    experiment: ResolvedExperiment,
    task: Task,
    *,
    steps: int,
    max_steps: int,
    has_diverged: bool,
    best_validation: Record | None,
    test_scores: Scores | None,
    training_metrics: TrainingMetrics,
    diagnostics: TrainingDiagnostics,
    pretrained_record: Record | None,
) -> Record:
    """Return the result of a run that ended after `steps` of the Trainer's `max_steps` updates.

    `best_validation` is `BestCheckpointSelector.best`. A diverged or debugging run gets no validation scores from it.
    """
    settings = experiment.trainer_settings
    data = experiment.data
    notes = [*experiment.get_overlap_notes(), *diagnostics.notes]
    if has_diverged:
        notes.append(f"The loss was not finite at update {steps:,}, so nothing is scored.")
    if settings.debugging_settings:
        status = "debug"
        notes.insert(
            0, f"This is a debugging run (trainer.{settings.debugging_settings[0]}). It has no scores or checkpoints."
        )
    elif has_diverged:
        status = "diverged"
    else:
        status = "finished"
        if task.is_trainable and steps < max_steps < UNLIMITED_STEPS:
            notes.append(f"Training stopped early, after {steps:,} of {max_steps:,} updates.")

    result: Record = {
        "status": status,
        "steps": steps,
        "best_step": None,
        "parameters": count_parameters(task),
        "train_seconds": training_metrics.run_totals.seconds,
        "train_items": training_metrics.run_totals.items,
        "unit": data.unit,
        "precision": settings.precision,
        "synthetic": data.synthetic,
        **make_empty_scores(),
        "notes": notes,
        "overlap": experiment.overlap,
        "audit": data.audit(),
    }
    if pretrained_record:
        result["init"] = pretrained_record
    if diagnostics.optimizer_shares:
        result["optimizer_shares"] = diagnostics.optimizer_shares
    if test_scores is not None:
        add_scores(result, "test", test_scores, data.scored_digest("test"))
    if status == "finished" and best_validation is not None:
        result["best_step"] = best_validation["step"]
        _add_validation_scores(result, best_validation, experiment)
    return result


def make_empty_scores() -> dict[str, dict[str, Any]]:
    """Return the keys of a result that `add_scores` fills, each with an empty dict."""
    return {"metrics": {}, "counts": {}, "signatures": {}, "data_digests": {}, "by_step": {}, "by_series": {}}


def add_scores(result: Record, split: str, scores: Scores, data_digest: str) -> None:
    """Add `scores` to `result` under names that begin with `split`. `data_digest` identifies the scored items."""
    sections: Record = {"metrics": scores.metrics, "signatures": scores.signatures, **scores.breakdowns}
    for key, values in sections.items():
        section = result.setdefault(key, {})
        for name, value in values.items():
            section[f"{split}/{name}"] = value
    result["counts"][split] = scores.count
    result["data_digests"][split] = data_digest
    result["notes"] += [f"{split}: {note}" for note in scores.notes]


def _add_validation_scores(result: Record, validation: Record, experiment: ResolvedExperiment) -> None:
    settings = experiment.trainer_settings
    metrics = {name.removeprefix("val/"): value for name, value in validation["metrics"].items()}
    scores = Scores(metrics, validation["count"], None, validation["signatures"], list(validation["notes"]))
    data_digest = experiment.data.scored_digest("val")
    item_count = experiment.data.count("val")
    if settings.limit_val_batches and scores.count < item_count:  # It must not be compared with a score on all items.
        data_digest = compute_digest([data_digest, settings.limit_val_batches, settings.world_size])
        scores.notes.append(f"trainer.limit_val_batches left {scores.count:,} of {item_count:,} items.")
    add_scores(result, "val", scores, data_digest)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

"""Decide from its directory whether a run starts, resumes, has finished or is stale, and record each start."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from lightning import Callback

from seqlab.data.base import Split
from seqlab.data.overlap import TrainingFingerprints
from seqlab.errors import SeqlabError
from seqlab.harness.run import distributed, provenance
from seqlab.harness.run.code_record import CodeRecord
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.preflight import check_run
from seqlab.harness.run.provenance import Staleness
from seqlab.harness.run.records import Record
from seqlab.harness.run.resolution import ResolvedExperiment, resolve_experiment, resolve_hardware
from seqlab.tasks.base import Task
from seqlab.utils.console import console, report_note
from seqlab.utils.files import open_atomic, write_json, write_text
from seqlab.utils.provenance import source
from seqlab.utils.provenance.file_usage import suspend_recording

# What to do with a run whose code or data has changed: raise an error, use it anyway, or archive it and train again.
StalePolicy = Literal["refuse", "keep", "rerun"]


@dataclass(frozen=True)
class ActiveRun:
    """An unfinished run whose directory is locked and whose start is recorded."""

    id: str
    experiment: ResolvedExperiment
    directory: RunDirectory
    is_resumed: bool  # Whether the directory has a last.ckpt.
    original: RunDirectory | None  # The run that this one reproduces or extends.


def open_run(
    experiment: Experiment,
    directory: RunDirectory,
    exit_stack: ExitStack,
    stale: StalePolicy,
    cli_overrides: Sequence[str] | None,
    original: RunDirectory | None,
    is_extension: bool,
) -> ActiveRun | None:
    """Lock `directory` until `exit_stack` closes, load the data and record this start. Return None for a finished run.

    Every rank must call this. Rank 0 does the checks and the writing, and fills the data cache for the others.
    """
    parent = original if is_extension else None
    resolved = None

    def start_run() -> tuple[str, Record] | None:
        nonlocal resolved
        prepared = _prepare_directory(experiment, directory, exit_stack, stale, cli_overrides, parent)
        if prepared is None:
            return None
        resolved, run_inputs = prepared
        run_id = _record_start(resolved, run_inputs, directory, parent)
        return run_id, resolved.requested.reader_settings

    start = distributed.run_on_rank_zero(start_run)
    if start is None:
        return None
    run_id, reader_settings = start
    if resolved is None:  # On the other ranks.
        resolved = _resolve(experiment.with_reader_settings(reader_settings))
    return ActiveRun(run_id, resolved, directory, directory.last_checkpoint_path.exists(), original)


def restore_callbacks(run: ActiveRun, task: Task, callbacks: list[Callback]) -> tuple[int, bool]:
    """Load the state of `callbacks` from the run's last.ckpt, and migrate that checkpoint for `trainer.fit`.

    Return the checkpoint's update count, and whether fitting has ended, so that only the test remains.
    """
    if not run.is_resumed:
        return 0, False
    checkpoint = run.directory.resume_checkpoint
    run.experiment.requested.renames.migrate_checkpoint(checkpoint, task, run.directory.last_checkpoint_path)
    for callback in callbacks:
        if callback.state_key in checkpoint["callbacks"]:  # Formats 1 and 2 have no `TrainingDiagnostics`.
            callback.load_state_dict(checkpoint["callbacks"][callback.state_key])
    # `open_run` has compared the settings, and `ResumeCheckpoint` computes the loop counters from the update count.
    checkpoint.pop("hyper_parameters", None)
    checkpoint.pop("loops", None)
    steps = checkpoint["global_step"]
    return steps, checkpoint["stopped_early"] or steps == run.experiment.trainer_settings.max_steps


def _resolve(experiment: Experiment) -> ResolvedExperiment:
    return resolve_experiment(experiment, resolve_hardware(experiment))


def _resolve_new_run(experiment: Experiment, cli_overrides: Sequence[str] | None) -> ResolvedExperiment:
    resolved = _resolve(experiment)
    check_run(resolved, cli_overrides)
    return resolved


def _prepare_directory(
    requested: Experiment,
    directory: RunDirectory,
    exit_stack: ExitStack,
    stale: StalePolicy,
    cli_overrides: Sequence[str] | None,
    parent: RunDirectory | None,
) -> tuple[ResolvedExperiment, Record] | None:
    """Lock `directory`, and apply `stale` to the run in it and to `parent`.

    Return the resolved experiment and its `collect_run_inputs`, or None if the run has finished.
    """
    if stale == "rerun" or not directory.result_path.exists():
        requested.wandb.validate_access()
    experiment = requested
    is_new = not directory.provenance_path.exists()
    if not is_new:
        experiment = requested.with_reader_settings(directory.read_reader_settings(requested.data))
    run_inputs = provenance.collect_run_inputs(experiment)
    resolved = None
    if is_new:  # Before the lock, so that invalid data or settings leave no directory behind.
        resolved = _resolve_new_run(experiment, cli_overrides)
    if parent is not None:
        staleness = Staleness.from_provenance(parent.read_provenance(), run_inputs, experiment.settings_migration)
        _check_not_stale(parent, replace(staleness, settings=[]), stale, will_train=True)
        parent.read_history()  # It raises an error if the history is incomplete.
    exit_stack.enter_context(directory.acquire_lock())

    if directory.provenance_path.exists():  # Another command may have created it before the lock was acquired.
        staleness = Staleness.from_provenance(directory.read_provenance(), run_inputs, experiment.settings_migration)
        has_progress = directory.last_checkpoint_path.exists() or directory.result_path.exists()
        if experiment.trainer_settings.debugging_settings or (staleness and (stale == "rerun" or not has_progress)):
            if resolved is None:  # The new run does not keep the archived run's reader settings.
                run_inputs = provenance.collect_run_inputs(requested)
                resolved = _resolve_new_run(requested, cli_overrides)
            reason = str(staleness) if staleness else "debugging settings"
            console.print(f"{directory.path} was made with {reason}. It is now {directory.archive_run()}.")
        else:
            _check_not_stale(directory, staleness, stale, will_train=not directory.result_path.exists())
    if directory.result_path.exists():
        console.print(f"{directory.path} has already finished.")
        return None

    if resolved is None:
        resolved = _resolve(experiment)
    if directory.last_checkpoint_path.exists():
        _check_same_splits(resolved, directory, directory.resume_checkpoint["metadata"])
    elif parent is not None:
        _check_same_splits(resolved, parent, parent.read_checkpoint(parent.last_checkpoint_path)["metadata"])
    return resolved, run_inputs


def _check_not_stale(directory: RunDirectory, staleness: Staleness, stale: StalePolicy, will_train: bool) -> None:
    """Raise an error if `staleness` is not empty, unless `stale` is "keep" and the run can be kept."""
    if not staleness:
        return
    # A run with other settings is never the requested one, and training never continues with other data.
    may_keep = not staleness.settings and not (will_train and staleness.data)
    if may_keep and stale == "keep":
        console.print(f"Note: {directory.path} was made with {staleness}.")
        return
    lines = [
        f"{directory.path} was made with {staleness}.",
        "Choose another directory with out=DIR, or add --stale rerun to archive it and train again.",
    ]
    if may_keep:
        lines.append("Add --stale keep to use it as it is.")
    if not will_train and any(change.startswith("trainer.max_") for change in staleness.settings):
        lines.append(f"To train it for longer: seqlab extend {directory.path} --steps N")
    raise SeqlabError("\n".join(lines))


def _check_same_splits(experiment: ResolvedExperiment, run: RunDirectory, metadata: Record) -> None:
    """Raise an error unless the loaded data has the training examples and the scored splits that `run` stored.

    Equal checksums of the data files do not imply this, because the code that reads and splits them may have changed.
    """
    changed_splits = []
    stored = TrainingFingerprints.load(run.verify_checksum(run.training_fingerprints_path))  # Format 1 has none.
    if stored is not None:
        current = experiment.training_fingerprints
        if not (np.array_equal(stored.train, current.train) and np.array_equal(stored.targets, current.targets)):
            changed_splits.append("train")
    split: Split
    for split in get_args(Split):
        exported_paths = [run.verify_checksum(path) for path in run.data.glob(f"{split}.*")]
        if exported_paths:
            stored_data = experiment.build_data()
            with suspend_recording():
                stored_data.load_split(split, metadata, run.data)
            if stored_data.scored_digest(split) != experiment.data.scored_digest(split):
                changed_splits.append(split)
    if changed_splits:
        raise SeqlabError(
            f"{run.path} cannot continue: the current code reads other examples for {', '.join(changed_splits)} than "
            f"those recorded in {run.data}. Use the code that started the run, or train a new run with out=DIR."
        )


def _record_start(
    experiment: ResolvedExperiment, run_inputs: Record, directory: RunDirectory, parent: RunDirectory | None
) -> str:
    """Write the provenance, config, code and scored data of this start to `directory`, and return the run's id."""
    code_record = CodeRecord([experiment.requested], directory.path)
    run_inputs = run_inputs | {"source": source.make_source_record(code_record.files, run_inputs["source"])}
    record = _build_provenance(run_inputs, provenance.collect_environment(experiment, code_record), directory, parent)
    record.pop("rules", None)  # The reader version of formats 1 and 2, which the reader settings replace.
    write_json(directory.provenance_path, record | {"reader_settings": experiment.requested.reader_settings})
    directory.write_config(experiment.config)

    if parent is not None and parent.code.exists() and not directory.code.exists():
        shutil.copytree(parent.code, directory.code, ignore=shutil.ignore_patterns("__pycache__"))
    code_record.copy_to(directory.code)
    notebook_source = experiment.requested.get_notebook_source()
    if notebook_source:
        write_text(directory.path / "notebook.txt", notebook_source)

    experiment.data.export(directory.data)
    # It grows with the corpus, so a restart keeps it.
    if not (directory.training_fingerprints_path.exists() and directory.last_checkpoint_path.exists()):
        experiment.training_fingerprints.save(directory.training_fingerprints_path)
    if parent is not None and not directory.last_checkpoint_path.exists():
        for parent_path, path in [
            (parent.metrics_path, directory.metrics_path),
            (parent.last_checkpoint_path, directory.last_checkpoint_path),
        ]:
            with parent_path.open("rb") as parent_file, open_atomic(path) as file:
                shutil.copyfileobj(parent_file, file)
    return record["id"]


def _build_provenance(
    run_inputs: Record, environment: Record, directory: RunDirectory, parent: RunDirectory | None
) -> Record:
    """Return the content of provenance.json with this start added, and report how it differs from the previous one."""
    if directory.provenance_path.exists():
        step = directory.resume_checkpoint["global_step"] if directory.last_checkpoint_path.exists() else 0
        record = provenance.add_restart(directory.read_provenance(), run_inputs, environment, step)
        changes = [f"Changed: {change}." for change in record["restarts"][-1]["changed"]]
        console.print(f"Resuming from update {step}.", *changes)
    elif parent is not None:  # An extension inherits its parent's starts, with their changes of code and hardware.
        step = parent.read_result()["steps"]
        parent_record = parent.read_provenance()
        record = provenance.add_restart(parent_record, run_inputs, environment, step)
        record |= {"id": provenance.generate_id(), "extends": parent_record["id"], "settings": run_inputs["settings"]}
    else:
        return provenance.make_initial_record(run_inputs, environment)
    changed_files = provenance.get_changed_files(record["restarts"][-1])
    if changed_files and step > 0:
        report_note(f"Training continued from update {step:,} with {Staleness([], [], changed_files)}.")
    return record

"""Use a trained run: predict, evaluate, inspect, extend and reproduce."""

__lazy_modules__ = ["seqlab.inspection.page"]  # Plotting is slow to import.

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqlab.data.base import Data, Split
from seqlab.data.overlap import Overlap, TrainingFingerprints, describe_overlap
from seqlab.data.record import get_data_paths
from seqlab.errors import SeqlabError, UnknownSettingError
from seqlab.harness.config.compose import compose
from seqlab.harness.config.migrations import RENAMED_SETTING_HINT
from seqlab.harness.run import provenance
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.records import Record
from seqlab.harness.run.reproduce import Comparison, extend_run, reproduce_run
from seqlab.harness.run.resolution import resolve_hardware
from seqlab.harness.run.results import add_scores, make_empty_scores, run_test
from seqlab.harness.run.resume import StalePolicy
from seqlab.harness.trainer.settings import split_arguments, suppress_lightning_messages
from seqlab.harness.trainer.signals import SignalInterrupt
from seqlab.inspection.page import Inspection
from seqlab.tasks.base import Task
from seqlab.training.cuda_graphs import CudaGraphs
from seqlab.utils import hardware
from seqlab.utils.config import Config, apply_overrides, parse_overrides
from seqlab.utils.console import console
from seqlab.utils.files import check_no_external_symlinks, check_output_is_not_input, stage_output_directory
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.schema import resolve_code_directory

# The keys that `evaluate` may override begin with one of these.
_OVERRIDABLE_PREFIXES = (
    "data.",
    "search.",
    "task.label_smoothing",
    "trainer.accelerator",
    "trainer.threads",
    "trainer.cuda_graphs",
)
# Scoring uses one device of this machine and all of the data, however the run was trained.
_SCORING_TRAINER_SETTINGS = {
    "accelerator": "auto",
    "devices": 1,
    "num_nodes": 1,
    "strategy": "auto",
    "threads": None,
    "precision": "32-true",
    "limit_val_batches": None,
    "profiler": None,
    "detect_anomaly": False,
    "fast_dev_run": False,
    "overfit_batches": 0,
}


class UnsupportedMethodError(SeqlabError, AttributeError):
    """A run's task does not have the requested inference method."""


class Run:
    """A stored run, which also has its task's inference methods, such as `translate`. Weights load on first use."""

    def __init__(self, path: Path | str, code: Path | str | None = None) -> None:
        self.directory = RunDirectory(path)
        self.path = self.directory.path
        self.code = code
        self.config = self.directory.read_config(code)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(Run, name) or "config" not in vars(self):
            return object.__getattribute__(self, name)
        if name not in self.task.run_methods:
            action = name.removesuffix("_stream")
            data_name = self.config["chosen"]["data"]
            raise UnsupportedMethodError(f"{self.path} was trained on data={data_name}, not to {action}.")
        return getattr(self.task, name)

    @property
    def result(self) -> Record:
        """The content of result.json."""
        return self.directory.read_result()

    @property
    def task(self) -> Task:
        """The LightningModule, with the weights that validation selected, in evaluation mode."""
        # Its methods may import more of the user's modules.
        user_code.activate(resolve_code_directory(self.config["code"]))
        return self._task

    @cached_property
    def _task(self) -> Task:
        experiment = self._build_experiment(_make_scoring_config(self.config))
        try:
            experiment.trainer_settings.check_device()
        except SeqlabError as error:
            raise SeqlabError(f"{error}\nTo use a trained run on the CPU, set CUDA_VISIBLE_DEVICES=''.") from error
        hardware.disable_malloc_trim()
        if experiment.code_directory and self.directory.provenance_path.exists():
            modified_names = provenance.find_modified_inputs(self.directory.read_provenance(), experiment)
            user_names = ", ".join(name for name in modified_names if not name.startswith("seqlab/"))
            if user_names:
                console.print(
                    f"Note: {user_names} changed after training. {self.directory.code} has the original code."
                )
        return self._load_task(experiment).to(experiment.trainer_settings.accelerator)

    @cached_property
    def _checkpoint(self) -> Record:
        if not self.directory.best_checkpoint_path.exists():
            raise SeqlabError(
                f"{self.path} has no best.ckpt: it is a debugging run, or it ended before its first validation."
            )
        return self.directory.read_checkpoint(self.directory.best_checkpoint_path)

    def _build_experiment(self, config: Config) -> Experiment:
        """Return the experiment of `config`, whose data is read with this run's columns and split."""
        try:
            experiment = Experiment(config)
        except UnknownSettingError as error:
            raise SeqlabError(f"In {self.directory.config_path}: {error} {RENAMED_SETTING_HINT}") from error
        if not self.directory.provenance_path.exists():
            return experiment
        return experiment.with_reader_settings(self.directory.read_reader_settings(experiment.data))

    def _load_task(self, experiment: Experiment) -> Task:
        task = experiment.build_task(self._checkpoint["metadata"])
        checkpoint = experiment.renames.migrate_checkpoint(
            dict(self._checkpoint), task, self.directory.best_checkpoint_path
        )
        try:
            task.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            commit = self.directory.read_provenance()["commit"]
            raise SeqlabError(
                f"The weights in {self.path} do not fit the model's current code. They were trained at commit {commit}."
            ) from error
        task.cuda_graphs = CudaGraphs() if experiment.trainer_settings.uses_cuda_graphs else None
        return task.eval()

    def _load_stored_split(self, data: Data, split: Split) -> None:
        """Load `split` into `data` from the run's own copy of it, after verifying that copy."""
        metadata = self._checkpoint["metadata"]
        check_no_external_symlinks(self.path)
        for path in self.directory.data.glob(f"{split}.*"):
            self.directory.verify_checksum(path)
        data.load_split(split, metadata, self.directory.data)

    def inspect(self, given: str | Path | None = None, item: int = 0, attribution: bool = True) -> "Inspection":
        """Capture the model's internals for the input `given`, a text or an image's path, or else for validation `item`."""
        experiment = self._build_experiment(_make_scoring_config(self.config))
        self._load_stored_split(experiment.data, "val")
        # The task stays on the CPU, where a recurrent layer has gradients in evaluation mode too.
        inspection = Inspection.of(self._load_task(experiment), experiment.data, given, item, attribution)
        inspection.predictions = {}
        for _, name, *_ in inspection.subject.prediction_figures:
            path = self.directory.predictions / name
            if path.exists():
                inspection.predictions[path.name] = self.directory.verify_checksum(path)
        return inspection

    def evaluate(
        self, overrides: Sequence[str] = (), split: Split = "test", predictions: Path | str | None = None
    ) -> Record:
        """Score best.ckpt on `split` with `overrides`, and return a dict shaped like result.json. The run is unchanged.

        `predictions` is a directory to write the predictions to.
        """
        result = self.result
        experiment, uses_other_data = build_eval_experiment(self.config, overrides, split, self._build_experiment)
        data = experiment.data
        if predictions is not None:
            self._check_predictions_directory(Path(predictions), split, data)
        settings = resolve_hardware(experiment)
        task = self._load_task(experiment)
        if uses_other_data:
            data.load_split(split, self._checkpoint["metadata"], None)
        else:
            self._load_stored_split(data, split)
        data.is_loaded = True
        data.test_split = split
        try:
            with suppress_lightning_messages():
                scores = run_test(settings.build_trainer([]), task, data)
        except SignalInterrupt as stopped:
            stopped.exit_process()
        if predictions is not None:
            with stage_output_directory(Path(predictions)) as staging_directory:
                data.write_predictions(split, scores.predictions, staging_directory)
                statistics_path = staging_directory / f"{split}.items.npz"
                np.savez_compressed(statistics_path, allow_pickle=False, **scores.item_statistics)

        if uses_other_data:
            result["synthetic"] = data.synthetic and not get_data_paths(data)
            del result["audit"]  # It describes the data that the run was trained with.
        notes = [note for note in result.get("notes", []) if not note.startswith(("val: ", "test: "))]
        overlap = self._count_overlap(data, split, result["overlap"].get(split, {}), uses_other_data)
        if overlap:
            notes.append(f"{split}: {describe_overlap(overlap, scores.count)}.")
        modified_names = provenance.find_modified_inputs(self.directory.read_provenance(), experiment)
        if modified_names:
            notes.append(f"Scored with code or inputs that have changed since training: {', '.join(modified_names)}.")
        result |= make_empty_scores()
        result |= {"notes": notes, "overlap": {split: overlap}, "overrides": list(overrides)}
        add_scores(result, split, scores, data.scored_digest(split))
        return result

    def _count_overlap(self, data: Data, split: Split, stored_overlap: Overlap, uses_other_data: bool) -> Overlap:
        """Return how many items of `split` the run was trained on. `stored_overlap` has the counts of its result."""
        fingerprints = TrainingFingerprints.load(
            self.directory.verify_checksum(self.directory.training_fingerprints_path)
        )
        overlap = dict(stored_overlap)
        if uses_other_data:  # Only the unknown counts apply to it too.
            overlap = {name: None for name, count in stored_overlap.items() if count is None}
        if fingerprints is not None:  # For the same data too, because a result of format 2 compared only the inputs.
            overlap |= fingerprints.count_overlap(data, split)
        elif uses_other_data:
            overlap["train"] = None
        return overlap

    def _check_predictions_directory(self, directory: Path, split: Split, data: Data) -> None:
        if directory.resolve().is_relative_to(self.path.resolve()):
            raise SeqlabError(f"--predictions={directory} is inside the run directory. Choose a directory outside it.")
        for output_path in directory.glob(f"{split}.*"):  # Even earlier predictions, if they are now the references.
            for data_path in get_data_paths(data):
                check_output_is_not_input(data_path, output_path)

    def extend(
        self, steps: int, overrides: Sequence[str] = (), out: Path | str | None = None, stale: StalePolicy = "refuse"
    ) -> "Run":
        """Continue training to a total of `steps` updates in the new directory `out`. This run is unchanged."""
        return Run(extend_run(self.directory, steps, overrides, out, self.code, stale).path, self.code)

    def reproduce(self, overrides: Sequence[str] = ()) -> Comparison:
        """Train this run again in a sibling directory, and compare the two."""
        return reproduce_run(self.directory, overrides, self.code)


def _make_scoring_config(config: Config) -> Config:
    """Return a stored `config` without its callbacks, loggers and Lightning's other arguments, which are not trusted."""
    trainer, _ = split_arguments(config["trainer"])
    return config | {"trainer": trainer | _SCORING_TRAINER_SETTINGS, "callbacks": {}, "loggers": {}}


def build_eval_experiment(
    stored_config: Config,
    overrides: Sequence[str],
    split: Split,
    build_experiment: Callable[[Config], Experiment] = Experiment,
) -> tuple[Experiment, bool]:
    """Return the experiment that scores a run on `split` with `overrides`, and whether they select other data.

    An override that training has fixed, or that would have no effect, raises an error.
    """
    config = _make_scoring_config(stored_config)
    overrides_by_key = {override.key_or_group: str(override.input_line) for override in parse_overrides(overrides)}
    data_override = overrides_by_key.pop("data", None)
    if data_override:
        config = _replace_data_section(config, compose([data_override]))
    for key in overrides_by_key:
        if not key.startswith(_OVERRIDABLE_PREFIXES):
            raise SeqlabError(
                f"{key} was fixed by training. These can change: data, {', '.join(_OVERRIDABLE_PREFIXES)}"
            )
    experiment = build_experiment(apply_overrides(config, list(overrides_by_key.values())))
    if not experiment.model.is_trainable and any(key.startswith("search.") for key in overrides_by_key):
        raise SeqlabError(f"model={config['chosen']['model']} does no search, so search.* would have no effect.")

    uses_other_data = data_override is not None
    for key in overrides_by_key:
        section, _, name = key.partition(".")
        if section != "data":
            continue
        if name in experiment.data.training_settings:
            raise SeqlabError(f"{key} affects training alone, so it would change nothing here.")
        if name.startswith(("val", "test")) and not name.startswith(split):
            raise SeqlabError(f"{key} has no effect when scoring {split}. Choose the split with --split.")
        if name not in experiment.data.scoring_settings:
            uses_other_data = True
    return experiment, uses_other_data


def _replace_data_section(config: Config, other_config: Config) -> Config:
    """Return `config` with the data of `other_config`, except for the data settings that the weights depend on."""
    name = other_config["chosen"]["data"]
    if other_config["task"]["_target_"] != config["task"]["_target_"]:
        raise SeqlabError(f"data={name} belongs to another task than this run's.")
    if name == config["chosen"]["data"]:
        return config  # With the default split instead of the run's, training rows might be scored.
    inherited_settings = Experiment(config).data.get_inherited_settings()
    return config | {"data": other_config["data"] | inherited_settings, "chosen": config["chosen"] | {"data": name}}

"""Read and write a study's directory. study.json lists the study's runs, and each run stores its results.

A field's `alias` is its key in study.json, which must not change.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    with_config,
)

from seqlab.data.overlap import describe_overlap
from seqlab.errors import SeqlabError
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.records import RecordId, validate_record
from seqlab.utils.files import check_no_external_symlinks, read_json, write_json

# A study.json of format 1 or 2 stores no ranges. These are the ones that its reports used.
_FORMAT_2_METRIC_RANGES = {
    **dict.fromkeys(["bleu", "chrf", "chrf++"], (0.0, 100.0)),
    **dict.fromkeys(["accuracy", "f1"], (0.0, 1.0)),
    **dict.fromkeys(["loss", "mse", "mae", "mse_units", "mae_units", "mase"], (0.0, math.inf)),
    **dict.fromkeys(["ter", "wer", "error", "train_seconds"], (0.0, math.inf)),
    "perplexity": (1.0, math.inf),
}
# The sections of result.json whose keys begin with a split's name.
_PER_SPLIT_SECTIONS = ("metrics", "signatures", "counts", "data_digests", "overlap")


class Note(NamedTuple):
    # "val", "test", the name of an evaluation, or "train_seconds". None if the note concerns all of a run's scores.
    split: str | None
    text: str

    def __str__(self) -> str:
        return f"{self.split}: {self.text}" if self.split else self.text


def _parse_notes(result: dict[str, Any]) -> list[Note]:
    """Return the notes of a stored `result`, without those that only repeat its overlap counts."""
    overlap_notes = []
    for split, counts in result["overlap"].items():
        if counts and split in result["counts"]:
            overlap_notes.append(f"{split}: {describe_overlap(counts, result['counts'][split])}.")
    notes = []
    for sentence in result.get("notes", []):
        if sentence in overlap_notes:
            continue
        prefix, _, text = sentence.partition(": ")
        if prefix in ("val", "test"):
            notes.append(Note(prefix, text))
        else:
            notes.append(Note(None, sentence))
    return notes


class JobFilePaths:
    """The paths of one job of a study. `subdirectory` is "runs" for training, and "evaluations" for scoring."""

    def __init__(self, study_directory: Path, name: str, subdirectory: str = "runs") -> None:
        if Path(name).name != name or name in ("", ".."):
            raise SeqlabError(f"{study_directory / 'study.json'} names a run outside its directory: {name}")
        self.name = name
        self.directory = RunDirectory(study_directory / subdirectory / name)
        log_directory = study_directory / "logs"
        self.log_path = log_directory / f"{name}.log"
        # The first error that any rank raised in the current attempt.
        self.exception_path = log_directory / f"{name}.error"
        self.failure_marker_path = log_directory / f"{name}.failed"  # The cause of the failure, until the next attempt.
        self.slurm_id_path = log_directory / f"{name}.slurm"

    def read_status(self) -> str:
        """Return "finished", "diverged", "failed", "unfinished" or "pending"."""
        if self.directory.result_path.exists():
            return self.directory.read_result()["status"]
        if self.failure_marker_path.exists():
            return "failed"
        if self.directory.provenance_path.exists():
            return "unfinished"
        return "pending"


@dataclass(eq=False)
class RunRecord:
    """One seed of a variant, with its evaluations. An external system has evaluations only."""

    seed: int
    paths: JobFilePaths | None  # None for an external system, and while the variant's tuning is incomplete.
    staleness_description: str | None  # How the run differs from the study's code and data, if `--stale keep` kept it.
    # Scoring jobs, by evaluation name or "test".
    scoring_paths: list[tuple[str, JobFilePaths]] = field(default_factory=list)
    # Whether `paths` is another variant's run, which differs only in search.*. If so, the first of `scoring_paths` has
    # this variant's test scores.
    has_search_override: bool = False

    @cached_property
    def status(self) -> str:
        if self.paths:
            return self.paths.read_status()
        return "finished" if self.scoring_paths else "pending"

    @property
    def directory(self) -> RunDirectory:
        assert self.paths is not None
        return self.paths.directory

    @property
    def test_directory(self) -> RunDirectory:
        """The directory that contains the run's outputs on the test set."""
        if self.has_search_override and self.scoring_paths:
            _, test_paths = self.scoring_paths[0]
            return test_paths.directory
        return self.directory

    @cached_property
    def history(self) -> list[dict[str, float]]:
        return self.directory.read_history() if self.paths else []

    @cached_property
    def thread_counts(self) -> set[int]:
        """The values of trainer.threads with which the run trained. A resumed run may have several."""
        if not (self.get_value("steps") and self.directory.provenance_path.exists()):
            return set()
        record = self.directory.read_provenance()
        return {start["trainer"]["threads"] for start in (record, *record["restarts"])}

    @cached_property
    def result(self) -> dict[str, Any]:
        """The run's result.json, with the test scores of each evaluation added under that evaluation's name."""
        if self.status not in ("finished", "diverged"):
            return {}
        if self.paths:
            result = self.directory.read_result()
        else:
            result = {section: {} for section in (*_PER_SPLIT_SECTIONS, "audit")}
        # The run's validation and test scores were measured with another variant's search.
        if self.has_search_override:
            result["metrics"] = {}
        for split, evaluation in self._read_evaluation_results():
            for section in _PER_SPLIT_SECTIONS:
                for key, value in evaluation.get(section, {}).items():
                    if key.startswith("test"):
                        result[section][split + key.removeprefix("test")] = value
        return result

    @cached_property
    def notes(self) -> list[Note]:
        """The notes of the run and of its evaluations, except those that `describe_overlap` returns."""
        if not self.result:
            return []
        notes = _parse_notes(self.directory.read_result()) if self.paths else []
        if self.has_search_override:  # The notes of a split concern another variant's scores.
            notes = [note for note in notes if note.split is None]
        for split, evaluation in self._read_evaluation_results():
            for note in _parse_notes(evaluation):
                is_inherited = note.split != "test" and note in notes
                if not is_inherited:
                    notes.append(Note(split, note.text))
            if evaluation.get("synthetic") and not self.result.get("synthetic"):
                notes.append(Note(split, "The data is synthetic."))
        return list(dict.fromkeys(notes))

    def _read_evaluation_results(self) -> list[tuple[str, dict[str, Any]]]:
        return [
            (split, paths.directory.read_result())
            for split, paths in self.scoring_paths
            if paths.directory.result_path.exists()
        ]

    def get_value(self, metric: str) -> float | None:
        """Return the value of `metric`, such as "test/bleu" or "train_seconds", if the run finished and has it."""
        if self.status != "finished":
            return None
        return self.result["metrics"].get(metric, self.result.get(metric))

    def get_comparison_key(self, metric: str) -> tuple[str | None, str | None]:
        """Return the scored data's hash and the signature of `metric`. Scores are comparable only if both match."""
        split = metric.partition("/")[0]
        return self.result["data_digests"].get(split), self.result["signatures"].get(metric)

    def describe_overlap(self, metric: str) -> str | None:
        """Describe the overlap of the split of `metric` with the model's training data. Return None if it has none."""
        if self.get_value(metric) is None:
            return None
        split = metric.partition("/")[0]
        counts = self.result["overlap"].get(split)
        if not counts:
            return None
        return describe_overlap(counts, self.result["counts"][split])

    def load_item_statistics(self, metric: str) -> Any:
        """Return the array with the statistics of `metric` for each test item, or None if none was stored."""
        split, _, name = metric.partition("/")
        directories = [paths.directory for evaluation_name, paths in self.scoring_paths if evaluation_name == split]
        if split == "test" and self.paths:
            directories.append(self.test_directory)
        for directory in directories:
            if directory.item_statistics_path.exists():
                with np.load(directory.verify_checksum(directory.item_statistics_path)) as arrays:
                    if name in arrays:
                        return arrays[name]
        return None


class _StoredRun(BaseModel, validate_by_name=True):
    """A `RunRecord` in study.json, where a directory's name stands for its `JobFilePaths`."""

    seed: int
    name: str | None
    stale: str | None
    has_search_override: Annotated[bool, Field(alias="has_own_search")] = False
    evaluations: Annotated[list[tuple[str, str]], Field(alias="scored")] = []


def _deserialize_run(value: Any, info: ValidationInfo[Path]) -> RunRecord:
    stored = _StoredRun.model_validate(value)
    study_directory = info.context
    paths = JobFilePaths(study_directory, stored.name) if stored.name else None
    evaluations = [(split, JobFilePaths(study_directory, name, "evaluations")) for split, name in stored.evaluations]
    return RunRecord(stored.seed, paths, stored.stale, evaluations, stored.has_search_override)


def _serialize_run(run: RunRecord) -> _StoredRun:
    return _StoredRun(
        seed=run.seed,
        name=run.paths.name if run.paths else None,
        stale=run.staleness_description,
        has_search_override=run.has_search_override,
        evaluations=[(split, paths.name) for split, paths in run.scoring_paths],
    )


@dataclass
class TuningRecord:
    points: list[dict[str, str]]
    scores: list[float | None] | None  # None until tuning is complete. A diverged run's score is None.
    selected_point: Annotated[dict[str, str] | None, Field(alias="chosen")]  # The point with the best score.
    failed_count: Annotated[int, Field(alias="failed")]  # The number of tuning runs that failed.
    stale_count: Annotated[int, Field(alias="stale")]  # The number of tuning runs that `--stale keep` kept.
    steps: str | None = None  # The number of updates in a tuning run, if it differs from the variant's.
    runs: list[str] = field(default_factory=list)  # The names of the tuning runs' directories.


@dataclass
class VariantRecord:
    name: str
    axes: dict[str, str]
    differences: dict[str, Any]  # Its values of the settings that differ between the study's variants.
    baseline: str
    parameter_count: Annotated[int, Field(alias="parameters")]
    deterministic: bool  # The seed has no effect on it, so it has one run.
    tuning: TuningRecord | None
    runs: list[Annotated[RunRecord, PlainValidator(_deserialize_run), PlainSerializer(_serialize_run)]]
    data_follows_seed: bool = False
    is_external: Annotated[bool, Field(alias="is_outside")] = False  # It was trained elsewhere, and has only outputs.


_Bound = Annotated[float, PlainSerializer(str, return_type=str)]  # JSON has no infinity, so a bound is stored as text.


@with_config(ConfigDict(extra="forbid"))
@dataclass
class StudyRecord:
    """The contents of study.json."""

    directory: Annotated[Path, Field(exclude=True)]
    id: RecordId
    name: str
    question: str
    metric: str
    lower_is_better: bool
    validation_metric: str
    command: str
    commit: str | None
    uncommitted_changes: bool
    variants: list[VariantRecord]
    table: dict[str, bool] = field(default_factory=dict)  # The paper's columns, and whether lower is better in each.
    names: dict[str, str] = field(default_factory=dict)  # The paper's label for a variant or a column.
    # The minimum and maximum that each metric declares, by its name without a split.
    metric_ranges: dict[str, tuple[_Bound, _Bound]] = field(default_factory=lambda: dict(_FORMAT_2_METRIC_RANGES))

    def get_value_range(self, metric: str) -> tuple[float, float]:
        return self.metric_ranges.get(metric.rpartition("/")[2], (-math.inf, math.inf))

    @cached_property
    def tuning_runs(self) -> dict[str, list[RunRecord]]:
        """By variant name, the run of each tuning candidate. Its `seed` is the candidate's index, not TUNING_SEED."""
        runs: dict[str, list[RunRecord]] = {}
        for variant in self.variants:
            runs[variant.name] = []
            if variant.tuning:
                for index, name in enumerate(variant.tuning.runs):
                    runs[variant.name].append(
                        RunRecord(index, JobFilePaths(self.directory, name), staleness_description=None)
                    )
        return runs

    def write(self) -> None:
        write_json(self.directory / "study.json", _STUDY_ADAPTER.dump_python(self, by_alias=True))

    @staticmethod
    def read(directory: Path) -> "StudyRecord":
        path = directory / "study.json"
        if not path.is_file():
            raise SeqlabError(f"{directory} is not a study's directory: it has no study.json.")
        check_no_external_symlinks(directory)
        fields = read_json(path)
        del fields["format"]
        return validate_record(StudyRecord, fields | {"directory": directory}, path, context=directory)


_STUDY_ADAPTER = TypeAdapter(StudyRecord)

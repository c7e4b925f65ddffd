"""Record in provenance.json the settings, code and data behind a run, and detect when they have changed."""

import platform
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Self

from seqlab.data.work_cache import get_cache_directories
from seqlab.harness.config.compose import get_trial_id
from seqlab.harness.config.migrations import SettingsMigration
from seqlab.harness.run.code_record import CodeRecord
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.records import Record
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.trainer.settings import RUNTIME_SETTINGS
from seqlab.utils import hardware
from seqlab.utils.config import describe_changes
from seqlab.utils.files import compute_digest, read_json, write_json
from seqlab.utils.provenance import source
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.provenance.file_usage import Recording

ENVIRONMENT_KEYS = ("versions", "hardware", "trainer")
_CODE_CHANGE_PREFIX = "code: "
_SCORING_SOURCE_NAME = "source.json"
_LIBRARIES = ("torch", "lightning", "torchmetrics", "numpy", "sentencepiece", "sacrebleu", "hydra-core", "wandb")
_MAX_LISTED_NAMES = 6


def collect_run_inputs(experiment: Experiment) -> Record:
    """Return the settings, and the checksums of the code and the data, that determine the result of `experiment`."""
    return {
        "settings": experiment.get_identity(),
        "source": _collect_source(experiment),
        "data": experiment.compute_data_checksums(),
        "inputs": experiment.compute_input_checksums(),
        "reader_settings": experiment.reader_settings,
        "code_directory": experiment.code_directory,  # Not stored. A stored record's files are looked up from here.
    }


def _collect_source(experiment: Experiment) -> Record:
    """Return the record of the files that defining the experiment's classes used. Training adds to it."""
    user_code.activate(experiment.code_directory)
    files = source.collect_import_time_files(experiment.root_modules, experiment.code_directory)
    notebook_source = experiment.get_notebook_source()
    if not notebook_source:
        return source.make_source_record(files)
    notebook_record = {
        "files": {"__main__": compute_digest(notebook_source)},
        "meanings": {"__main__": compute_digest(experiment.get_notebook_source(normalized=True))},
    }
    return source.make_source_record(files, notebook_record)


def compute_code_hash(experiment: Experiment) -> str:
    """Return one AST hash of the code that defines the experiment's classes and the training loop."""
    return compute_digest(_collect_source(experiment)["meanings"])


def collect_environment(experiment: ResolvedExperiment, code_record: CodeRecord) -> Record:
    """Return the commit, versions and hardware. Environment variables are omitted, because they may hold secrets."""
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        versions[library] = version(library)
    return {
        **code_record.package,
        "own_code": next(iter(code_record.user_states.values()), None),
        "versions": versions,
        "hardware": hardware.describe_hardware(experiment.trainer_settings.accelerator),
        "trainer": {name: experiment.config["trainer"][name] for name in ("precision", *RUNTIME_SETTINGS)},
    }


def generate_id() -> str:
    """Return a random id for a run or a study. W&B uses the same one."""
    return secrets.token_hex(6)


def make_initial_record(run_inputs: Record, environment: Record) -> Record:
    """Return the provenance of a run's first start."""
    run_id = get_trial_id()
    if not run_id:
        run_id = generate_id()
    record = {"id": run_id, "started": _get_timestamp(), **environment, **run_inputs, "restarts": []}
    del record["code_directory"]
    return record


def add_restart(record: Record, run_inputs: Record, environment: Record, step: int) -> Record:
    """Return `record` with a restart from update `step`, which lists how it differs from the previous start."""
    previous_start = _get_starts(record)[-1]
    changes = describe_environment_changes(previous_start, environment)
    for name in source.find_changed_files(previous_start["source"], run_inputs["code_directory"], run_inputs["source"]):
        changes.append(_CODE_CHANGE_PREFIX + name)
    restart = {"step": step, "started": _get_timestamp(), "changed": changes, **environment}
    restart["source"] = run_inputs["source"]
    return record | {"restarts": [*record["restarts"], restart]}


def get_changed_files(restart: Record) -> list[str]:
    """Return the names of the source files that changed between the previous start and `restart`."""
    changes = restart["changed"]
    return [change.removeprefix(_CODE_CHANGE_PREFIX) for change in changes if change.startswith(_CODE_CHANGE_PREFIX)]


def describe_environment_changes(old: Record, new: Record) -> list[str]:
    """Return a line such as "versions.torch: 2.15 -> 2.16" for each entry of the start `old` that differs in `new`."""
    changes = []
    for key in ENVIRONMENT_KEYS:
        for change in describe_changes(old[key], new[key], old[key]):
            changes.append(f"{key}.{change}")
    return changes


def _get_starts(record: Record) -> list[Record]:
    return [record, *record["restarts"]]


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Staleness:
    """How a stored run differs from the requested one. It is false if nothing differs."""

    settings: list[str]
    data: list[str]
    code: list[str]

    @classmethod
    def from_provenance(cls, record: Record, run_inputs: Record, migration: SettingsMigration) -> Self:
        """Compare the stored provenance `record` with the `collect_run_inputs` of the requested run."""
        changed_data = []
        for role in sorted(record["data"].keys() | run_inputs["data"].keys()):
            if record["data"].get(role) != run_inputs["data"].get(role):
                changed_data.append(role)
        return cls(
            settings=describe_changes(migration(record["settings"]), run_inputs["settings"]),
            data=changed_data + _find_changed_inputs(migration.migrate_input_checksums(record), run_inputs["inputs"]),
            code=_find_changed_code(record, run_inputs["source"], run_inputs["code_directory"]),
        )

    def __bool__(self) -> bool:
        return bool(self.settings or self.data or self.code)

    def __str__(self) -> str:
        descriptions = []
        for kind, names in asdict(self).items():
            listed = ", ".join(names[:_MAX_LISTED_NAMES])
            if len(names) > _MAX_LISTED_NAMES:
                listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
            if names:
                descriptions.append(f"other {kind} ({listed})")
        return "; ".join(descriptions)


def _find_changed_inputs(stored_checksums: Record, current_checksums: Record) -> list[str]:
    """Return the keys whose files differ. A file that did not exist when the run started is its output, and is skipped."""
    return [key for key, checksum in stored_checksums.items() if checksum != current_checksums.get(key)]


def _find_changed_code(record: Record, loaded: Record, code: Path | None) -> list[str]:
    """Return the files that differ from those of any start of the run, and those in `loaded` that it never used."""
    changed = set()
    unrecorded = set(loaded["files"])
    for start in _get_starts(record):
        changed.update(source.find_changed_files(start["source"], code, loaded))
        unrecorded -= start["source"]["files"].keys()
    return sorted(changed | unrecorded)


def find_modified_inputs(record: Record, experiment: Experiment) -> list[str]:
    """List the inputs of scoring, and the source files that still exist, that have changed since `record` was stored."""
    loaded = _collect_source(experiment)
    changed_files = set()
    for start in _get_starts(record):
        changed_files.update(
            source.find_changed_files(start["source"], experiment.code_directory, loaded, include_missing=False)
        )
    stored_checksums = {}
    for key, checksum in experiment.settings_migration.migrate_input_checksums(record).items():
        if not key.startswith(("data.", "callbacks.")):
            stored_checksums[key] = checksum
    current_checksums = experiment.compute_input_checksums(for_training=False)
    return sorted(changed_files) + _find_changed_inputs(stored_checksums, current_checksums)


def find_current_name(directory: Path, key: object, code: Path | None) -> str:
    """Return the name below `directory` for the result of `key`, skipping results whose recorded files have changed."""
    name = compute_digest(key)[:16]
    while (directory / name / _SCORING_SOURCE_NAME).exists():
        if not source.find_changed_files(read_json(directory / name / _SCORING_SOURCE_NAME), code):
            break
        name = compute_digest(name)[:16]
    return name


def record_scoring(
    score: Callable[[RunDirectory], None], code: Path | None, input_directory: Path, output: RunDirectory
) -> None:
    """Call `score(output)`, and store the files that it used outside `input_directory` for `find_current_name`."""
    recording = Recording()
    with recording.activate():
        score(output)
    files = source.collect_recorded_files(recording, [], code, [input_directory, *get_cache_directories()])
    write_json(output.path / _SCORING_SOURCE_NAME, source.make_source_record(files))

"""Read and write the files of one run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from filelock import FileLock, Timeout

from seqlab.data.base import Data
from seqlab.data.record import StoredRun
from seqlab.errors import SeqlabError
from seqlab.harness.config import migrations
from seqlab.harness.run.records import Record, StoredConfig, StoredProvenance, StoredResult, validate_record
from seqlab.harness.trainer.checkpoints import load_checkpoint
from seqlab.utils.config import Config
from seqlab.utils.files import (
    FORMAT,
    check_archive,
    check_format,
    check_no_external_symlinks,
    compute_sha256,
    find_unused_path,
    make_corrupt_file_error,
    open_atomic,
    read_json,
    write_json,
    write_text,
)
from seqlab.utils.schema import resolve_code_directory

_LOCK_NAME = ".lock"


class RunDirectory:
    """The paths of a run's files, and methods that read each file in the current format."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config_path = self.path / "config.yaml"
        self.provenance_path = self.path / "provenance.json"
        self.metrics_path = self.path / "metrics.jsonl"
        self.last_checkpoint_path = self.path / "checkpoints" / "last.ckpt"
        self.best_checkpoint_path = self.path / "checkpoints" / "best.ckpt"
        self.data = self.path / "data"
        self.training_fingerprints_path = self.data / "seen.npz"  # The `TrainingFingerprints`.
        self.code = self.path / "code"
        self.figures = self.path / "figures"
        self.predictions = self.path / "predictions"
        self.item_statistics_path = self.predictions / "test.items.npz"
        self.checksums = self.path / "checksums.json"
        self.result_path = self.path / "result.json"  # It is written last, so it marks a run as ended.

    def write_config(self, config: Config) -> None:
        write_text(self.config_path, yaml.safe_dump({"format": FORMAT, **config}, sort_keys=False, allow_unicode=True))

    def read_config(self, code: Path | str | None) -> Config:
        """Return the stored config with the caller's `code` directory, because the stored one is not trusted."""
        if not self.config_path.is_file():
            message = f"{self.path} is not a run directory: it has no config.yaml."
            if any(self.path.glob("runs/*/config.yaml")):
                message += f" It is a study, and its runs are in {self.path / 'runs'}."
            raise SeqlabError(message)
        try:
            config = check_format(yaml.safe_load(self.config_path.read_bytes()), self.config_path)
        except yaml.YAMLError as error:
            raise SeqlabError(f"{self.config_path} is not plain YAML: {error}") from error
        validate_record(StoredConfig, config, self.config_path)
        del config["format"]
        code_setting = str(code) if code else None
        config = migrations.Renames.read(resolve_code_directory(code_setting)).migrate_config(config)
        return config | {"code": code_setting, "out": str(self.path)}

    def read_provenance(self) -> Record:
        record = read_json(self.provenance_path)
        validate_record(StoredProvenance, record, self.provenance_path)
        return migrations.migrate_provenance(record)

    def read_reader_settings(self, data: Data) -> Record:
        """Return the attribute values under which `data` has this run's columns and split. A new run needs none."""
        record = self.read_provenance()
        if "reader_settings" in record:
            return record["reader_settings"]
        audit = self.read_result()["audit"] if self.result_path.exists() else {}
        metadata = {}
        for checkpoint_path in (self.best_checkpoint_path, self.last_checkpoint_path):
            if checkpoint_path.exists():
                metadata = self.read_checkpoint(checkpoint_path)["metadata"]
                break
        check_no_external_symlinks(self.path)
        return data.convert_stored_run(StoredRun(record["rules"], audit, metadata, self.data))

    def read_result(self) -> Record:
        if not self.result_path.exists():
            raise SeqlabError(f"{self.path} has not finished. Run its train command again first.")
        record = read_json(self.result_path)
        validate_record(StoredResult, record, self.result_path)
        return migrations.migrate_result(record)

    def write_result(self, result: Record) -> None:
        """Write `result`, after the checksums of the run's other files that are read later."""
        checksums = {}
        for path in (
            self.metrics_path,
            self.last_checkpoint_path,
            self.best_checkpoint_path,
            *self.data.rglob("*"),
            *self.predictions.rglob("*"),
        ):
            if path.is_file():
                checksums[self._get_relative_name(path)] = compute_sha256(path)
        write_json(self.checksums, {"files": checksums})
        write_json(self.result_path, result)

    def write_item_statistics(self, statistics_by_metric: dict[str, Any]) -> None:
        with open_atomic(self.item_statistics_path) as file:
            np.savez_compressed(file, allow_pickle=False, **statistics_by_metric)

    def _get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def verify_checksum(self, path: Path) -> Path:
        """Return `path`, one of the run's files, after checking that it has not changed since the run ended."""
        if not (path.is_file() and self.result_path.exists()):
            return path
        checksums = read_json(self.checksums)["files"] if self.checksums.exists() else {}
        expected = checksums.get(self._get_relative_name(path))
        if expected and compute_sha256(path) != expected:
            raise make_corrupt_file_error(path, "it has changed since the run ended")
        if not expected and path.suffix in (".npz", ".pt"):
            check_archive(path)
        return path

    def read_checkpoint(self, path: Path) -> Record:
        checkpoint = load_checkpoint(path)
        self.verify_checksum(path)
        return checkpoint

    @cached_property
    def resume_checkpoint(self) -> Record:
        """The content of last.ckpt, which is read once for all the steps of resuming."""
        return load_checkpoint(self.last_checkpoint_path)

    def pop_resume_checkpoint(self) -> Record:
        """Return `resume_checkpoint` and drop this object's reference to it, so that its memory can be freed."""
        checkpoint = self.resume_checkpoint
        del self.resume_checkpoint
        return checkpoint

    def read_history(self) -> list[dict[str, float]]:
        """Return the rows of metrics.jsonl. Those of a finished run must reach its last update."""
        rows = read_metrics_rows(self.verify_checksum(self.metrics_path))
        if self.result_path.exists() and self.metrics_path.exists():
            result = self.read_result()
            is_complete = bool(rows) and rows[-1]["step"] == result["steps"]
            if result["status"] == "finished" and not is_complete:
                raise make_corrupt_file_error(self.metrics_path, f"it ends before update {result['steps']}")
        return rows

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other commands. It must be empty or contain a run."""
        if not self.provenance_path.exists() and contains_files(self.path):
            raise SeqlabError(f"{self.path} contains other files than a run's. Choose an empty or new directory.")
        check_no_external_symlinks(self.path)
        with lock_directory(self.path):
            yield

    def archive_run(self) -> Path:
        """Move the run to a new sibling directory, and return that. The lock file stays, because it may be held."""
        archive_directory = find_unused_path(self.path, "stale")
        archive_directory.mkdir()
        # provenance.json is moved last, so that an interruption cannot leave a result without it.
        for path in sorted(self.path.iterdir(), key=lambda path: path == self.provenance_path):
            if path.name != _LOCK_NAME:
                path.rename(archive_directory / path.name)
        return archive_directory


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise an error at once if another command holds its lock."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_NAME, timeout=0).acquire()
    except Timeout as error:
        raise SeqlabError(
            f"Another command is working in {directory}. Wait for it, or choose another directory."
        ) from error
    with lock:
        yield


def contains_files(path: Path) -> bool:
    """Whether `path` is a file, or a directory with an entry that is not hidden."""
    return path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*"))


def read_metrics_rows(path: Path) -> list[dict[str, Any]]:
    """Return the complete lines of the metrics.jsonl at `path`, which may be missing or end in a partial line."""
    if not path.exists():
        return []
    *complete_lines, _ = path.read_bytes().split(b"\n")
    rows = []
    for line_number, line in enumerate(complete_lines, start=1):
        try:
            row = json.loads(line)
            is_valid = "step" in row and all(isinstance(value, int | float) for value in row.values())
        except (ValueError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise make_corrupt_file_error(path, f"line {line_number} is not a JSON object of numbers with a step")
        rows.append(row)
    return rows

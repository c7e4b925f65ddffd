"""The hooks through which a run records, exports and displays its data, and functions on a data object's settings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from seqlab.data.overlap import Fingerprints, isin_sorted
from seqlab.utils.schema import compute_input_checksums, iterate_strings

if TYPE_CHECKING:
    from seqlab.data.base import Data, Split


@dataclass(frozen=True)
class StoredRun:
    """What a run of format 1 or 2 recorded about how it read its data."""

    rules: int  # The reader version: the format of the release that first read the data.
    audit: dict[str, Any]  # Empty if the run has not finished.
    metadata: dict[str, Any]  # Empty if the run has no checkpoint.
    export_directory: Path  # Contains the validation and test splits.


class RecordedData(ABC):
    """The part of `Data` that a run directory needs, and that does not affect training.

    `TensorData` and the data classes of the built-in tasks implement the abstract methods.
    """

    synthetic = False  # Whether the data is generated. Results and reports then say so.

    # The roles of the settings, each a tuple of field names.
    path_settings: ClassVar[tuple[str, ...]] = ()  # Identified by their files' checksums, so the files may move.
    training_settings: ClassVar[tuple[str, ...]] = ()  # Affect only training, so `evaluate` rejects them.
    model_inputs: ClassVar[tuple[str, ...]] = ()  # Keep the run's values when it is evaluated on other data.
    scoring_settings: ClassVar[tuple[str, ...]] = ()  # Affect how a split is scored, but not its examples.
    deciding_settings: ClassVar[tuple[str, ...]] = ()  # Determine the defaults of other settings.

    @abstractmethod
    def count(self, split: str) -> int:
        """Return the number of examples in `split`."""

    # Provenance

    @abstractmethod
    def checksums(self) -> dict[str, str]:
        """Return the checksum of each input file, keyed by its role."""

    @abstractmethod
    def scored_digest(self, split: "Split") -> str:
        """Compute a hash of `split` that is equal for two runs only if their scores on it are comparable."""

    def fingerprints(self, split: str) -> list[Fingerprints]:
        """Return the hashes that detect overlap: one array for the inputs of `split`, then one for each target text."""
        return []

    def count_other_overlap(self, split: str) -> dict[str, int]:
        """Count the items of `split` that leak in a way that no fingerprint shows, by source."""
        return {}

    def audit(self) -> dict[str, Any]:
        """Return the data set's statistics for result.json, such as the counts of kept and dropped examples."""
        audit = {split: {"examples": self.count(split)} for split in ("train", "val", "test")}
        for split, other_split in [("val", "train"), ("test", "train"), ("test", "val")]:
            audit[split][f"inputs_in_{other_split}"] = count_shared_inputs(self, split, other_split)
        return audit

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        """Return the attribute values, as JSON data, under which `load` gives `stored` its columns, split and scores."""
        return {}

    # Export

    @abstractmethod
    def export(self, directory: Path, /) -> None:
        """Save the validation and test splits in `directory`, from which `load_split` reads them."""

    @abstractmethod
    def write_predictions(self, split: "Split", predictions: Any, directory: Path, /) -> None:
        """Save the task's `predictions` for `split` in `directory`."""

    # Display

    def describe(self) -> str:
        """Return the summary of the data that is printed before training."""
        return "\n".join(f"{split:8}{self.count(split):,} examples" for split in ("train", "val", "test"))

    def get_score_notes(self, split: "Split") -> list[str]:
        """Return the sentences about the data that must accompany every score on `split`."""
        return []

    def samples(self, split: "Split", predictions: Any) -> list[dict[str, str]]:
        """Return a few of `predictions` with their inputs, as rows of the table that is logged during training."""
        return []

    # Settings

    def validate_for_training(self) -> None:  # noqa: B027
        """Raise an error before a new run if the loaded data indicates a mistake in the settings."""

    def unused_settings(self) -> list[str]:
        """Return the names of the settings that have no effect, given the values of the others."""
        return []

    def get_canonical_settings(self) -> dict[str, Any]:
        """Return the canonical value, which names the run, of each setting that has equivalent spellings."""
        return {}

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the settings whose values `load` has derived from the data."""
        return {}

    def get_inherited_settings(self) -> dict[str, Any]:
        """Return the settings that a run keeps when `evaluate` replaces its data by another `data=NAME`."""
        return {name: getattr(self, name) for name in self.model_inputs}


def count_shared_inputs(data: RecordedData, split: str, other_split: str) -> int:
    """Count the inputs of `split` that also occur in `other_split`."""
    fingerprints = data.fingerprints(split)
    if not fingerprints:
        return 0
    other_inputs = np.sort(data.fingerprints(other_split)[0])
    return int(isin_sorted(fingerprints[0], other_inputs).sum())


def get_data_paths(data: RecordedData) -> list[Path]:
    """Return the paths that the `path_settings` of `data` name. A preset's files are not among them."""
    paths: list[Path] = []
    for setting in data.path_settings:
        paths.extend(map(Path, iterate_strings(getattr(data, setting))))
    return paths


def get_non_path_settings(data: "Data") -> dict[str, Any]:
    """Return the value of every setting of `data` that is not in its `path_settings`."""
    settings = {}
    for field in fields(data):
        if field.init and field.name not in data.path_settings:
            settings[field.name] = getattr(data, field.name)
    return settings


def compute_auxiliary_checksums(data: "Data") -> dict[str, str]:
    """Return the checksums of the files that settings outside `path_settings` name, such as a list of stop words.

    A value without a slash is never taken for a directory, because it may be a column name.
    """
    return compute_input_checksums(type(data), get_non_path_settings(data), bare_directories=False)

"""The stored runs that a config names: `init=RUN`, whose weights training starts from, and others, such as a teacher."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import nn

from seqlab.data.base import Data
from seqlab.data.overlap import TrainingFingerprints
from seqlab.errors import SeqlabError
from seqlab.harness.config.migrations import Renames
from seqlab.harness.run.directory import RunDirectory
from seqlab.utils.config import Config, describe_changes
from seqlab.utils.files import compute_sha256
from seqlab.utils.schema import iterate_strings


class Pretrained:
    """The run that `init` names. It is read lazily, so that a finished run no longer needs it."""

    def __init__(self, path: str, renames: Renames) -> None:
        self.run = RunDirectory(path)
        self.renames = renames

    def _check_finished(self) -> None:
        if not (self.run.best_checkpoint_path.is_file() and self.run.result_path.is_file()):
            raise SeqlabError(f"init={self.run.path} is not a finished run with a checkpoints/best.ckpt.")

    def compute_checksum(self) -> str:
        self._check_finished()
        return compute_sha256(self.run.best_checkpoint_path)

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        self._check_finished()
        return self.run.read_checkpoint(self.run.best_checkpoint_path)

    def get_metadata(self) -> dict[str, Any]:
        """Return the data's metadata. It includes the tokeniser, whose ids the pretrained embeddings depend on."""
        return self.checkpoint["metadata"]

    def overrides_vocab_size(self, vocab_size: int) -> bool:
        """Return whether the run has a tokeniser that was fitted with another value than `vocab_size`."""
        if not self.get_metadata().get("tokenizer"):
            return False
        return vocab_size != self.run.read_config(None)["data"].get("vocab_size")

    def read_training_fingerprints(self) -> TrainingFingerprints | None:
        return TrainingFingerprints.load(self.run.verify_checksum(self.run.training_fingerprints_path))

    def has_training_fingerprints(self) -> bool:
        """Return whether the fingerprints cover all training data of the run, including that of its own `init`."""
        if not self.run.training_fingerprints_path.exists():
            return False
        overlap = self.run.read_result()["overlap"]["val"]
        return all(count is not None for source, count in overlap.items() if source != "train_times")

    def load_pretrained_weights(self, task: nn.Module, model_settings: dict[str, Any]) -> dict[str, Any]:
        """Copy the matching weights into `task`, and return the record of `match_weights`."""
        record = self.match_weights(task, model_settings)
        weights = self._get_migrated_weights(task)
        task.load_state_dict({name: weights[name] for name in record["taken"]}, strict=False)
        return record

    def match_weights(self, task: nn.Module, model_settings: dict[str, Any]) -> dict[str, Any]:
        """Match the weights to those of `task` by name and shape, and raise an error if no hidden layer matches.

        The result is the entry `init` of result.json. It also lists the `model_settings` that differ from the run's.
        """
        pretrained_weights = self._get_migrated_weights(task)
        matched = {}
        unmatched_names = []
        for name, weight in task.state_dict().items():
            if name in pretrained_weights and pretrained_weights[name].shape == weight.shape:
                matched[name] = weight
            else:
                unmatched_names.append(name)
        pretrained_settings = self.run.read_config(None)["model"]
        common_names = sorted(pretrained_settings.keys() & model_settings.keys())
        changes = []
        for change in describe_changes(pretrained_settings, model_settings, common_names):
            if not change.startswith("_target_"):
                changes.append(change)
        if not any(weight.ndim > 1 and not name.startswith("embeddings") for name, weight in matched.items()):
            hint = f"These model settings differ: {', '.join(changes)}." if changes else "Use the same model."
            raise SeqlabError(f"No layer of init={self.run.path} fits this model. {hint}")
        return {
            "run": str(self.run.path),
            "taken": list(matched),
            "fresh": unmatched_names,
            "unused": [name for name in pretrained_weights if name not in matched],
            "other_settings": changes,
        }

    def _get_migrated_weights(self, task: nn.Module) -> dict[str, Any]:
        return self.renames.migrate_state_dict(self.checkpoint["state_dict"], task.state_dict())


def describe_pretrained_weights(record: dict[str, Any]) -> str:
    """Return the lines that are printed for the result `record` of `Pretrained.match_weights`."""
    loaded = _abbreviate_names(record["taken"], record["fresh"])
    initialized = _abbreviate_names(record["fresh"], record["taken"])
    unused = _abbreviate_names(record["unused"], record["taken"])
    text = f"init    {record['run']}: taken {loaded}; fresh {initialized}; unused {unused}"
    if record["other_settings"]:
        text += f"\n        model settings that differ: {', '.join(record['other_settings'])}"
    return text


def _abbreviate_names(names: list[str], other_names: list[str]) -> str:
    """List the dotted `names`, each cut to its shortest prefix that is not also a prefix of one of `other_names`."""
    prefixes = []
    for name in names:
        prefix, *remaining_parts = name.split(".")
        while remaining_parts and any(other.startswith(f"{prefix}.") for other in other_names):
            prefix += f".{remaining_parts.pop(0)}"
        if prefix not in prefixes:
            prefixes.append(prefix)
    return ", ".join(prefixes) if prefixes else "none"


def describe_input_run_overlap(config: Config, data: Data) -> list[str]:
    """Return a note for each split of `data` that overlaps the training data of a run named in `model` or `task`."""
    notes = []
    for key, run in _find_input_runs(config):
        fingerprints = TrainingFingerprints.load(run.verify_checksum(run.training_fingerprints_path))
        if fingerprints is None:
            notes.append(f"The training data of {key} was not recorded, and may hold some of the scored items.")
            continue
        combined = TrainingFingerprints.from_data(data, fingerprints)
        for split in ("val", "test"):
            overlap_count = combined.count_overlap(data, split).get("init")
            if overlap_count:
                notes.append(f"{overlap_count:,} of {data.count(split):,} {split} items are training data of {key}.")
    return notes


def _find_input_runs(config: Config) -> Iterator[tuple[str, RunDirectory]]:
    for section in ("model", "task"):
        for name, value in config[section].items():
            for text in iterate_strings(value):
                # Unlike the methods of Path, the functions of os.path accept a string of any length.
                directory = os.path.expanduser(text)  # noqa: PTH111
                if os.path.isfile(f"{directory}/checkpoints/best.ckpt"):  # noqa: PTH113
                    yield f"{section}.{name}", RunDirectory(directory)

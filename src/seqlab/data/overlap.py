"""Measure how many validation and test items also occur in data that a model was trained or selected on."""

import hashlib
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from seqlab.errors import SeqlabError
from seqlab.utils.files import open_atomic

if TYPE_CHECKING:
    from seqlab.data.base import Data

Fingerprints = NDArray[np.uint64]
Overlap = dict[str, int | None]  # The number of scored items for each source of overlap, or None if that is unknown.
_SOURCE_NAMES = {
    "train": "the training data",
    "val": "the validation data",
    "init": "the training data of init",
    "train_times": "the time range of training",
}


def compute_fingerprint(content: str | bytes) -> int:
    """Return a 64-bit hash of `content`. Texts that differ only in letter case or whitespace get the same hash."""
    if isinstance(content, str):
        content = "".join(content.casefold().split()).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def isin_sorted(elements: Fingerprints, sorted_values: Fingerprints) -> NDArray[np.bool_]:
    """Compute `np.isin(elements, sorted_values)` by binary search. The fingerprint of a blank text matches nothing."""
    if not len(sorted_values):
        return np.zeros(len(elements), bool)
    indices = np.searchsorted(sorted_values, elements).clip(max=len(sorted_values) - 1)
    return (sorted_values[indices] == elements) & (elements != compute_fingerprint(""))


def _merge_fingerprints(*arrays: Fingerprints) -> Fingerprints:
    return np.sort(np.concatenate([np.empty(0, np.uint64), *arrays]))


@dataclass
class TrainingFingerprints:
    """Sorted fingerprints, which a run stores so that any later evaluation can be checked for overlap.

    The field names are the keys of the run's seen.npz.
    """

    train: Fingerprints  # The training inputs.
    targets: Fingerprints  # The training targets.
    val: Fingerprints  # The validation inputs and references.
    init: Fingerprints  # The training data of the pretrained run, and of any run that it started from.

    @classmethod
    def from_data(cls, data: "Data", pretrained: "TrainingFingerprints | None") -> Self:
        """Collect the fingerprints of the loaded `data`, and inherit those of the `pretrained` run."""
        training_sides = data.fingerprints("train")
        inherited = _merge_fingerprints()
        if pretrained:
            inherited = _merge_fingerprints(pretrained.train, pretrained.targets, pretrained.init)
        return cls(
            train=_merge_fingerprints(*training_sides[:1]),
            targets=_merge_fingerprints(*training_sides[1:]),
            val=_merge_fingerprints(*data.fingerprints("val")),
            init=inherited,
        )

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        with open_atomic(path) as file:
            np.savez(file, **vars(self))

    def count_overlap(self, data: "Data", split: str) -> Overlap:
        """Count the items of `split` that have any side in any side of each source. Omit sources with a count of 0."""
        sources = {"train": [self.train, self.targets], "val": [self.val], "init": [self.init]}
        if split != "test":
            del sources["val"]
        eval_sequences = data.fingerprints(split)
        counts: Overlap = {}
        for source, source_sides in sources.items():
            matches = [isin_sorted(scored, recorded) for scored, recorded in product(eval_sequences, source_sides)]
            if np.any(matches):
                counts[source] = int(np.any(matches, axis=0).sum())
        return counts | data.count_other_overlap(split)


def describe_overlap(counts: Overlap, total: int) -> str:
    """Return a phrase for each source in `counts`, for a split of `total` items."""
    phrases = []
    for source, count in counts.items():
        if count is None:
            phrases.append(f"{_SOURCE_NAMES[source]} was not recorded, and may hold some of the items")
        elif source == "train_times":
            phrases.append(f"{count:,} of {total:,} items are at times that training covered in other series")
        else:
            phrases.append(f"{count:,} of {total:,} items also occur in {_SOURCE_NAMES[source]}")
    return "; ".join(phrases)


def check_val_differs_from_test(data: "Data") -> None:
    """Raise an error if the validation split of the loaded `data` contains every test input."""
    val_sides = data.fingerprints("val")
    test_sides = data.fingerprints("test")
    if not val_sides or not test_sides:
        return
    if data.synthetic:
        # Generated data may have so few possible inputs that every split contains them all.
        contains_test_split = np.array_equal(np.sort(val_sides[0]), np.sort(test_sides[0]))
    else:
        contains_test_split = bool(np.isin(test_sides[0], val_sides[0]).all())
    if contains_test_split:
        raise SeqlabError(
            "The validation data contains every test item, so the checkpoint would be chosen on the test set. "
            "Set data.val to other data, or omit it to hold out validation data from the training data."
        )

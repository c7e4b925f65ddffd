"""The base classes of classification data, in which each sequence has one label."""

import json
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.bounds import Count
from seqlab.data.base import Data, Split
from seqlab.data.corpus import assign_splits
from seqlab.data.overlap import Fingerprints, compute_fingerprint
from seqlab.data.record import StoredRun
from seqlab.data.stream import Batch, Indices
from seqlab.errors import SeqlabError, suggest_name
from seqlab.layout import Layout
from seqlab.utils.files import compute_digest, format_csv, open_atomic, write_text

MAX_CLASS_COUNT = 1_000
_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_COUNT = 5_000
_MAX_DESCRIBED_CLASSES = 10


@dataclass
class Items:
    """The labelled examples of one split."""

    inputs: NDArray[Any]  # Along the first axis: strings, or arrays of one shape.
    labels: list[str]
    fingerprints: Fingerprints  # Hashes of the raw inputs, so that no setting changes which examples are held out.

    @classmethod
    def of(cls, inputs: NDArray[Any], labels: list[str]) -> "Items":
        """Build the examples from `inputs` and `labels`, and compute their fingerprints."""
        contents = (value if isinstance(value, str) else value.tobytes() for value in inputs)
        return cls(inputs, labels, np.fromiter(map(compute_fingerprint, contents), np.uint64))

    def select(self, mask: NDArray[np.bool_]) -> "Items":
        labels = [self.labels[index] for index in np.flatnonzero(mask)]
        return Items(self.inputs[mask], labels, self.fingerprints[mask])


@dataclass
class ClassBatch(Batch):
    inputs: Tensor  # (N,) tokens, or (N, features)
    layout: Layout
    labels: Tensor  # (B,)
    indices: Tensor  # (B,) each example's index in its split


class Predictions(NamedTuple):
    classes: list[int]
    confidences: list[float]
    confusion: list[list[int]]  # Rows are true classes, and columns are predicted classes.


@dataclass(kw_only=True, eq=False)
class ClassificationData(Data):
    """A subclass reads examples, fits an encoding to the training inputs, and encodes inputs as sequences."""

    batch_examples: Count

    kind: ClassVar[str]  # The input type, such as "images". A run can be evaluated only on the same type.

    # `convert_stored_run` sets these by name, and provenance.json stores the names.
    has_typed_labels = True  # Labels that people type vary in spelling, but directory names do not.
    stratifies_splits = True
    validates_files = True

    metadata_keys = ("classes", "tokenizer", "features")
    training_settings: ClassVar[tuple[str, ...]] = ("train", "batch_examples", "default_steps")

    # The hooks of a subclass

    @abstractmethod
    def read(self, split: str) -> Items | None:
        """Return the examples of `split`, or None if the settings name none."""

    @abstractmethod
    def fit(self, inputs: NDArray[Any]) -> dict[str, Any]:
        """Fit the encoding to the training `inputs`. The result becomes `self.fitted`, and checkpoints store it.

        It has a `tokenizer` or a number of `features`, and any other values that `encode_inputs` needs.
        """

    @abstractmethod
    def encode_inputs(self, inputs: NDArray[Any]) -> tuple[Tensor, Layout]:
        """Return `inputs` as a packed batch of sequences, and its layout."""

    @abstractmethod
    def get_input_lengths(self, inputs: NDArray[Any]) -> NDArray[np.int32]:
        """Return the length of each sequence that `encode_inputs` would give."""

    def parse_inputs(self, lines: Sequence[str]) -> NDArray[Any]:
        """Convert the input `lines` of `seqlab classify` to the form of `Items.inputs`."""
        raise SeqlabError(f"{type(self).__name__} generates its data, so it cannot read user input.")

    # Loading

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        if stored.rules == 1:
            return {"validates_files": False, "has_typed_labels": True, "stratifies_splits": False}
        return {"validates_files": False}

    def load(self) -> None:
        self.fitted: dict[str, Any] = {}
        train = self.read("train")
        assert train is not None
        self.classes = self._find_classes(train.labels)

        splits: dict[str, Items] = {}
        held_out_splits = []
        for split in ("test", "val"):
            items = self.read(split)
            if items is None:
                held_out_splits.append(split)
            else:
                splits[split] = items
        if self.stratifies_splits:
            class_indices = self._get_class_indices(train.labels, "train")
            split_indices = _assign_stratified_splits(train.fingerprints, class_indices, held_out_splits)
        else:
            split_indices = assign_splits(train.fingerprints, held_out_splits, _HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT)
        for split_index, split in enumerate(["train", *held_out_splits], start=-1):
            splits[split] = train.select(split_indices == split_index)

        self.fitted = {"tokenizer": None, "features": None} | self.fit(splits["train"].inputs)
        self._set_splits(splits)

    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        self.apply_metadata(metadata)
        self.validates_files = True
        items = self.read(split) if exported is None else _load_items(exported / f"{split}.npz")
        if items is None:
            raise SeqlabError(f"data.{split} is not set. Set it to the examples to score.")
        self._set_splits({split: items})

    def apply_metadata(self, metadata: dict[str, Any]) -> None:
        """Take the classes and the encoding from the `metadata` of a trained task."""
        self.fitted = dict(metadata)
        self.classes = self.fitted.pop("classes")
        trained_kind = self.fitted.pop("kind")
        if trained_kind != self.kind:
            raise SeqlabError(f"This run classifies {trained_kind}, not {self.kind}. Use data of {trained_kind}.")

    def _find_classes(self, labels: list[str]) -> list[str]:
        """Return the sorted class names. Typed `labels` that normalise alike are one class, in its commonest spelling."""
        spellings: dict[tuple[str, str], str] = {}
        for label, _ in Counter(labels).most_common():
            exact_spelling = "" if self.has_typed_labels else label
            spellings.setdefault((_normalize_label(label), exact_spelling), label)
        classes = [spellings[key] for key in sorted(spellings)]
        if not 2 <= len(classes) <= MAX_CLASS_COUNT:
            raise SeqlabError(
                f"data.train has {len(classes):,} distinct label(s), such as {classes[0][:40]!r}, but between 2 and "
                f"{MAX_CLASS_COUNT:,} were expected."
            )
        return classes

    def _get_class_indices(self, labels: list[str], split: str) -> Indices:
        """Return the index in `classes` of each of `labels`, by its exact spelling or else its normalised one."""
        normalized_indices = {_normalize_label(name): index for index, name in enumerate(self.classes)}
        indices = {name: index for index, name in enumerate(self.classes)}
        for label in dict.fromkeys(labels):
            if label in indices:
                continue
            if _normalize_label(label) not in normalized_indices:
                raise SeqlabError(
                    f"data.{split} has the label {label!r}, and training has not. {suggest_name(label, self.classes)}"
                )
            indices[label] = normalized_indices[_normalize_label(label)]
        return np.array([indices[label] for label in labels], np.int64)

    def _set_splits(self, splits: dict[str, Items]) -> None:
        self.items = splits
        self.labels: dict[str, Tensor] = {}
        self._lengths: dict[str, NDArray[np.int32]] = {}
        for split, items in splits.items():
            self.labels[split] = torch.from_numpy(self._get_class_indices(items.labels, split))
            self._lengths[split] = self.get_input_lengths(items.inputs)

    def metadata(self) -> dict[str, Any]:
        return {"classes": self.classes, "kind": self.kind, **self.fitted}

    # Batching

    def gather(self, split: str, indices: Indices) -> ClassBatch:
        inputs, layout = self.encode_inputs(self.items[split].inputs[indices])
        return ClassBatch(inputs, layout, self.labels[split][indices], torch.from_numpy(indices))

    def lengths(self, split: str) -> NDArray[np.int32]:
        return self._lengths[split]

    @cached_property
    def has_fixed_length(self) -> bool:
        return not np.ptp(self.lengths("train"))

    # The run's record

    def fingerprints(self, split: str) -> list[Fingerprints]:
        return [self.items[split].fingerprints]

    def scored_digest(self, split: Split) -> str:
        items = self.items[split]
        return compute_digest([items.fingerprints.tolist(), list(map(_normalize_label, items.labels))])

    def audit(self) -> dict[str, Any]:
        audit = super().audit()
        for split, labels in self.labels.items():
            audit[split]["largest_class_share"] = int(labels.bincount().max()) / len(labels)
        return {"classes": len(self.classes), **audit}

    def describe(self) -> str:
        counts = self.labels["train"].bincount(minlength=len(self.classes)).tolist()
        entries = []
        for name, count in zip(self.classes[:_MAX_DESCRIBED_CLASSES], counts, strict=False):
            entries.append(f"{name[:30]!r} {count:,}")
        if len(counts) > _MAX_DESCRIBED_CLASSES:
            entries.append("...")
        largest_share = self.audit()["test"]["largest_class_share"]
        return (
            f"{super().describe()}; {largest_share:.1%} in the largest class\n"
            f"classes {len(counts)}: {', '.join(entries)}"
        )

    def export(self, directory: Path) -> None:
        for split in ("val", "test"):
            _save_items(self.items[split], directory / f"{split}.npz")

    def write_predictions(self, split: Split, predictions: Predictions, directory: Path) -> None:
        class_names = np.array(self.classes, object)
        inputs = self.items[split].inputs
        columns = {
            "label": class_names[self.labels[split].numpy()],
            "predicted": class_names[predictions.classes],
            "confidence": np.round(predictions.confidences, 6),
        }
        if inputs.dtype == object:
            columns["text"] = inputs
        write_text(directory / f"{split}.labels.csv", format_csv(pd.DataFrame(columns)))
        confusion = pd.DataFrame(predictions.confusion, pd.Index(class_names, name="true \\ predicted"), class_names)
        write_text(directory / f"{split}.confusion.csv", format_csv(confusion.reset_index()))


class FixedLengthData(ClassificationData):
    """Data whose inputs become sequences of vectors, all of the same length."""

    @abstractmethod
    def vectors(self, inputs: NDArray[Any]) -> Tensor:
        """Convert `inputs` to feature vectors (B, ..., features). The middle axes are flattened to one sequence."""

    def encode_inputs(self, inputs: NDArray[Any]) -> tuple[Tensor, Layout]:
        vectors = self.vectors(inputs)
        grid = vectors.shape[1:-1]
        layout = Layout.uniform(len(vectors), grid.numel(), vectors.device)
        return vectors.flatten(0, -2), replace(layout, grid=tuple(grid))

    def get_input_lengths(self, inputs: NDArray[Any]) -> NDArray[np.int32]:
        first_sequence, _ = self.encode_inputs(inputs[:1])
        return np.full(len(inputs), len(first_sequence), np.int32)


def _normalize_label(label: str) -> str:
    """Return `label` without differences in Unicode form, letter case, spacing or a final full stop."""
    folded = unicodedata.normalize("NFKC", label).replace("−", "-").casefold()
    return " ".join(folded.split()).removesuffix(".")


def _assign_stratified_splits(inputs: Fingerprints, labels: Indices, held_out_splits: list[str]) -> NDArray[np.int8]:
    """Apply `assign_splits` to each class. Each held-out split gets at least one input of a class that has enough."""
    frame = pd.DataFrame({"input": inputs, "label": labels})
    classes = frame.groupby("input")["label"].transform("min")  # A repeated input stays in one split.
    fraction = min(_HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT / frame["input"].nunique())
    split_indices = np.full(len(inputs), -1, np.int8)
    for indices in frame.groupby(classes).indices.values():
        if len(np.unique(inputs[indices])) > len(held_out_splits):
            split_indices[indices] = assign_splits(inputs[indices], held_out_splits, fraction, _MAX_HELD_OUT_COUNT)
    if held_out_splits and split_indices.max() < 0:
        raise SeqlabError(
            f"No class in data.train has more than {len(held_out_splits)} distinct input(s), too few to hold out "
            f"{' and '.join(held_out_splits)} from. Add examples, or set data.val and data.test."
        )
    return split_indices


def _save_items(items: Items, path: Path) -> None:
    """Save `items` to an .npz file. Strings are stored as JSON, because NumPy would pickle them."""
    texts = []
    arrays = items.inputs
    if items.inputs.dtype == object:
        texts = items.inputs.tolist()
        arrays = np.empty(0)
    json_bytes = np.frombuffer(json.dumps([items.labels, texts]).encode(), np.uint8)
    with open_atomic(path) as file:
        np.savez(file, inputs=arrays, text=json_bytes, fingerprints=items.fingerprints)


def _load_items(path: Path) -> Items:
    with np.load(path) as arrays:
        labels, texts = json.loads(arrays["text"].tobytes())
        inputs = np.array(texts, object) if texts else arrays["inputs"]
        return Items(inputs, labels, arrays["fingerprints"])

"""The simplest base class for a new task's data: examples are tensors in memory."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.bounds import Count
from seqlab.data.base import SPLITS, Data, Split
from seqlab.data.overlap import Fingerprints
from seqlab.data.stream import Batch, Indices
from seqlab.errors import SeqlabError
from seqlab.layout import Layout
from seqlab.utils.files import open_atomic

Examples = list[tuple[Tensor, Tensor]]  # Each is an input sequence and its target.


@dataclass
class TensorBatch(Batch):
    inputs: Tensor  # (N, ...)
    layout: Layout
    targets: Tensor  # (B, ...) if each example has one target row, or (N, ...) if each step has one.
    indices: Tensor  # (B,) each example's index in its split


def _hash_tensors(tensors: Sequence[Tensor]) -> bytes:
    checksum = hashlib.sha256()
    for tensor in tensors:
        checksum.update(f"{tensor.shape}".encode())
        checksum.update(tensor.numpy().tobytes())
    return checksum.digest()


def _compute_input_fingerprints(examples: Examples) -> Fingerprints:
    return np.frombuffer(b"".join(_hash_tensors([sequence])[:8] for sequence, _ in examples), np.uint64)


@dataclass(kw_only=True, eq=False)
class TensorData(Data):
    """A DataModule that implements every hook from the examples that a subclass's `read` returns."""

    batch_examples: Count

    training_settings: ClassVar[tuple[str, ...]] = ("batch_examples", "default_steps")

    @abstractmethod
    def read(self, split: str) -> Examples:
        """Return the examples of `split`, each a sequence (T, ...) and its target. It must be deterministic."""

    @cached_property
    def examples(self) -> dict[str, Examples]:
        return {split: self._read_and_validate(split) for split in SPLITS}

    def _read_and_validate(self, split: str) -> Examples:
        examples = self.read(split)
        if not examples or not all(tensor.ndim and len(tensor) for tensor in chain.from_iterable(examples)):
            raise SeqlabError(
                f"{type(self).__name__}.read({split!r}) must return at least one example, each of two tensors with at "
                "least one row. Give a single number the shape (1,)."
            )
        return examples

    def load(self) -> None:
        self._input_fingerprints = {split: _compute_input_fingerprints(self.examples[split]) for split in self.examples}

    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        if exported is None:
            examples = self._read_and_validate(split)
        else:
            examples = torch.load(exported / f"{split}.pt", weights_only=True)
        self.examples = {split: examples}
        self._input_fingerprints = {split: _compute_input_fingerprints(examples)}

    def lengths(self, split: str) -> NDArray[np.int32]:
        return np.array([len(sequence) for sequence, _ in self.examples[split]], np.int32)

    def count(self, split: str) -> int:
        return len(self.examples[split])

    def gather(self, split: str, indices: Indices) -> TensorBatch:
        examples = [self.examples[split][index] for index in indices]
        sequences, targets = zip(*examples, strict=True)
        layout = Layout.of(torch.tensor(list(map(len, sequences))))
        return TensorBatch(torch.cat(sequences), layout, torch.cat(targets), torch.from_numpy(indices))

    def checksums(self) -> dict[str, str]:
        return {split: self.scored_digest(split) for split in self.examples}

    def scored_digest(self, split: str) -> str:
        return hashlib.sha256(b"".join(map(_hash_tensors, self.examples[split]))).hexdigest()

    def fingerprints(self, split: str) -> list[Fingerprints]:
        return [self._input_fingerprints[split]]

    def export(self, directory: Path) -> None:
        for split in ("val", "test"):
            # Saving a view would save its whole base tensor, which may contain the training data.
            clones = [(sequence.clone(), target.clone()) for sequence, target in self.examples[split]]
            with open_atomic(directory / f"{split}.pt") as file:
                torch.save(clones, file)

    def write_predictions(self, split: Split, predictions: Any, directory: Path) -> None:
        with open_atomic(directory / f"{split}.predictions.pt") as file:
            torch.save(predictions, file)

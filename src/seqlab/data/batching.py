"""Packed token sequences, and batching by a token budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.data.stream import Indices
from seqlab.layout import Layout


@dataclass
class Sequences:
    """Concatenated token sequences, in memory or memory-mapped."""

    tokens: NDArray[Any]
    lengths: NDArray[np.int32]

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    @classmethod
    def from_lists(cls, sequences: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, sequences), np.int32)
        return cls(np.fromiter(chain.from_iterable(sequences), np.int32), lengths)

    def __getitem__(self, index: int) -> list[int]:
        start = self.starts[index]
        return self.tokens[start : start + self.lengths[index]].tolist()

    def gather(self, indices: Indices) -> tuple[Tensor, Layout]:
        """Return the packed tokens of the sequences at `indices`, and their layout."""
        lengths = self.lengths[indices].astype(np.int64)
        layout = Layout.of(torch.from_numpy(lengths))
        token_indices = np.repeat(self.starts[indices], lengths) + layout.positions.numpy()
        return torch.from_numpy(self.tokens[token_indices].astype(np.int64)), layout


def count_batches(costs: NDArray[np.int32], budget: int) -> int:
    """Return the number of batches whose mean cost is at most `budget`, but no more than one for each example."""
    return min(len(costs), math.ceil(int(costs.sum()) / budget))


def split_by_cost(order: Indices, costs: NDArray[np.int32], budget: int) -> list[Indices]:
    """Split the example indices `order` into batches of nearly equal cost. Their number is independent of the order."""
    batch_count = count_batches(costs, budget)
    cumulative_costs = np.cumsum(costs[order], dtype=np.int64)
    batches_before = np.arange(1, batch_count)  # The number of batches before each boundary.
    mean_cost = cumulative_costs[-1] / batch_count
    boundaries = np.searchsorted(cumulative_costs, batches_before * mean_cost, side="right")
    # Make the boundaries strictly increasing, because an example that exceeds the budget would leave a batch empty.
    boundaries = np.maximum.accumulate(boundaries - batches_before).clip(0, len(order) - batch_count) + batches_before
    return np.split(order, boundaries)


def make_shuffled_batches(
    lengths: NDArray[np.int32], costs: NDArray[np.int32], budget: int, rng: np.random.Generator
) -> list[Indices]:
    """Return training batches in random order, each with examples of similar `lengths` and a cost of about `budget`."""
    order = rng.permutation(len(lengths))
    order = order[np.argsort(lengths[order], kind="stable")]
    batches = split_by_cost(order, costs, budget)
    return [batches[index] for index in rng.permutation(len(batches))]


def make_sorted_batches(lengths: NDArray[np.int32], budget: int) -> list[Indices]:
    """Return evaluation batches sorted by `lengths`. A batch of several examples pads to at most 2 * `budget` tokens."""
    batches: list[list[int]] = []
    for index in np.argsort(lengths, kind="stable").tolist():
        if not batches or (len(batches[-1]) + 1) * lengths[index] > 2 * budget:
            batches.append([])
        batches[-1].append(index)
    return [np.array(batch) for batch in batches]

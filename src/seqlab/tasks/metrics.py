"""Metrics that do not depend on how a split is divided into batches and ranks, and metrics of stored outputs."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from seqlab.utils.hardware import Float64Module, to_float64


class Mean(Float64Module, Metric):
    """A total divided by a count, each of `shape`. Averaging the ranks' means would weight items unequally."""

    total: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.add_state("total", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(shape, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, total: Tensor | float, count: Tensor | int) -> None:
        if isinstance(total, Tensor):
            total = total.to(self.total.device)
        if isinstance(count, Tensor):
            count = count.to(self.count.device)
        self.total += total
        self.count += count

    def compute(self) -> Tensor:
        return self.total / self.count


class Rows(Float64Module, Metric):
    """Gathered rows: `width` numbers for each item, collected from all ranks and sorted by the item's index."""

    indexed_rows: list[Tensor]  # For each update, its flattened rows, each preceded by its index.

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.width = width
        self.add_state("indexed_rows", [], dist_reduce_fx="cat")
        self.to(device)
        # A rank with no batch must still join the all-gather.
        self.update(torch.empty(0, device=device), torch.empty(0, width, device=device))

    def update(self, indices: Tensor, rows: Tensor) -> None:
        """Add `rows` (B, width) for the items `indices` (B,)."""
        self.indexed_rows.append(torch.cat([to_float64(indices)[:, None], to_float64(rows)], dim=1).flatten())

    def compute(self) -> dict[str, Tensor]:
        """Return the rows (N, width) under the key "rows". An item that a sampler repeats counts once."""
        table = dim_zero_cat(self.indexed_rows).view(-1, 1 + self.width).cpu()
        _, first_occurrences = np.unique(table[:, 0].numpy(), return_index=True)
        return {"rows": table[torch.from_numpy(first_occurrences), 1:]}


@dataclass
class References:
    """The expected outputs of a split."""

    references: list[list[Any]]  # One or more for each item. None stands for a missing further reference.
    digest: str  # The hash of the split.
    options: dict[str, Any] = field(default_factory=dict)  # The data's settings that metrics need.


class MetricResult(NamedTuple):
    value: float
    signature: str = ""
    item_statistics: Any = None  # As in `Scores`, for the paired bootstrap.


class OutputMetric(ABC):
    """A metric that a study computes from stored outputs. The constructor's parameters are its settings."""

    better: ClassVar[Literal["higher", "lower"]] = "higher"
    value_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # Reports clip intervals to it.

    @abstractmethod
    def __call__(self, outputs: list[str], references: list[list[str]]) -> float:
        """Return the score of `outputs`. `references[i]` lists the references of `outputs[i]`."""

    def compute_result(self, outputs: list[str], expected: References) -> MetricResult:
        """Score `outputs` against `expected`. An override can also return a signature and item statistics."""
        references = [list(filter(None, item_references)) for item_references in expected.references]
        return MetricResult(float(self(outputs, references)))

"""One or more series on a timeline, and their training, validation and test splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seqlab.data.base import SPLITS
from seqlab.data.stream import Indices
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.timeline import Timeline

SplitBy = Literal["time", "series"]


class Span(NamedTuple):
    """A range of rows in each series."""

    starts: Indices  # (series,)
    ends: Indices  # (series,) exclusive

    @property
    def lengths(self) -> Indices:
        return self.ends - self.starts


@dataclass
class Series:
    """One series, or several that are concatenated along the rows. A row is one time step of one series."""

    timeline: Timeline
    values: NDArray[np.float64]  # (rows, columns) in the order of `columns`, with NaN for a missing value.
    targets: list[str]
    inputs: list[str] = field(default_factory=list)
    future: list[str] = field(default_factory=list)  # The columns that are known in advance.
    names: list[str] = field(default_factory=list)  # The series' names. It is empty if there are no `id_columns`.
    starts: Indices = field(default_factory=lambda: np.zeros(1, np.int64))  # The first row of each series.
    id_columns: list[str] = field(default_factory=list)
    time_name: str = "step"
    audit: dict[str, Any] = field(default_factory=dict)  # How the table was read, for the run's audit.
    clock_shifts: NDArray[np.float64] | None = None  # Seconds from each step to its local time, if UTC offsets vary.
    missing_code_error: str | None = None  # It names a number such as -999 that may mean a missing value.

    @property
    def columns(self) -> list[str]:
        return self.targets + self.inputs + self.future

    @property
    def ends(self) -> Indices:
        return np.append(self.starts[1:], len(self.values))

    @property
    def observed(self) -> NDArray[np.bool_]:
        """(rows, targets): whether the value is present."""
        return ~np.isnan(self.values[:, : len(self.targets)])

    @cached_property
    def series_indices(self) -> Indices:
        """(rows,): the series that each row belongs to."""
        return np.repeat(np.arange(len(self.starts)), self.ends - self.starts)

    def find_ends(self, row_mask: Any) -> Indices:
        """Return, for each series, the index after its last row in `row_mask`, or its start if it has none."""
        next_rows = np.where(row_mask, np.arange(len(row_mask)) + 1, 0)
        return np.maximum(self.starts, np.maximum.reduceat(next_rows, self.starts))

    def select_rows(self, starts: Indices, ends: Indices) -> Self:
        """Return a copy that has one series for each range from `starts` to `ends`."""
        rows = concatenate_ranges(starts, ends)
        lengths = ends - starts
        return replace(
            self,
            timeline=replace(self.timeline, steps=self.timeline.steps[rows]),
            values=self.values[rows],
            starts=lengths.cumsum() - lengths,
            clock_shifts=None if self.clock_shifts is None else self.clock_shifts[rows],
        )

    def extract_split(self, span: Span, lookback: int) -> Self:
        """Return the rows in `span`, preceded by up to `lookback` rows of history."""
        first_rows = np.maximum(self.starts, span.starts - lookback)
        split = self.select_rows(first_rows, np.maximum(span.ends, first_rows + 1))
        # A missing value in a first row is filled now, because the result lacks the earlier rows.
        for column in np.flatnonzero(np.isnan(split.values[split.starts]).any(axis=0)):
            split.values[split.starts, column] = self.forward_fill(self.values[:, [column]])[first_rows, 0]
        return split

    def forward_fill(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Replace each NaN in `values` (rows, any columns) by the latest earlier value of the same series, if any."""
        is_source = ~np.isnan(values)
        is_source[self.starts] = True
        source_rows = np.maximum.accumulate(np.where(is_source, np.arange(len(values))[:, None], 0), axis=0)
        return np.take_along_axis(values, source_rows, axis=0)

    def get_local_times(self, steps: pd.Index, rows: Indices | slice) -> pd.Index:
        """Return `steps` on the local clock, by the UTC offset of `rows`, which has one row for each step."""
        if self.clock_shifts is None:
            return steps
        return steps + pd.to_timedelta(self.clock_shifts[rows], "s")

    def check_missing_codes(self) -> None:
        if self.missing_code_error:
            raise SeqlabError(self.missing_code_error)


def concatenate_ranges(starts: Indices, ends: Indices) -> Indices:
    """Return the concatenation of `arange(start, end)` for all `starts` and `ends`."""
    lengths = (ends - starts).clip(0)
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def compute_spans(series: Series, split_sizes: Sequence[float], split_by: SplitBy) -> dict[str, Span]:
    """Return the rows of each split. `split_by` cuts all series at the same times, or each by its own row count."""
    lengths = series.ends - series.starts
    if split_by == "series":
        ends = _compute_split_ends(split_sizes, lengths)
    else:
        time_indices, times = series.timeline.steps.factorize(sort=True)
        shared_ends = _compute_split_ends(split_sizes, np.array([len(times)]))
        ends = (shared_ends - time_indices[series.starts][:, None]).clip(0, lengths[:, None])
    boundaries = np.vstack([series.starts, series.starts + ends.T])  # (4, series)
    return dict(zip(SPLITS, map(Span._make, pairwise(boundaries)), strict=True))


def _compute_split_ends(split_sizes: Sequence[float], row_counts: Indices) -> Indices:
    """Return (series, 3). `split_sizes` are fractions or percentages, or else numbers of rows."""
    ends = np.cumsum(split_sizes)
    if ends[-1] <= 100 + 1e-6:
        return np.rint(ends / ends[-1] * row_counts[:, None]).astype(np.int64)
    if ends[-1] > row_counts.max():
        raise SeqlabError(f"data.split asks for {ends[-1]:,.0f} rows, and the series has {row_counts.max():,}.")
    return np.minimum(ends.astype(np.int64), row_counts[:, None])

"""The sliding windows over a standardised series, and batches of them."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.data.overlap import Fingerprints
from seqlab.data.stream import Batch, Indices
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.metadata import SeriesMetadata
from seqlab.tasks.forecasting.series import Series, Span, concatenate_ranges
from seqlab.utils.files import compute_digest

_EVAL_BATCH_VALUES = 2**17  # A batch for scoring or forecasting has about this many history values.
_MAX_VALIDATION_WINDOWS = 10_000
_MAX_SAVED_VALUES = 2_000_000  # Above this, test.csv has only every k-th window. All are still scored.
_FINGERPRINT_STEPS = 8  # A fingerprint covers this many values, so that different series rarely collide.


@dataclass
class WindowBatch(Batch):
    history: Tensor  # (B, lookback, targets + inputs) standardised and forward-filled
    calendar: Tensor  # (B, lookback + horizon, features) known in advance: the date's features, then `data.future`
    future: Tensor  # (B, horizon, targets)
    observed: Tensor  # (B, horizon, targets) false where the value in `future` was missing and is filled
    indices: Tensor  # (B,) each window's index in its split
    series_indices: Tensor  # (B,)


class Windows:
    """The windows of the splits in `spans`.

    A window is identified by its origin, the first row that it forecasts. Its history may reach into the previous
    split, but its horizon lies within its own. `metadata` scales the model's inputs and outputs, and
    `scoring_metadata` scales the errors. `date_features` has a row for each row of `series`.
    """

    def __init__(
        self,
        series: Series,
        spans: dict[str, Span],
        metadata: SeriesMetadata,
        scoring_metadata: SeriesMetadata,
        date_features: Tensor,
    ) -> None:
        self.series = series
        self.spans = spans
        self.metadata = metadata
        self.scoring_metadata = scoring_metadata
        history_width = len(series.targets + series.inputs)
        self._scaled, future_columns = metadata.transform(series).tensor_split([history_width], dim=1)
        self._calendar = torch.cat([date_features, future_columns], dim=1)
        self._observed = torch.from_numpy(series.observed & scoring_metadata.has_scale[series.series_indices])

        self.origins: dict[str, Indices] = {}
        self.strides = dict.fromkeys(spans, 1)
        for split in spans:
            origins = self._find_origins(split)
            if split == "val":
                self.strides[split] = math.ceil(len(origins) / _MAX_VALIDATION_WINDOWS)
            self.origins[split] = origins[:: self.strides[split]]

    def _find_origins(self, split: str) -> Indices:
        """Return the rows of `split` that have a full history, a full horizon, and an observed target in the horizon."""
        span = self.spans[split]
        lookback, horizon = self.metadata.lookback, self.metadata.horizon
        origins = concatenate_ranges(np.maximum(span.starts, self.series.starts + lookback), span.ends - horizon + 1)
        observed_counts = np.concatenate([[0], self._observed.any(dim=1).numpy().cumsum()])
        origins = origins[observed_counts[origins + horizon] > observed_counts[origins]]
        if len(origins):
            return origins
        message = (
            f"The {split} split, of {span.lengths.max():,} rows, has no window of {lookback} + {horizon} steps with a "
            "value to forecast. Change data.split, or give a longer series."
        )
        if self.series.names:
            message += " If the series cover different times, set data.split_by=series."
        raise SeqlabError(message)

    def gather(self, split: str, indices: Indices) -> WindowBatch:
        """Return the windows `indices` of `split`. Only these are copied: the others remain views of the series."""
        lookback, horizon = self.metadata.lookback, self.metadata.horizon
        origins = torch.from_numpy(self.origins[split][indices])
        return WindowBatch(
            history=_slice_rows(self._scaled, origins - lookback, lookback),
            calendar=_slice_rows(self._calendar, origins - lookback, lookback + horizon),
            future=_slice_rows(self._scaled[:, : len(self.metadata.targets)], origins, horizon),
            observed=_slice_rows(self._observed, origins, horizon),
            indices=torch.from_numpy(indices),
            series_indices=torch.from_numpy(self.series.series_indices[origins.numpy()]),
        )

    def get_series_indices(self, split: str) -> Indices:
        """Return the series of each window of `split`."""
        return self.series.series_indices[self.origins[split]]

    def get_times(self, split: str, offset: int = 0) -> NDArray[np.float64]:
        """Return the time `offset` steps after each origin of `split`, as a step number or as seconds since 1970."""
        steps = self.series.timeline.steps[self.origins[split] + offset]
        if isinstance(steps, pd.DatetimeIndex):
            return steps.as_unit("us").asi8 / 1e6
        return steps.to_numpy(float)

    def get_saving_stride(self, split: str) -> int:
        """Return k, where the predictions of `split` are saved for every k-th window."""
        value_count = len(self.origins[split]) * self.metadata.horizon * len(self.series.targets)
        return math.ceil(value_count / _MAX_SAVED_VALUES)

    def compute_fingerprints(self, split: str) -> Fingerprints:
        """Hash the time and the first target's latest values at each training row, or at each origin of another split."""
        rows = concatenate_ranges(*self.spans[split]) if split == "train" else self.origins[split]
        steps = self.series.timeline.steps[rows]
        if self.series.timeline.is_dated:
            steps = steps.as_unit("us")
        lagged_values = {}
        for lag in range(_FINGERPRINT_STEPS):
            lagged_values[lag] = self.series.values[(rows - lag).clip(0), 0]
        return pd.util.hash_pandas_object(pd.DataFrame(lagged_values, steps)).to_numpy()

    def compute_target_digest(self, split: str) -> str:
        """Hash only the values to forecast, so that runs with other look-backs or inputs remain comparable."""
        series_indices, first_windows = np.unique(self.get_series_indices(split), return_index=True)
        rows = concatenate_ranges(self.origins[split][first_windows], self.spans[split].ends[series_indices])
        targets = np.where(self._observed.numpy()[rows], self.series.values[rows, : len(self.series.targets)], np.nan)
        checksum = hashlib.sha256(np.nan_to_num(targets, nan=np.inf).tobytes()).hexdigest()
        return compute_digest([checksum, self.metadata.horizon])


def get_eval_batch_size(metadata: SeriesMetadata) -> int:
    """Return the number of windows in a batch for scoring or forecasting."""
    column_count = max(8, len(metadata.targets + metadata.inputs))
    return max(1, _EVAL_BATCH_VALUES // (metadata.lookback * column_count))


def _slice_rows(values: Tensor, starts: Tensor, length: int) -> Tensor:
    """Return (starts, length, columns): the `length` rows of `values` from each of `starts`."""
    return values.unfold(0, length, 1).mT[starts]

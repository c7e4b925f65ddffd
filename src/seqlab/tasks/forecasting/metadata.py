"""What is fitted on the training rows and stored in a checkpoint: the scaling, the window and the season."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.data.stream import Indices
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.series import Series, Span, concatenate_ranges

Array = NDArray[Any]
_MIN_SCALE_VALUES = 20  # The deviation of fewer training values is too noisy to divide a score by.
_MIN_NAIVE_ERROR = 1e-9
_VALUES_PER_BLOCK = 2**20
_DEFAULT_HORIZON = 12  # For a series with no calendar season.
_MAX_DEFAULT_HORIZON = 96
_MAX_DEFAULT_LOOKBACK = 336
# The season is searched for in at most this many steps, of at most this many series and columns.
_MAX_SEASON_STEPS = 5_000
_MAX_SEASON_COLUMNS = 8


@dataclass(frozen=True)
class SeriesMetadata:
    """The columns, scaling and window sizes of a trained model. The field names are keys in its checkpoints."""

    targets: list[str]
    inputs: list[str]
    means: list[float]  # (series, columns), flattened.
    deviations: list[float]  # Likewise. 0 if the training rows give no scale: such a target is not trained or scored.
    lookback: int
    horizon: int
    season: int
    calendar_width: int  # The number of features that are known in advance: the date's, and the `future` columns.
    frequency: str
    future: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    named_by: list[str] = field(default_factory=list)  # `Series.id_columns`
    slots: list[int] | None = None
    naive_errors: list[float] = field(default_factory=list)  # (series, targets), flattened: the divisors of MASE.
    effects: list[list[float]] = field(default_factory=list)  # (future, targets): the linear coefficients.
    nonseasonal_indices: list[int] = field(default_factory=list)  # The `naive_errors` that are not seasonal errors.
    # The defaults below describe a checkpoint of format 1 or 2.
    time_columns: list[str] | None = None
    is_clock: bool = False  # See `Timeline`.
    last_training_time: float | None = None  # A step's number, or seconds since 1970.
    uses_local_clock: bool = False  # Calendar features follow each row's UTC offset, and not the last row's.
    holidays_span_step: bool = False  # A step is flagged for a holiday on any of its days, and not only on its date.

    @cached_property
    def mean_array(self) -> Array:
        """(series, columns)"""
        return np.reshape(self.means, (max(1, len(self.names)), -1))

    @cached_property
    def deviation_array(self) -> Array:
        """(series, columns)"""
        return np.reshape(self.deviations, self.mean_array.shape)

    @cached_property
    def divisors(self) -> Array:
        """(series, columns): the deviations, with infinity for 0, so that such a column is standardised to 0."""
        return np.where(self.deviation_array > 0, self.deviation_array, np.inf)

    @property
    def has_scale(self) -> Array:
        """(series, targets): whether the training rows give a deviation."""
        return self.deviation_array[:, : len(self.targets)] > 0

    def transform(self, series: Series) -> Tensor:
        """Standardise `series`. A missing value becomes the latest earlier one, or else the training mean."""
        scaled = np.empty(series.values.shape, np.float32)
        for columns in _split_columns(*series.values.shape):
            means = self.mean_array[series.series_indices, columns]
            divisors = self.divisors[series.series_indices, columns]
            scaled[:, columns] = np.nan_to_num(series.forward_fill((series.values[:, columns] - means) / divisors))
        return torch.from_numpy(scaled)

    def inverse_transform(self, scaled: Array, series_indices: Array | int = 0) -> Array:
        """Convert `scaled` (..., steps, targets) to the data's units. Digits below 1e-5 deviations are float32 noise."""
        index = np.s_[series_indices, None, : len(self.targets)]
        values = scaled * self.deviation_array[index] + self.mean_array[index]
        decimals = 5 - np.floor(np.log10(self.divisors[index]))
        for decimal_count in np.unique(decimals[np.isfinite(decimals)]):
            values = np.where(decimals == decimal_count, values.round(int(decimal_count)), values)
        return values + 0.0  # Adding zero turns -0.0 into 0.0.

    def refit(self, series: Series, ends: Indices, min_value_count: int = _MIN_SCALE_VALUES) -> Self:
        """Return a copy with the scaling and the naive errors of the rows of `series` before `ends`."""
        fitted = replace(self, names=series.names, **fit_scaler(series, ends, min_value_count))
        return replace(fitted, **fit_naive_errors(series, ends, fitted))

    def merge_scaling(self, fitted: Self) -> Self:
        """Return `fitted`, with this scaling for each series and column that has one."""
        if bool(self.names) != bool(fitted.names):
            return fitted
        indices = pd.Index(self.names or [""]).get_indexer(fitted.names or [""])
        is_trained = (indices >= 0)[:, None] & (self.deviation_array[indices] > 0)
        # The network has only seen 0 for an input that never varied in training.
        target_count = len(self.targets)
        is_trained[:, target_count:] |= ~self.deviation_array[:, target_count:].any(axis=0)
        means = np.where(is_trained, self.mean_array[indices], fitted.mean_array)
        deviations = np.where(is_trained, self.deviation_array[indices], fitted.deviation_array)
        return replace(fitted, means=means.flatten().tolist(), deviations=deviations.flatten().tolist())


def fit_scaler(series: Series, ends: Indices, min_value_count: int = _MIN_SCALE_VALUES) -> dict[str, Any]:
    """Return the `means` and population `deviations` of each series and column, over the rows before `ends`.

    A target gets the deviation 0 if it is constant, or has fewer than `min_value_count` values and under half as many
    as the longest series. Any other such column gets the mean deviation of the other series, so that no unit is assumed.
    """
    shape = (len(ends), len(series.columns))
    means = np.full(shape, np.nan)
    deviations = np.zeros(shape)
    counts = np.zeros(shape)
    for series_index, (start, end) in enumerate(zip(series.starts, ends, strict=True)):
        for column_index, column in enumerate(series.values[start:end].T):
            index = (series_index, column_index)
            values = column[~np.isnan(column)]
            counts[index] = len(values)
            if len(values) and values.max() > values.min():
                means[index] = values.mean()
                deviations[index] = values.std()
            elif len(values):
                means[index] = values[0]
    deviations[counts < np.minimum(min_value_count, counts.max(axis=0) / 2)] = 0
    for column_index in range(len(series.targets), len(series.columns)):
        column_means, column_deviations = means[:, column_index], deviations[:, column_index]
        has_scale = column_deviations > 0
        if has_scale.any():
            column_means[np.isnan(column_means)] = np.nanmean(column_means)
            column_deviations[~has_scale] = column_deviations[has_scale].mean()
    return {"means": means.flatten().tolist(), "deviations": deviations.flatten().tolist()}


def fit_naive_errors(series: Series, ends: Indices, metadata: SeriesMetadata) -> dict[str, Any]:
    """Return the `naive_errors`: the standardised MAE of the seasonal forecast before `ends` (Hyndman and Koehler 2006).

    Where that is zero or undefined, use the last value's error, or else 1, and list it in `nonseasonal_indices`.
    """
    errors = np.ones((len(ends), len(series.targets)))
    is_seasonal = np.ones(errors.shape, bool)
    for columns in _split_columns(len(series.values), len(series.targets)):
        for lag in (1, metadata.season):
            differences, series_indices = _compute_differences(series, ends, lag, columns, metadata)
            groups = pd.DataFrame(np.abs(differences)).groupby(series_indices)
            mean_errors = groups.mean().reindex(range(len(ends))).to_numpy()
            errors[:, columns] = np.where(mean_errors > _MIN_NAIVE_ERROR, mean_errors, errors[:, columns])
        is_seasonal[:, columns] = mean_errors > _MIN_NAIVE_ERROR
    nonseasonal_indices = np.flatnonzero(~is_seasonal & metadata.has_scale)
    return {"naive_errors": errors.flatten().tolist(), "nonseasonal_indices": nonseasonal_indices.tolist()}


def fit_effects(series: Series, ends: Indices, metadata: SeriesMetadata) -> list[list[float]]:
    """Regress the targets on the future columns. First differences keep a common trend from counting as an effect."""
    if not series.future:
        return []
    regressors, _ = _compute_differences(series, ends, 1, slice(-len(series.future), None), metadata)
    targets, series_indices = _compute_differences(series, ends, 1, slice(len(series.targets)), metadata)
    is_usable = ~np.isnan(targets + regressors.sum(axis=1, keepdims=True)) & metadata.has_scale[series_indices]
    coefficients: list[Array] = []
    for target, rows in zip(targets.T, is_usable.T, strict=True):
        solution, *_ = np.linalg.lstsq(regressors[rows], target[rows], rcond=1e-6)
        coefficients.append(solution)
    return list(np.column_stack(coefficients).tolist())


def _compute_differences(
    series: Series, ends: Indices, lag: int, columns: slice, metadata: SeriesMetadata
) -> tuple[Array, Indices]:
    """Return the standardised differences at `lag` in the rows before `ends`, and the series index of each."""
    rows = concatenate_ranges(series.starts + lag, ends)
    values = series.values[:, columns]
    series_indices = series.series_indices[rows]
    return (values[rows] - values[rows - lag]) / metadata.divisors[series_indices, columns], series_indices


def _split_columns(row_count: int, column_count: int) -> list[slice]:
    """Return slices of a few columns each, which keep the temporary arrays small."""
    width = max(1, _VALUES_PER_BLOCK // row_count)
    return [slice(start, min(start + width, column_count)) for start in range(0, column_count, width)]


def resolve_window(
    series: Series, spans: dict[str, Span], lookback: int | None, horizon: int | None, season: int | None
) -> tuple[int, int]:
    """Return `lookback` and `horizon`. None becomes a default that suits the calendar and the sizes of `spans`."""
    calendar_season = series.timeline.get_calendar_season()
    median_rows = {split: _compute_median_length(span) for split, span in spans.items()}
    if horizon is None:
        horizon = calendar_season if calendar_season > 1 else _DEFAULT_HORIZON
        horizon = max(1, min(horizon, _MAX_DEFAULT_HORIZON, median_rows["val"], median_rows["test"]))
    if lookback is None:
        lookback = min(4 * max(horizon, calendar_season), _MAX_DEFAULT_LOOKBACK, median_rows["train"] // 3)
        lookback = max(lookback, season or 2)

    train_rows, val_rows, test_rows = (span.lengths.max() for span in spans.values())
    if train_rows < lookback + horizon or min(val_rows, test_rows) < horizon:
        raise SeqlabError(
            f"The series is too short. Its {(series.ends - series.starts).max():,} rows split into {train_rows:,} "
            f"for training, {val_rows:,} for validation and {test_rows:,} for testing. With "
            f"data.lookback={lookback} and data.horizon={horizon}, training needs {lookback + horizon:,} and the "
            f"others {horizon:,} each. Lower those two, or change data.split."
        )
    if season and season > lookback:
        raise SeqlabError(f"data.season={season} is longer than data.lookback={lookback}. Raise data.lookback.")
    return lookback, horizon


def _compute_median_length(span: Span) -> int:
    """Return the median row count of the series that have rows in `span`, or 0 if none has."""
    lengths = span.lengths[span.lengths > 0]
    return int(np.median(lengths)) if len(lengths) else 0


def fit_season(series: Series, train_span: Span, metadata: SeriesMetadata) -> int:
    """Return the season of the last rows in `train_span` of the first few long series."""
    row_counts = train_span.lengths * metadata.has_scale.any(axis=1)
    long_series = np.flatnonzero(2 * row_counts >= row_counts.max())[:_MAX_SEASON_COLUMNS]
    offsets = np.arange(-max(1, int(row_counts[long_series].min())), 0)
    rows = offsets[:, None] + train_span.ends[long_series]
    targets = metadata.transform(series).numpy()[rows, : len(series.targets)]
    return find_season(targets.reshape(len(offsets), -1), series.timeline.get_calendar_season(), metadata.lookback)


def find_season(values: NDArray[np.float32], calendar_season: int, max_season: int) -> int:
    """Return `calendar_season` unless `values` (steps, columns) repeat far better at another lag. 1 means no season."""
    # Without differencing, a trend would favour the shortest lag.
    differences = np.diff(values[-_MAX_SEASON_STEPS:, :_MAX_SEASON_COLUMNS], axis=0)
    errors = {}
    for lag in range(2, min(max_season, len(differences) // 2) + 1):
        errors[lag] = float(np.square(differences[lag:] - differences[:-lag]).mean())
    default_season = calendar_season if calendar_season <= max_season else 1
    if not errors:
        return default_season
    median_error = float(np.median(list(errors.values())))
    min_error = min(errors.values())
    tolerance = 1e-6 * median_error
    if min_error + tolerance >= errors.get(default_season, median_error) / 2:
        return default_season
    # Multiples of the season do as well as the season itself, and in a smooth series so do its neighbours.
    season = next(lag for lag, error in errors.items() if error <= 1.5 * min_error + tolerance)
    while errors.get(season + 1, np.inf) < errors[season]:
        season += 1
    return season

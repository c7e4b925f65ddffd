"""Forecast the steps after the end of a user's series."""

__lazy_modules__ = ["seqlab.tasks.forecasting.visualization"]

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.data.stream import Indices
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.csv_series import CsvSeries
from seqlab.tasks.forecasting.metadata import SeriesMetadata
from seqlab.tasks.forecasting.series import Series
from seqlab.tasks.forecasting.visualization import save_forecast_plot
from seqlab.tasks.forecasting.windows import get_eval_batch_size
from seqlab.utils import schema
from seqlab.utils.config import apply_overrides, get_override_keys
from seqlab.utils.console import console

if TYPE_CHECKING:
    from seqlab.tasks.forecasting.task import Forecasting


def forecast_table(
    task: "Forecasting", history: pd.DataFrame | Path | str, plot: Path | str | None, overrides: Sequence[str]
) -> pd.DataFrame:
    """Implement `Forecasting.forecast`."""
    data = _build_reader(task, overrides)
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise SeqlabError(f"The plot {plot} must be a .png, .pdf or .svg file.")
    series = data.read_table(history if isinstance(history, pd.DataFrame) else Path(history), task.series)
    all_origins = _find_origins(series, task.series.lookback)
    metadata = task.series.merge_scaling(task.series.refit(series, all_origins, min_value_count=0))
    series_indices = _select_long_series(series, all_origins, metadata.lookback)
    origins = all_origins[series_indices]

    future_steps = _get_future_steps(series, origins, metadata.horizon)
    histories, calendars = _build_inputs(data, series, metadata, origins, future_steps)
    batch_size = get_eval_batch_size(metadata)
    forecasts = []
    with task.evaluating():
        for history_batch, calendar_batch in zip(histories.split(batch_size), calendars.split(batch_size), strict=True):
            forecasts.append(task(history_batch.to(task.device), calendar_batch.to(task.device)).cpu())
    values = metadata.inverse_transform(torch.cat(forecasts).numpy(), series_indices)

    index = series.timeline.format_steps(future_steps).rename(series.time_name)
    if series.names:
        names = pd.Index(series.names, name=" / ".join(series.id_columns))
        index = pd.MultiIndex.from_arrays([names[series_indices.repeat(metadata.horizon)], index])
    forecast = pd.DataFrame(values.reshape(len(index), -1), index, series.targets)
    if plot is not None:
        save_forecast_plot(series, origins, metadata.lookback, forecast.set_axis(future_steps), Path(plot))
    return forecast


def _build_reader(task: "Forecasting", overrides: Sequence[str]) -> CsvSeries:
    """Return a copy of the task's DataModule with `overrides`, which may only change how a file is read."""
    data = task.data
    if not isinstance(data, CsvSeries):
        raise SeqlabError(f"{type(data).__name__} reads no table, so it cannot forecast from one.")
    for key in get_override_keys(overrides):
        if key == "data.path":
            raise SeqlabError("data.path has no effect on a forecast. Name the file with --input.")
        if not key.startswith("data.") or key.removeprefix("data.") in data.training_settings:
            raise SeqlabError(f"{key} was fixed by training. A forecast takes only the settings for reading a file.")
    settings = apply_overrides(dict(task.hparams), overrides)["data"]
    del settings["_target_"]
    reader = schema.instantiate(type(data), schema.validate_settings(type(data), settings, "data"))
    reader.stored_reading = data.stored_reading
    return reader


def _find_origins(series: Series, lookback: int) -> Indices:
    """Return the row after each series' last row with all targets, unless a target is missing for over `lookback` rows."""
    complete_ends = series.find_ends(series.observed.all(axis=1))
    partial_ends = series.find_ends(series.observed.any(axis=1))
    is_recent = (partial_ends - complete_ends <= lookback) & (complete_ends - series.starts >= lookback)
    origins = np.where(is_recent, complete_ends, partial_ends)
    if (origins < series.ends).any() and not series.future:
        console.print("Note: the last rows lack a target, so the forecast begins with them.")
    return origins


def _select_long_series(series: Series, origins: Indices, lookback: int) -> Indices:
    """Return the indices of the series that have `lookback` rows before their `origins`."""
    lengths = origins - series.starts
    if lengths.max() < lookback:
        raise SeqlabError(f"The model looks back {lookback:,} steps, and the input has {lengths.max():,}.")
    short_names = [series.names[index] for index in np.flatnonzero(lengths < lookback)]
    if short_names:
        console.print(
            f"Note: {len(short_names):,} series have under {lookback} steps, and get no forecast: "
            f"{', '.join(short_names[:20])}."
        )
    return np.flatnonzero(lengths >= lookback)


def _get_future_steps(series: Series, origins: Indices, horizon: int) -> pd.Index:
    """Return the `horizon` steps from each of `origins`, concatenated."""
    last_step_indices, last_steps = series.timeline.steps[origins - 1].factorize()  # Most series end together.
    first, *others = (series.timeline.get_next_steps(horizon, last) for last in last_steps)
    return first.append(others)[(last_step_indices[:, None] * horizon + np.arange(horizon)).flatten()]


def _build_inputs(
    data: CsvSeries, series: Series, metadata: SeriesMetadata, origins: Indices, future_steps: pd.Index
) -> tuple[Tensor, Tensor]:
    """Return the `history` and the `calendar` of the window at each of `origins`, as in a `WindowBatch`."""
    lookback = metadata.lookback
    rows = origins[:, None] + np.arange(-lookback, metadata.horizon)  # (windows, lookback + horizon)
    missing_count = int(np.isnan(series.values[rows[:, :lookback]]).sum())
    if missing_count:
        console.print(
            f"Note: {missing_count:,} missing value(s) in the last {lookback} steps were filled from the past."
        )

    # Past the end of a series, its last row gives the UTC offset.
    last_rows = series.ends[series.series_indices[origins - 1], None] - 1
    is_past_end = rows > last_rows
    rows = np.minimum(rows, last_rows)
    history_rows, horizon_rows = rows[:, :lookback], rows[:, lookback:]
    history_steps = series.timeline.steps[history_rows.flatten()]
    date_features = []
    for steps, step_rows in [(history_steps, history_rows), (future_steps, horizon_rows)]:
        features = data.compute_date_features(series, metadata, steps, step_rows.flatten())
        date_features.append(features.unflatten(0, step_rows.shape))
    if series.future:
        _check_future_columns(series, horizon_rows, is_past_end[:, lookback:], future_steps)

    scaled, future_columns = metadata.transform(series).tensor_split([len(series.targets + series.inputs)], dim=1)
    return scaled[history_rows], torch.cat([torch.cat(date_features, dim=1), future_columns[rows]], dim=2)


def _check_future_columns(series: Series, rows: Indices, is_past_end: NDArray[np.bool_], steps: pd.Index) -> None:
    """Raise an error unless the `data.future` columns have values in all `rows` (windows, horizon), at `steps`."""
    is_missing = np.isnan(series.values[rows, -len(series.future) :]).any(axis=2) | is_past_end
    if not is_missing.any():
        return
    index = is_missing.argmax()
    location = str(steps[index])
    if series.names:
        location += f" of {series.names[series.series_indices[rows.flat[index]]]}"
    raise SeqlabError(
        f"The forecast needs {', '.join(series.future)} for {location}. End the input with "
        f"{rows.shape[1]} rows that give it, and leave their targets empty."
    )

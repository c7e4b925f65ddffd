"""The files of a forecasting run: its exported splits, its predictions, and what a run of format 1 or 2 recorded."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from seqlab.data.record import StoredRun
from seqlab.tasks.forecasting.metadata import SeriesMetadata, fit_scaler
from seqlab.tasks.forecasting.series import Series, Span
from seqlab.tasks.forecasting.timeline import Timeline
from seqlab.tasks.forecasting.windows import Windows
from seqlab.utils.files import open_atomic


class StoredReading(TypedDict):
    """How a run of format 1 or 2 read its data. provenance.json stores it."""

    metadata: dict[str, Any]  # The fields of `SeriesMetadata`.
    checksum: str  # Of the exported validation and test values.
    keeps_trailing_rows: bool  # Whether the rows after a series' last target count in the split.


def save_split(series: Series, span: Span, lookback: int, path: Path) -> None:
    """Save the rows of `series` in `span`, and `lookback` rows of history, to an .npz file."""
    split = series.extract_split(span, lookback)
    steps = split.timeline.steps
    zone = ""
    if split.timeline.is_dated:
        zone = str(steps.tz or "")
        steps = steps.tz_localize(None)
    history_lengths = np.minimum(span.starts - series.starts, lookback)
    arrays: dict[str, Any] = {
        "values": split.values,
        "steps": steps.to_numpy(),
        "zone": zone,
        "starts": [split.starts, split.starts + history_lengths],
    }
    if split.clock_shifts is not None:
        arrays["clock_shifts"] = split.clock_shifts
    with open_atomic(path) as file:
        np.savez(file, **arrays)


def load_saved_split(path: Path, metadata: SeriesMetadata) -> tuple[Series, Span]:
    """Return the series that `save_split` wrote to `path`, and the span of its rows that are not history."""
    with np.load(path) as arrays:
        steps = pd.Index(arrays["steps"])
        if arrays["zone"]:
            steps = steps.tz_localize(str(arrays["zone"]))
        # Format 1 has one series, and no "starts".
        history_starts, split_starts = arrays.get("starts", np.array([[0], [metadata.lookback]]))
        series = Series(
            timeline=Timeline(steps, metadata.frequency, metadata.slots, metadata.is_clock),
            values=arrays["values"],
            targets=metadata.targets,
            inputs=metadata.inputs,
            future=metadata.future,
            names=metadata.names,
            starts=history_starts,
            id_columns=metadata.named_by,
            clock_shifts=arrays.get("clock_shifts"),
        )
    return series, Span(split_starts, series.ends)


def build_prediction_table(windows: Windows, split: str, predictions: Tensor) -> pd.DataFrame:
    """Return a row for each step of the standardised `predictions` (saved windows, horizon, targets) of `split`."""
    series, metadata = windows.series, windows.metadata
    saved_origins = windows.origins[split][:: windows.get_saving_stride(split)]
    origins = saved_origins.repeat(metadata.horizon)
    offsets = np.tile(np.arange(metadata.horizon), len(predictions))
    series_indices = series.series_indices[origins]
    forecasts = metadata.inverse_transform(predictions.numpy(), series.series_indices[saved_origins])
    forecasts = forecasts.reshape(len(origins), -1)
    forecasts[~windows.scoring_metadata.has_scale[series_indices]] = np.nan

    steps = series.timeline.format_steps(series.timeline.steps)
    columns: dict[str, Any] = {}
    if metadata.names:
        columns["series"] = np.array(metadata.names, object)[series_indices]
    columns |= {"last_seen": steps[origins - 1], "ahead": offsets + 1, "time": steps[origins + offsets]}
    for index, name in enumerate(metadata.targets):
        columns[f"{name} forecast"] = forecasts[:, index]
        columns[f"{name} actual"] = series.values[origins + offsets, index]
    return pd.DataFrame(columns)


def recover_reader_settings(stored: StoredRun) -> dict[str, Any]:
    """Return the values of `stored_reading` and `split_by` under which the data is read as `stored` read it."""
    val_path, test_path = stored.export_directory / "val.npz", stored.export_directory / "test.npz"
    if not (val_path.exists() and test_path.exists()):
        return {}
    settings: dict[str, Any] = {}
    if _has_several_start_times(val_path) or _has_several_start_times(test_path):
        settings["split_by"] = "series"
    if stored.metadata:
        with np.load(val_path) as val, np.load(test_path) as test:
            checksum = _compute_checksum(val["values"], test["values"])
        settings["stored_reading"] = StoredReading(
            metadata=stored.metadata["series"] | {"time_columns": stored.audit.get("time")},
            checksum=checksum,
            keeps_trailing_rows=stored.rules == 1,
        )
    return settings


def matches_stored_run(series: Series, spans: dict[str, Span], metadata: SeriesMetadata, checksum: str) -> bool:
    """Return whether `series` and `spans` give held-out values with `checksum`, and the training means in `metadata`."""
    if series.names != metadata.names:
        return False
    val = series.extract_split(spans["val"], metadata.lookback)
    test = series.extract_split(spans["test"], metadata.lookback)
    if _compute_checksum(val.values, test.values) != checksum:
        return False
    fitted = replace(metadata, **fit_scaler(series, spans["train"].ends))
    differences = np.abs(fitted.mean_array - metadata.mean_array) / fitted.divisors
    return bool((differences[:, : len(series.targets)][fitted.has_scale] < 1e-6).all())


def _compute_checksum(val_values: NDArray[np.float64], test_values: NDArray[np.float64]) -> str:
    checksum = hashlib.sha256(str(val_values.shape).encode())
    for values in (val_values, test_values):
        checksum.update(np.nan_to_num(values, nan=np.inf).tobytes())
    return checksum.hexdigest()


def _has_several_start_times(path: Path) -> bool:
    """Return whether the split that was exported to `path` begins at different times in different series."""
    with np.load(path) as arrays:
        if "starts" not in arrays:  # Format 1 has one series.
            return False
        history_starts, split_starts = arrays["starts"]
        ends = np.append(history_starts[1:], len(arrays["steps"]))
        has_boundary = (history_starts < split_starts) & (split_starts < ends)
        return len(np.unique(arrays["steps"][split_starts[has_boundary]])) > 1

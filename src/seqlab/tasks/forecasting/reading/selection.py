"""Assign a table's columns to the time, the series ids, the targets and the inputs, and build its series."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from seqlab.data.stream import Indices
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.reading.alignment import Repeated, build_timeline, reindex_values
from seqlab.tasks.forecasting.reading.columns import MAX_CELLS, Columns
from seqlab.tasks.forecasting.reading.dates import TIME_NAME, Times
from seqlab.tasks.forecasting.series import Series, concatenate_ranges
from seqlab.tasks.forecasting.timeline import Timeline

_COUNTER_NAME = re.compile(r"#|id|no\.?|nr\.?|n|idx|index|row|unnamed.*|column 1|.*[ _]id", re.IGNORECASE)
_ID_NAME = re.compile(
    r".*(\b|_)(id|no|nr|code)|store|shop|firm|item|product|sku|station|sensor|site|series", re.IGNORECASE
)
_CALENDAR_NAME = re.compile(r"year|quarter|month|week|day|weekday|hour|minute", re.IGNORECASE)
_MAX_REPEAT_FRACTION = 0.01  # Of the rows, those that may repeat a time within one series.
_LARGE_CODES = (999, 999.9, 9999, 9999.9, 99999, 999999)
_MISSING_CODES = (-99, -99.9, -99.99, *_LARGE_CODES, *(-code for code in _LARGE_CODES))


@dataclass
class ColumnSelection:
    """The column names for each role. None means that they are inferred."""

    series: Sequence[str] | None
    targets: Sequence[str] | None
    inputs: Sequence[str] | None
    future: Sequence[str] | None


def build_series(
    columns: Columns,
    times: Times | None,
    selection: ColumnSelection,
    frequency: str | None,
    repeated: Repeated,
    trained: Timeline | None,
) -> Series:
    """Return the series of `columns`. If `times` is None, each series is in row order."""
    id_columns = _resolve_id_columns(columns, times, selection.series)
    if selection.series is None and not id_columns:
        _check_single_series(columns, times)
    series_indices, names = _get_series_indices(columns, id_columns)
    if times is None:
        times = Times([], pd.Index(pd.Series(series_indices).groupby(series_indices).cumcount() + 1))
    timeline, indices = build_timeline(columns, times, frequency, trained)

    # Each series gets the part of the common timeline that it spans.
    first_steps, last_steps = pd.Series(indices).groupby(series_indices).agg(["min", "max"]).to_numpy().T
    lengths = last_steps + 1 - first_steps
    starts = lengths.cumsum() - lengths
    indices = indices + (starts - first_steps)[series_indices]
    reasons: dict[str, str | None] = dict.fromkeys(times.columns, "the time")
    reasons |= dict.fromkeys(id_columns, "the name of the series")
    order = np.argsort(indices, kind="stable")
    for name in columns.names:
        if name not in reasons:
            reasons[name] = _get_exclusion_reason(columns, name, series_indices, indices, order)
    targets, inputs, future = _select_columns(columns, selection, reasons)
    used_names = targets + inputs + future
    if lengths.sum() * len(used_names) > MAX_CELLS:
        raise SeqlabError(f"With their gaps, the series of {columns.name} pass the limit of {MAX_CELLS:,} cells.")
    timeline.steps = timeline.steps[concatenate_ranges(first_steps, last_steps + 1)]
    values = reindex_values(columns, used_names, indices, timeline, repeated)

    series = Series(timeline, values, targets, inputs, future, names, starts, id_columns)
    if times.columns:
        series.time_name = times.columns[0] if len(times.columns) == 1 else "time"
    if times.clock_shifts is not None:
        shifts = np.full(len(values), np.nan)
        shifts[indices] = times.clock_shifts
        series.clock_shifts = pd.Series(shifts).ffill().to_numpy()
    series.missing_code_error = _find_missing_code(columns, used_names, series_indices)
    missing_steps = int((np.bincount(indices) == 0).sum())
    assigned_names = {*used_names, *times.columns, *id_columns}
    series.audit = {
        "time": times.columns,
        "series": id_columns,
        "left_out": {name: reason or "not named" for name, reason in reasons.items() if name not in assigned_names},
        "rows": len(indices),
        "missing_steps": missing_steps,
        "repeated_rows": len(indices) - (len(values) - missing_steps),
        "empty_cells": int(np.isnan(values).sum()) - missing_steps * len(used_names),
        "skipped_lines": columns.skipped_lines,
    }
    return series


def _select_columns(
    columns: Columns, selection: ColumnSelection, reasons: dict[str, str | None]
) -> tuple[list[str], list[str], list[str]]:
    """Return the targets, the inputs and the future columns. `reasons` says why a column is no default target."""

    def find_names(names: Sequence[str] | None, setting: str) -> dict[str, None]:
        """Return the table's spelling of `names` as an ordered set, which is fast for thousands of columns."""
        resolved = dict.fromkeys(columns.find_name(name, setting) for name in names or [])
        for name in resolved:
            if reasons.get(name) == "text" and setting != "data.targets":
                columns.convert_flags(name)
            if name not in columns.numbers or reasons[name] in ("empty", "the time", "the name of the series"):
                reason = reasons.get(name, "a step")
                advice = " List any words for a missing value in data.missing." if reason == "text" else ""
                raise SeqlabError(f"{setting} names {name!r}, which is {reason} in {columns.name}.{advice}")
        return resolved

    future = find_names(selection.future, "data.future")
    inputs = find_names(selection.inputs, "data.inputs")
    targets = find_names(selection.targets, "data.targets")
    measured = [name for name, reason in reasons.items() if reason is None and name not in future]
    if not targets:
        targets = dict.fromkeys(name for name in measured if name not in inputs)
    conflicts = future.keys() & targets.keys()
    if conflicts:
        raise SeqlabError(f"{min(conflicts)!r} is in both data.targets and data.future. Remove it from one of them.")
    if not targets:
        described = "; ".join(f"{name!r} is {reason or 'an input'}" for name, reason in reasons.items())
        raise SeqlabError(f"{columns.name} has no measured numbers to forecast: {described}. Name one in data.targets.")
    input_candidates = measured if selection.inputs is None else inputs
    input_names = [name for name in input_candidates if name not in targets and name not in future]
    for name in [*targets, *input_names, *future]:
        columns.check_numbers(name)
    return list(targets), input_names, list(future)


def find_unordered_steps(columns: Columns, series_columns: Sequence[str] | None) -> list[str]:
    """Return a column of step numbers that are not in order, because they restart for each series or are shuffled."""
    for name in filter(TIME_NAME.fullmatch, columns.numbers):
        times = Times([name], pd.Index(columns.numbers[name]))
        changes = np.diff(np.unique(times.values)).round(9)
        if not len(changes) or np.mean(changes == np.median(changes)) <= 0.5:
            continue
        series_indices, _ = _get_series_indices(columns, _resolve_id_columns(columns, times, series_columns))
        if _compute_repeat_fraction(series_indices, times) < _MAX_REPEAT_FRACTION:
            return [name]
    return []


def _compute_repeat_fraction(series_indices: Indices, times: Times) -> float:
    """Return the fraction of rows whose series and time occur in an earlier row."""
    time_indices, distinct = times.values.factorize(use_na_sentinel=False)
    return float(pd.Index(series_indices * len(distinct) + time_indices).duplicated().mean())


def _list_id_candidates(columns: Columns, times: Times | None) -> list[str]:
    """Return the columns of text or ids that have several values, with at least three rows for each on average."""
    names = [*columns.text_names, *filter(_ID_NAME.fullmatch, columns.numbers)]
    candidates = []
    for name in names:
        is_time = times is not None and name in times.columns
        if not is_time and 1 < len(columns.get_cells(name).distinct) <= len(columns.lines) / 3:
            candidates.append(name)
    return candidates


def _resolve_id_columns(columns: Columns, times: Times | None, series_columns: Sequence[str] | None) -> list[str]:
    """Return `series_columns`. If that is None and most times repeat, infer the one column within which they do not."""
    if series_columns is not None:
        return [columns.find_name(name, "data.series") for name in series_columns]
    if times is None or times.values.duplicated(keep=False).mean() <= 0.5:
        return []
    names_by_grouping: dict[bytes, str] = {}  # A store's id and its name group the rows alike, and count once.
    for name in _list_id_candidates(columns, times):
        indices = columns.get_cells(name).indices
        if _compute_repeat_fraction(indices, times) < _MAX_REPEAT_FRACTION:
            names_by_grouping.setdefault(indices.tobytes(), name)
    return list(names_by_grouping.values()) if len(names_by_grouping) == 1 else []


def _check_single_series(columns: Columns, times: Times | None) -> None:
    """Raise an error if a column may name several series although no repeated time shows it."""
    is_undated = times is None or times.is_clock
    for name in _list_id_candidates(columns, times):
        indices, distinct = columns.get_cells(name)
        changes = np.flatnonzero(np.diff(indices))
        is_in_blocks = len(changes) == len(distinct) - 1
        has_id_name = bool(_ID_NAME.fullmatch(name))
        may_name_series = (is_in_blocks or has_id_name) if is_undated else (is_in_blocks and has_id_name)
        if may_name_series and "" not in distinct:
            raise SeqlabError(
                f"{columns.name}, line {columns.lines[changes[0] + 1]}: the column {name!r} changes from "
                f"{distinct[0]!r} to {distinct[1]!r}. Set data.series={name} if it names several series, or "
                "data.series=[] if all rows belong to one."
            )


def _get_series_indices(columns: Columns, id_columns: list[str]) -> tuple[Indices, list[str]]:
    """Return each row's series index, and the series names. They are sorted, so that the row order has no effect."""
    indices = np.zeros(len(columns.lines), np.int64)
    if not id_columns:
        return indices, []
    for name in id_columns:
        cells = columns.get_cells(name)
        if "" in cells.distinct and (cells.indices == cells.distinct.index("")).any():
            line = columns.lines[np.argmax(cells.indices == cells.distinct.index(""))]
            raise SeqlabError(f"{columns.name}, line {line}, has no {name!r} (data.series). Fill in any merged cells.")
        indices = pd.factorize(indices * len(cells.distinct) + cells.indices)[0]
    names = []
    for row in np.unique(indices, return_index=True)[1].tolist():
        names.append(" / ".join(columns.get_cell(name, row) for name in id_columns))
    sorted_names, ranks = np.unique(np.array(names, object), return_inverse=True)
    return ranks[indices], sorted_names.tolist()


def _find_missing_code(columns: Columns, names: list[str], series_indices: Indices) -> str | None:
    """Return an error for a number such as -999 that lies far from the other values of its series."""
    for name in names:
        values = columns.numbers[name]
        is_code = np.isin(values, _MISSING_CODES)
        if not is_code.any():
            continue
        others = pd.Series(values).mask(is_code)
        # A series that holds only codes is compared with the whole column.
        lows = others.groupby(series_indices).transform("min").fillna(others.min()).to_numpy()
        highs = others.groupby(series_indices).transform("max").fillna(others.max()).to_numpy()
        is_outlier = is_code & (np.maximum(lows - values, values - highs) > 2 * (highs - lows))
        if is_outlier.any():
            row = is_outlier.argmax()
            return (
                f"{columns.name}, line {columns.lines[row]}: the column {name!r} holds {values[row]:g}, and the other "
                f"values of that series lie from {lows[row]:g} to {highs[row]:g}. Set data.missing=[{values[row]:g}] "
                "if it means a missing value, or data.missing=[] if it is real."
            )
    return None


def _get_exclusion_reason(
    columns: Columns, name: str, series_indices: Indices, step_indices: Indices, order: Indices
) -> str | None:
    """Return why the column `name` is no measurement, or None if it is one. `order` sorts rows by series and time."""
    if name not in columns.numbers:
        if name not in columns.chunks:
            return "no step of the wide layout"
        return "a date" if name in columns.date_names else "text"
    if name in columns.errors:
        return None  # Its values are incomplete, so they show nothing. The error is raised if it is used.
    values = columns.numbers[name]
    known_rows = order[~np.isnan(values[order])]
    if not len(known_rows):
        return "empty"
    is_same_series = np.diff(series_indices[known_rows]) == 0
    changes = np.diff(values[known_rows])[is_same_series]
    if len(changes) and not changes.any():
        return "constant"
    if _CALENDAR_NAME.fullmatch(name):
        return "part of the date"
    is_integer = not np.any(values % 1)
    is_unnamed = name == "column 1" and columns.names[-1] != f"column {len(columns.names)}"
    if name.startswith("__index_level_") or (is_unnamed and is_integer):
        return "a row counter"
    if len(changes) < 2:
        return None
    if is_integer and np.array_equal(changes, np.diff(step_indices[known_rows])[is_same_series]):
        return "a row counter"
    # A counter follows the rows of the file, or the rows of each series.
    for differences in (np.diff(values), changes):
        if is_integer and abs(differences[0]) == 1 and not np.ptp(differences):
            return "a row counter"
        if _COUNTER_NAME.fullmatch(name) and max((differences > 0).mean(), (differences < 0).mean()) > 0.99:
            return "a row counter"
    return None

"""Infer the frequency of a table's times, and align its rows with an evenly spaced timeline."""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.frequencies import to_offset

from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.reading.columns import MAX_CELLS, Columns
from seqlab.tasks.forecasting.reading.dates import Times
from seqlab.tasks.forecasting.timeline import (
    DAY,
    MONTHS_SUFFIX,
    WEEK,
    Timeline,
    build_month_range,
    build_number_range,
    get_slots,
    parse_frequency,
    select_slots,
)

Repeated = Literal["refuse", "first", "last", "mean"]
_MAX_GAP_FRACTION = 0.8  # Beyond this fraction of missing steps, a date is more likely mistyped.


def _infer_slots(times: pd.DatetimeIndex, step: pd.Timedelta) -> list[int] | None:
    """Return the seconds of the week that occur, if others never do. Under four weeks show only hours and days."""
    day = int(DAY.total_seconds())
    span = times[-1] - times[0]
    if DAY % step or step % pd.Timedelta(seconds=1) or span < 3 * DAY:
        return None
    slots = np.unique(get_slots(times))
    if span < 28 * DAY:
        days = np.unique(slots // day) if span >= 10 * DAY else np.arange(7)
        slots = np.add.outer(days * day, np.unique(slots % day)).flatten()
    # In a series with many gaps, a time may be absent by chance.
    is_regular = len(times) > 0.7 * len(slots) * (span / WEEK)
    return slots.tolist() if is_regular and len(slots) * step < WEEK else None


def _get_modal_day(dates: pd.DatetimeIndex) -> int:
    return int(pd.Series(dates.day).mode().max())


def build_timeline(
    columns: Columns, times: Times, frequency: str | None, trained: Timeline | None
) -> tuple[Timeline, NDArray[np.int64]]:
    """Return the timeline and each row's index on it. `trained` has the frequency and slots of a trained model."""
    values = times.values
    distinct = values.unique().sort_values()
    if len(distinct) < 2:
        raise SeqlabError(f"{columns.name} has only one point in time. Check that data.time names the time column.")
    is_dated = isinstance(values, pd.DatetimeIndex)
    try:
        if not is_dated:
            step = float(frequency or f"{np.median(np.diff(distinct)):.9g}")
            frequency = f"{step:.9g}"
        else:
            if frequency is None:
                candidates = _list_frequencies(distinct)
                frequency = candidates[0]
                if trained and trained.frequency in candidates:
                    frequency = trained.frequency
            else:
                values = _round_down(values, frequency)
            step = (values.min() + 12 * parse_frequency(frequency) - values.min()) / 12
        count = round((values.max() - values.min()) / step) + 1
    except (ValueError, ZeroDivisionError, OverflowError) as error:
        raise SeqlabError(f"data.frequency={frequency} is not a step such as 15min, h, D, B, W, MS or 0.5.") from error

    slots = None
    if is_dated and trained:
        slots = trained.slots
    elif is_dated and step <= DAY and frequency != "B":
        slots = _infer_slots(values.unique().sort_values(), step)
    slot_fraction = len(slots) * step / WEEK if slots else 1
    if len(distinct) < (1 - _MAX_GAP_FRACTION) * count * slot_fraction or count * len(columns.numbers) > MAX_CELLS:
        gap_index = int(np.diff(distinct).argmax())
        gap_start, gap_end = distinct[gap_index], distinct[gap_index + 1]
        start_line = columns.lines[(times.values == gap_start).argmax()]
        end_line = columns.lines[(times.values == gap_end).argmax()]
        raise SeqlabError(
            f"{columns.name} has {len(distinct):,} times, but spans {count:,} steps of {frequency}. The longest gap "
            f"ends at {gap_end} in line {end_line}, and starts at {gap_start} in line {start_line}. Correct one of "
            "them, or set a longer data.frequency."
        )
    if not is_dated:
        steps = build_number_range(values.min(), step, count)
        indices = steps.astype(float).get_indexer(values, "nearest", tolerance=step / 10)
    else:
        if frequency.endswith(MONTHS_SUFFIX):
            steps = build_month_range(values.min(), frequency, count + 1, _get_modal_day(distinct))
        else:
            steps = pd.date_range(values.min(), values.max(), freq=parse_frequency(frequency))
            if slots:
                steps = select_slots(steps, slots)
        indices = steps.get_indexer(values)
    if (indices < 0).any():
        row = int(indices.argmin())
        restriction = ", at the times of the week that were trained on" if slots and trained else ""
        raise SeqlabError(
            f"{columns.name}, line {columns.lines[row]}: {values[row]} is not on the steps of {frequency} that start "
            f"at {values.min()}{restriction}. Several series must share their steps, and dates must be in their own "
            "time zone. Set data.frequency, such as h, D or MS, to round times down, or data.time=[] to use row order."
        )
    return Timeline(steps, frequency, slots, times.is_clock), indices


def _list_frequencies(dates: pd.DatetimeIndex) -> list[str]:
    """Return the frequencies that fit the sorted, distinct `dates`, best first. The caller then checks every row."""
    step = pd.Series(dates[1:] - dates[:-1]).mode()[0]
    candidates = []
    if step >= 28 * DAY:
        months = int(pd.Series(np.diff(dates.year * 12 + dates.month)).mode()[0])
        fractions = {
            "MS": np.mean(dates.day == 1),
            "ME": np.mean(dates.is_month_end),
            MONTHS_SUFFIX: np.mean(dates.day == np.minimum(_get_modal_day(dates), dates.days_in_month)),
            "BMS": np.mean(dates == dates + pd.offsets.BMonthBegin(0)),
            "BME": np.mean(dates == dates + pd.offsets.BMonthEnd(0)),
        }
        for unit in sorted(fractions, key=fractions.__getitem__, reverse=True):
            if fractions[unit] > 0.9:
                candidates.append(unit if months == 1 and unit != MONTHS_SUFFIX else f"{months}{unit}")
    candidates.append(to_offset(step if step % DAY else f"{step.days}D").freqstr)
    if step == DAY and (dates.day_of_week < 5).all():
        candidates.insert(0 if len(dates) > 10 else 1, "B")
    return candidates


def _round_down(times: pd.DatetimeIndex, frequency: str) -> pd.DatetimeIndex:
    offset = parse_frequency(frequency)
    if isinstance(offset, pd.offsets.Tick) or frequency == "D":
        return times.floor(offset)
    indices, days = times.normalize().factorize()
    return pd.DatetimeIndex([offset.rollback(day) for day in days])[indices]


def reindex_values(
    columns: Columns, names: list[str], indices: NDArray[np.int64], timeline: Timeline, repeated: Repeated
) -> NDArray[np.float64]:
    """Return the columns `names` as (steps, columns), with row i at `indices[i]` and NaN for each missing value."""
    values = np.full((len(timeline.steps), len(names)), np.nan)
    for column_index, name in enumerate(names):
        values[indices, column_index] = columns.numbers[name]
    is_repeat = pd.Index(indices).duplicated(keep=False)
    if not is_repeat.any():
        return values
    groups = pd.DataFrame({name: columns.numbers[name][is_repeat] for name in names}).groupby(indices[is_repeat])
    if repeated == "refuse":
        has_conflict = groups.nunique() > 1
        if has_conflict.any(axis=None):
            name = has_conflict.any().idxmax()
            step_index = has_conflict[name].idxmax()
            first, *_, last = columns.lines[indices == step_index]
            raise SeqlabError(
                f"{columns.name}, lines {first} and {last}, give different values of {name!r} for "
                f"{timeline.format_steps(timeline.steps[[step_index]])[0]}. If they belong to two series, name the "
                "column of the series in data.series. Otherwise set data.repeated to first, last or mean."
            )
        repeated = "first"
    merged = groups.agg(repeated)
    values[merged.index] = merged
    return values

"""Find a table's time columns, and parse them with pandas."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.reading.columns import Columns

TimeType = Literal["dates", "steps"]
_PARTS = ("year", "month", "day", "hour", "minute", "second")
TIME_NAME = re.compile(
    r"(?:.*[ _])?(t|ts|ds|time|date|datetime|timestamp|epoch|unix|datum|zeit|period|step|day|week|month)(?:[ _(\[].*)?",
    re.I,
)
_CYCLIC_NAME = re.compile(r".*(day|week|month).*", re.IGNORECASE)
_WEEK_NAME = re.compile(r"week(?!day)|woche|^(wk|kw)$|ww$", re.IGNORECASE)
_CLOCK = re.compile(r"\d\d?:\d\d")
_UTC_OFFSET = r"(:\d\d(?:\.\d+)?) ?(Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_SHORT_YEAR = re.compile(r"^(\d\d?[-/.]\w{1,3}[-/.]|[A-Za-z]{3}-)(\d\d)\b")
_MAX_FORMATS = 4
_ROUNDING_TOLERANCE = pd.Timedelta(milliseconds=50)
# Periods that pandas has no format for, rewritten as their first day.
_PERIODS: dict[str, Callable[[re.Match[str]], str]] = {
    r"(\d{4})[- ]?Q([1-4])": lambda match: f"{match[1]}-{3 * int(match[2]) - 2:02}-01",
    r"Q([1-4])[-/ ](\d{4})": lambda match: f"{match[2]}-{3 * int(match[1]) - 2:02}-01",
    r"(\d{4})[- ]?M(\d\d?)": lambda match: f"{match[1]}-{match[2]:0>2}-01",
    r"(\d{4})[- ]?W(\d\d?)": lambda match: str(_parse_weeks(np.array([100.0 * int(match[1]) + int(match[2])]))[0])[:10],
    r"(\d{4})年(\d\d?)月(?:(\d\d?)日)?": lambda match: f"{match[1]}-{match[2]:0>2}-{match[3] or 1:0>2}",
}
_DIGIT_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M"}
_UNIX_NAMES = r"dat[eu]|time|zeit|unix|epoch|^(t|ts|ds)$"
# Numbers that count from an epoch: their range, the column names that say so, and the arguments of `pd.to_datetime`.
_EPOCHS = [
    (1.5e4, 8e4, "dat[eu]", {"unit": "D", "origin": "1899-12-30"}),  # A spreadsheet's days.
    (1e7, 1e10, _UNIX_NAMES, {"unit": "s"}),
    (1e10, 1e13, _UNIX_NAMES, {"unit": "ms"}),
]


@dataclass
class Times:
    """The time of each row of a table: dates, or plain numbers that give only order and spacing."""

    columns: list[str]
    values: pd.Index
    clock_shifts: NDArray[np.float64] | None = None  # Seconds to add to `values` to get each row's local time.
    is_clock: bool = False  # The table has times of day with no date. `values` then count from 1970-01-01.


def find_time_columns(columns: Columns, allow_ambiguous: bool) -> list[str]:
    """Return the columns that hold the time. With `allow_ambiguous`, the date column with the most dates wins."""
    clock_names = []
    date_counts = {}
    for name in list(columns.date_names):
        distinct = columns.get_cells(name).distinct
        if _CLOCK.match(distinct[len(distinct) // 2]):
            clock_names.append(name)
        elif not _convert_month_names(columns, name):
            date_counts[name] = len(distinct)
    parts = {name.casefold(): name for name in columns.numbers}
    if date_counts:
        name = max(date_counts, key=date_counts.__getitem__)
        # A column with far fewer dates, such as the day on which each store opened, cannot be the time.
        candidates = [other for other, count in date_counts.items() if 2 * count > date_counts[name]]
        if len(candidates) > 1 and not allow_ambiguous:
            raise SeqlabError(f"{columns.name} has dates in {' and '.join(candidates)}. Name one in data.time.")
        if any(":" in cell for cell in columns.get_cells(name).distinct):
            return [name]
        if not clock_names and "hour" in parts and 2 * date_counts[name] < len(columns.lines):
            return [name, parts["hour"]]
        return [name, *clock_names[:1]]
    if "year" in parts:
        if "week" in parts and "day" not in parts:
            return [parts["year"], parts["week"]]
        if "quarter" in parts and "month" not in parts:
            return [parts["year"], parts["quarter"]]
        return [parts[part] for part in takewhile(parts.__contains__, _PARTS)]
    for name in filter(TIME_NAME.fullmatch, columns.numbers):
        values = columns.numbers[name]
        # A duration may be called "time" and a day of the month "day", but neither is monotonic.
        is_cyclic = _CYCLIC_NAME.fullmatch(name) and len(np.unique(values)) < 0.9 * len(values)
        if _is_mostly_monotonic(values[np.isfinite(values)]) and not is_cyclic:
            return [name]
    if clock_names:
        return clock_names[:1]
    for name, values in columns.numbers.items():
        is_day = 19e6 < values[0] < 21e6 and np.ptp(values) and _parse_digits(values, "%Y%m%d").notna().all()
        if is_day or _is_milliseconds(values):
            return [name]
    return []


def parse_times(columns: Columns, names: Sequence[str], day_first: bool | None, time_type: TimeType | None) -> Times:
    """Parse the time columns `names`. `time_type` says how to read one column of numbers, or None to infer it."""
    for name in names:
        _convert_month_names(columns, name)
        columns.check_numbers(name)
    if names[0] in columns.date_names:
        times = _parse_text(columns, names, day_first)
    elif not all(name in columns.numbers for name in names):
        raise SeqlabError(f"data.time: {', '.join(names)} of {columns.name} holds text. Write dates as 2024-01-31.")
    elif len(names) > 1:
        times = Times(list(names), _parse_parts(columns, names))
    elif time_type == "steps":
        times = Times(list(names), pd.Index(columns.numbers[names[0]]))
    else:
        times = Times(list(names), _parse_numbers(columns.numbers[names[0]], names[0], time_type == "dates"))
    if times.values.hasnans:
        row = int(times.values.isna().argmax())
        text = " ".join(columns.get_cell(name, row) for name in names)
        advice = "Correct it, name another column with data.time=NAME, or use the row order with data.time=[]."
        if names[0] in columns.numbers and isinstance(times.values, pd.DatetimeIndex) and len(names) == 1:
            advice += " If the numbers count steps, set data.time_type=steps."
        raise SeqlabError(
            f"{columns.name}, line {columns.lines[row]}: {text!r} is not a valid time in {', '.join(names)}. {advice}"
        )
    if isinstance(times.values, pd.DatetimeIndex):
        # A spreadsheet that adds 1/24 to each time accumulates rounding errors, as in 10:59:59.999.
        rounded = times.values.round("s")
        if rounded.min() < rounded.max() and abs(rounded - times.values).max() <= _ROUNDING_TOLERANCE:
            times.values = rounded
    return times


def _convert_month_names(columns: Columns, name: str) -> bool:
    """If the column `name` holds month names with no day or year, convert them to numbers and return True."""
    if name not in columns.date_names:
        return False
    indices, distinct = columns.get_cells(name)
    if re.search(r"\d", "".join(distinct)):
        return False
    months = pd.to_datetime([cell[:3] for cell in distinct], format="%b", errors="coerce").month
    columns.numbers[name] = months.to_numpy(float)[indices]
    columns.date_names.remove(name)
    return True


def _is_mostly_monotonic(values: NDArray[np.float64]) -> bool:
    changes = np.diff(values)
    return len(changes) > 0 and bool(max((changes >= 0).mean(), (changes <= 0).mean()) > 0.9)


def _is_milliseconds(values: NDArray[np.float64]) -> bool:
    """Return whether `values` are whole minutes in milliseconds since 1970, as pandas writes dates to JSON."""
    if values[0] % 60_000:
        return False
    return bool(1e10 < np.abs(values).max() < 5e12 and np.ptp(values) and not (values % 60_000).any())


def _parse_digits(values: NDArray[np.float64], date_format: str, suffix: str = "") -> pd.DatetimeIndex:
    indices, distinct = pd.factorize(values, use_na_sentinel=False)
    return pd.to_datetime([f"{value:.0f}{suffix}" for value in distinct], format=date_format, errors="coerce")[indices]


def _parse_weeks(codes: NDArray[np.float64]) -> pd.DatetimeIndex:
    """Return the Monday of each ISO week in `codes`, such as 202152, or NaT if the year has no such week."""
    january_4 = _parse_digits(codes // 100, "%Y%m%d", "0104")  # It is always in week 1.
    mondays = january_4 + pd.to_timedelta(7 * (codes % 100 - 1) - january_4.day_of_week, "D")
    return mondays.where((mondays + pd.Timedelta(days=3)).year == january_4.year)


def _parse_parts(columns: Columns, names: Sequence[str]) -> pd.DatetimeIndex:
    """Combine a year with a week, with a quarter, or with the month, day, hour, minute and second in that order."""
    values = [columns.numbers[name] for name in names]
    if len(names) == 2 and _WEEK_NAME.search(names[1]):
        return _parse_weeks(100 * values[0] + values[1])
    parts = {"day": 1, **dict(zip(_PARTS, values, strict=False))}
    if names[-1].casefold() == "quarter":
        parts["month"] = 3 * values[-1] - 2
    return pd.DatetimeIndex(pd.to_datetime(pd.DataFrame(parts), errors="coerce"))


def _parse_numbers(values: NDArray[np.float64], name: str, require_dates: bool) -> pd.Index:
    """Return `values` as dates if they spell dates or `name` gives their epoch, and otherwise unchanged."""
    if np.isnan(values).all():
        return pd.Index(values)
    median = np.nanmedian(values)
    is_integer = not np.nansum(values % 1)
    if is_integer and (name.casefold() == "year" or (require_dates and 1000 <= median < 3000)):
        return _parse_digits(values, "%Y")
    digits = f"{median:.0f}"
    if is_integer and digits.startswith(("19", "20")) and len(digits) in _DIGIT_FORMATS:
        dates = _parse_digits(values, _DIGIT_FORMATS[len(digits)])
        if len(digits) == 6:
            weeks = _parse_weeks(values)
            if _WEEK_NAME.search(name) or (dates.notna().mean() < 0.5 and weeks.year.nunique() > 1):
                dates = weeks
        if dates.notna().mean() > 0.9:  # The caller reports the first invalid one.
            return dates
    if _is_milliseconds(values):
        return pd.to_datetime(values, unit="ms")
    for low, high, names, arguments in _EPOCHS:
        is_in_range = low <= np.nanmin(values) and np.nanmax(values) < high
        if is_in_range and (require_dates or re.search(names, name, re.IGNORECASE)):
            dates = pd.to_datetime(values, **arguments)
            return dates.round("s") if arguments["unit"] == "D" else dates
    if require_dates:
        raise SeqlabError(f"data.time_type=dates, but numbers such as {median:g} in the column {name!r} are no dates.")
    return pd.Index(values)


def _parse_text(columns: Columns, names: Sequence[str], day_first: bool | None) -> Times:
    """Parse each distinct text once. In a long file, a date occurs once for every series."""
    indices, distinct = columns.get_cells(names[0])
    if len(names) > 1 and names[1] in columns.date_names:
        clock_indices, clocks = columns.get_cells(names[1])
        indices, pairs = pd.factorize(indices * len(clocks) + clock_indices)
        distinct = [f"{distinct[pair // len(clocks)]} {clocks[pair % len(clocks)]}" for pair in pairs.tolist()]
    text = pd.Series(distinct, dtype="str")
    example = distinct[len(distinct) // 2]
    first_lines = columns.lines[np.unique(indices, return_index=True)[1]]
    is_clock = bool(_CLOCK.match(example))
    if is_clock:
        text = "1970-01-01 " + text
    for period, get_first_day in _PERIODS.items():
        if re.match(period, example, re.IGNORECASE):
            text = text.str.replace(period, get_first_day, case=False, regex=True)
    without_offsets = text.str.replace(_UTC_OFFSET, r"\1", regex=True)
    has_offset = (without_offsets != text).to_numpy()
    dates = _parse_dates(without_offsets, day_first, columns.name, first_lines)

    times = Times(list(names), dates[indices], is_clock=is_clock)
    if dates.hasnans:
        return times
    if len(names) > 1 and names[1] in columns.numbers:
        times.values += pd.to_timedelta(columns.numbers[names[1]], "h")
    if is_clock:
        times.values = _unwrap_midnight(times.values)
    if has_offset.any():
        if not has_offset.all():
            index = has_offset.argmin()
            raise SeqlabError(
                f"{columns.name}, line {first_lines[index]}: {distinct[index]!r} has no UTC offset, but line "
                f"{first_lines[has_offset.argmax()]} has one. Give an offset in every row of data.time, or in none."
            )
        offset_indices, offsets = text.str.replace(f".*{_UTC_OFFSET}", r"\2", regex=True).factorize()
        _convert_to_one_zone(times, offsets.tolist(), offset_indices[indices])
    return times


def _parse_dates(text: pd.Series, day_first: bool | None, source: str, lines: NDArray[np.int64]) -> pd.DatetimeIndex:
    """If `day_first` is None, use the order that gives more valid dates or, failing that, far more even spacing."""
    if day_first is not None or text.str.match(r"\d{4}").all():
        return _parse_in_order(text, bool(day_first))
    as_month_first, as_day_first = _parse_in_order(text, False), _parse_in_order(text, True)
    if as_month_first.equals(as_day_first) or as_month_first.hasnans or as_day_first.hasnans:
        return max(as_month_first, as_day_first, key=lambda dates: dates.notna().sum())
    sparser, denser = sorted([as_month_first, as_day_first], key=_compute_density)
    if _compute_density(denser) > 2 * _compute_density(sparser):
        return denser
    index = int((as_month_first != as_day_first).argmax())
    if re.match(r"\d\d?\.\d", text[index]):
        return as_day_first  # Dates with dots are written day first.
    raise SeqlabError(
        f"{source}, line {lines[index]}: {text[index]!r} may be {as_day_first[index]:%d %B} or "
        f"{as_month_first[index]:%d %B}, and no other row decides. Set data.day_first=true or data.day_first=false."
    )


def _compute_density(dates: pd.DatetimeIndex) -> float:
    """Return the fraction of the steps between the first and the last of `dates` that occur."""
    steps = np.diff(np.unique(dates.asi8))
    return float(np.median(steps) * len(steps) / steps.sum()) if len(steps) else 1.0


def _parse_in_order(text: pd.Series, day_first: bool) -> pd.DatetimeIndex:
    """Parse with explicit formats. Otherwise pandas would swap day and month wherever one does not fit."""
    dates = pd.Series(pd.NaT, text.index, "datetime64[us]")
    for _ in range(_MAX_FORMATS):  # Formats can be mixed: a spreadsheet may omit the time at midnight.
        unparsed = text[dates.isna()]
        sample = unparsed.iloc[:: len(unparsed) // 20 + 1]
        date_format = next(filter(None, (_infer_format(cell, day_first) for cell in sample)), None)
        if date_format is None:
            break
        parsed = pd.to_datetime(unparsed, format=date_format, errors="coerce").dt.as_unit("us")
        if "%y" in date_format:
            parsed = _assign_century(parsed)
        dates = dates.fillna(parsed)
    return pd.DatetimeIndex(dates)


def _assign_century(dates: pd.Series) -> pd.Series:
    """pandas reads the years 69 to 68 as 1969 to 2068. Begin the century after the years that never occur instead."""
    years = np.unique(dates.dt.year.dropna())
    if len(years) < 2 or np.diff(years).max() <= years[0] + 100 - years[-1]:
        return dates
    return dates.mask(dates.dt.year > years[np.diff(years).argmax()], dates - pd.DateOffset(years=100))


def _infer_format(cell: str, day_first: bool) -> str | None:
    """Return the strptime format of `cell`, or None if it has none with that order of day and month."""
    day_first = day_first and not re.match(r"\d{4}", cell)  # After a year, the month comes first.
    with_century = _SHORT_YEAR.sub(r"\g<1>20\2", cell)
    month = re.fullmatch(r"([A-Za-z]+|\d\d?)([-/ ])\d{4}", with_century)
    if month:  # pandas infers no format for a month with no day.
        month_text, separator = month.groups()
        month_format = "%b" if len(month_text) == 3 else "%B"
        if month_text.isdigit():
            month_format = "%m"
        date_format = f"{month_format}{separator}%Y"
    else:
        # Nor does it for 12 AM and most afternoon times.
        in_morning = re.sub(r" \d\d?(:\d\d(?::\d\d)? ?)[AP]M$", r" 09\1AM", with_century, flags=re.IGNORECASE)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns if the order differs from `dayfirst`, which is checked below.
            date_format = guess_datetime_format(in_morning, dayfirst=day_first)
    if date_format is None or "%z" in date_format.lower():
        return None
    day_index, month_index = date_format.find("%d"), date_format.find("%m")
    if min(day_index, month_index) >= 0 and (day_index < month_index) != day_first:
        return None
    return date_format if with_century == cell else date_format.replace("%Y", "%y")


def _unwrap_midnight(clock: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Start a new day at each midnight, if the times of day in `clock` are otherwise in order."""
    midnight = clock.min().normalize()
    seconds = np.unwrap((clock - midnight).total_seconds(), period=86_400)
    if not _is_mostly_monotonic(seconds):
        return clock
    return midnight + pd.to_timedelta((seconds - seconds.min() // 86_400 * 86_400).round(6), "s")


def _convert_to_one_zone(times: Times, offsets: list[str], offset_indices: NDArray[np.int64]) -> None:
    """Convert `times` to the latest row's UTC offset. Data that follows the local clock, as office hours do, keeps it."""
    zones = [pd.Timestamp(f"2000-01-01 00:00{offset.replace('UTC', 'Z')}").tz for offset in offsets]
    seconds = np.array([zone.utcoffset(None).total_seconds() for zone in zones])[offset_indices]
    latest_row = int(times.values.argmax())
    shifts = seconds - seconds[latest_row]
    shifted = times.values - pd.to_timedelta(shifts, "s").as_unit("s")
    local_count = (times.values - times.values.normalize()).nunique()  # The number of distinct times of day.
    shifted_count = (shifted - shifted.normalize()).nunique()
    if local_count > 1 and local_count >= shifted_count:
        times.values = shifted
        times.clock_shifts = shifts
    times.values = times.values.tz_localize(zones[offset_indices[latest_row]])

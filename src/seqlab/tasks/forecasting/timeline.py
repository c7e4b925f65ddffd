"""The evenly spaced time steps of a series, and the calendar features that are computed from them."""

__lazy_modules__ = ["holidays"]

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import holidays
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.frequencies import to_offset

from seqlab.errors import SeqlabError

DAY = pd.Timedelta(days=1)
WEEK = 7 * DAY
MONTHS_SUFFIX = " months"  # Of a frequency that keeps one day of the month, such as "3 months".

Cycle = Literal["hour", "weekday", "month"]
_PHASES: dict[Cycle, Callable[[pd.DatetimeIndex], pd.Index]] = {
    "hour": lambda steps: (steps.hour + steps.minute / 60) / 24,
    "weekday": lambda steps: steps.day_of_week / 7,
    "month": lambda steps: steps.month / 12,
}


@dataclass
class Timeline:
    steps: pd.Index  # Dates or numbers, evenly spaced, including those with no data.
    frequency: str  # A pandas alias such as "h" or "MS", a number with `MONTHS_SUFFIX`, or the step as a number.
    slots: list[int] | None = None  # If some hours or days never occur, the seconds of the week that do.
    is_clock: bool = False  # The file has times of day with no date, so the dates in `steps` are arbitrary.

    @property
    def is_dated(self) -> bool:
        return isinstance(self.steps, pd.DatetimeIndex)

    def get_next_steps(self, count: int, last: pd.Timestamp | float | None = None) -> pd.Index:
        """Return the `count` steps that follow `last`, which defaults to the final step."""
        if last is None:
            last = self.steps[-1]
        if not self.is_dated:
            return build_number_range(last, float(self.frequency), count + 1)[1:]
        if self.frequency.endswith(MONTHS_SUFFIX):
            return build_month_range(last, self.frequency, count + 1, self.steps.day.max())[1:]
        offset = parse_frequency(self.frequency)
        if self.slots:
            end = last + WEEK * (count // len(self.slots) + 2)
            return select_slots(pd.date_range(last, end, freq=offset)[1:], self.slots)[:count]
        return pd.date_range(last, periods=count + 1, freq=offset)[1:]

    def format_steps(self, steps: pd.Index) -> pd.Index:
        """Return `steps` for output: as times of day if the file has no dates, and otherwise unchanged."""
        return pd.Index(steps.time) if self.is_clock else steps

    def get_calendar_season(self) -> int:
        """Return the number of steps in a day, a week or a year, whichever is the first to have more than one."""
        if not self.is_dated:
            return 1
        if self.frequency == "B":
            return 5
        if self.slots:
            _, steps_per_day = np.unique(np.array(self.slots) // DAY.total_seconds(), return_counts=True)
            if steps_per_day[0] > 1 and not np.ptp(steps_per_day):
                return int(steps_per_day[0])
            return len(self.slots)
        mean_step = (self.get_next_steps(12)[-1] - self.steps[-1]) / 12
        for period in (DAY, WEEK, 365.25 * DAY):
            step_count = round(period / mean_step)
            if step_count > 1:
                return step_count
        return 1


def parse_frequency(frequency: str) -> pd.DateOffset:
    if frequency.endswith(MONTHS_SUFFIX):
        return pd.DateOffset(months=int(frequency.removesuffix(MONTHS_SUFFIX)))
    return to_offset(frequency)


def is_numeric_frequency(frequency: str) -> bool:
    return bool(re.fullmatch(r"[\d.]+(e[+-]\d+)?", frequency))


def get_slots(times: pd.DatetimeIndex) -> NDArray[np.int64]:
    """Return the second of the week of each of `times`."""
    return np.asarray(((times.day_of_week.astype(np.int64) * 24 + times.hour) * 60 + times.minute) * 60 + times.second)


def select_slots(steps: pd.DatetimeIndex, slots: list[int]) -> pd.DatetimeIndex:
    return steps[np.isin(get_slots(steps), slots)]


def build_number_range(first: float, step: float, count: int) -> pd.Index:
    values = (first + step * np.arange(count)).round(9)
    return pd.Index(values if (values % 1).any() else values.astype(np.int64))


def build_month_range(first: pd.Timestamp, frequency: str, count: int, day: int) -> pd.DatetimeIndex:
    """Return `count` dates on that `day` of the month. `pd.date_range` would stay on the 28th after a February."""
    months = int(frequency.removesuffix(MONTHS_SUFFIX))
    return pd.DatetimeIndex([first + pd.DateOffset(months=months * index, day=int(day)) for index in range(count)])


def compute_calendar_features(
    steps: pd.Index, cycles: Sequence[Cycle], country: str | None, frequency: str = "D"
) -> NDArray[np.float32]:
    """Return (steps, features): a sine and a cosine for each of `cycles`, and a flag for the holidays of `country`."""
    if (cycles or country) and not isinstance(steps, pd.DatetimeIndex):
        raise SeqlabError("data.calendar and data.holidays need dates, and this series has none.")
    features: list[object] = []
    for cycle in cycles:
        phase = _PHASES[cycle](steps)
        features += [np.sin(2 * np.pi * phase), np.cos(2 * np.pi * phase)]
    if country:
        features.append(_contains_holiday(steps, country, frequency))
    return np.array(features, np.float32).reshape(len(features), len(steps)).T


def _contains_holiday(steps: pd.DatetimeIndex, country: str, frequency: str) -> NDArray[np.bool_]:
    """A step runs from its date to the next step, unless it is dated by the end of a month, a quarter or a year."""
    days = steps.tz_localize(None).normalize()
    offset = parse_frequency(frequency)
    first_days = last_days = days
    if re.match(r"\d*B?[MQY]E", frequency):
        first_days = days - offset + DAY
    elif frequency != "B" and days[0] + offset > days[0] + DAY:
        last_days = days + offset - DAY
    country_code, _, subdivision = country.upper().partition("-")
    years = range(first_days.min().year, last_days.max().year + 1)
    try:
        dates = pd.to_datetime(sorted(holidays.country_holidays(country_code, subdivision or None, years=years)))
    except NotImplementedError as error:
        raise SeqlabError(f"data.holidays={country} is not a country code such as US or DE-BY.") from error
    return dates.searchsorted(last_days, "right") > dates.searchsorted(first_days)

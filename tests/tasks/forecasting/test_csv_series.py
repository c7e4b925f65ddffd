"""Reading a series from a CSV file as people save it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.tasks.forecasting.csv_series import CsvSeries
from seqlab.tasks.forecasting.metadata import find_season
from seqlab.tasks.forecasting.reading.numbers import parse_numbers

DATES = pd.date_range("2024-01-25", periods=40)
VALUES = np.random.default_rng(0).normal(0, 2000, (40, 2)).round(2)
DEFAULTS = {name: value for name, value in compose(["data=csv"])["data"].items() if name != "_target_"}


def format_lines(date_format="%Y-%m-%d", format_number="{:.2f}".format, separator=",", header=("day", "Länge", "b")):
    """Return the lines of a CSV file of `DATES` and `VALUES`."""
    rows = [header]
    for date, values in zip(DATES, VALUES, strict=True):
        rows.append([f"{date:{date_format}}", *map(format_number, values)])
    lines = []
    for row in rows:
        lines.append(separator.join(f'"{cell}"' if separator in cell else cell for cell in row))
    return lines


def format_european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def read_series(lines, file_encoding="utf-8", **settings):
    Path("a.csv").write_bytes("\r\n".join(lines).encode(file_encoding))
    return CsvSeries(**DEFAULTS | {"path": "a.csv"} | settings).read()


CLEAN_LINES = format_lines()
FILE_VARIANTS = {
    "clean": CLEAN_LINES,
    "newest first": [CLEAN_LINES[0], *CLEAN_LINES[:0:-1]],
    "a title": ["Sales report 2024", "Exported,2024-05-01", "", *CLEAN_LINES],
    "a padded title": ["Report,,", ",,", *CLEAN_LINES],
    "semicolons and decimal commas": format_lines("%d.%m.%Y", format_european, ";"),
    "blank rows": [*CLEAN_LINES[:9], "", ",,", "  ", *CLEAN_LINES[9:], "", ""],
    "tabs": format_lines(separator="\t"),
    "a separator line": ["sep=;", *format_lines(separator=";")],
    "thousands": format_lines(format_number="{:,.2f}".format),
    "money": format_lines(format_number=lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}"),
    "units in cells": format_lines(format_number="{:.2f} kg".format),
    "a row of units": [CLEAN_LINES[0], ",(cm),(kg)", *CLEAN_LINES[1:]],
    "a row of dashes for units": [CLEAN_LINES[0], ",-,-", *CLEAN_LINES[1:]],
    "minus signs": format_lines(format_number=lambda value: f"{value:.2f}".replace("-", "−")),
    "a total and a note": [*CLEAN_LINES, "Total,1,2", "Source: the office"],
    "a row count": [*CLEAN_LINES, "(40 rows)"],
    "comments and rules": [
        "# made by a logger",
        CLEAN_LINES[0],
        "-----,---,---",
        *CLEAN_LINES[1:20],
        "# restarted",
        *CLEAN_LINES[20:],
    ],
    "a trailing separator": [f"{line}," for line in CLEAN_LINES],
    "spaces": [line.replace(",", " , ") for line in CLEAN_LINES],
    "a row twice": [*CLEAN_LINES, CLEAN_LINES[5]],
    "a counter and text": [
        f"{index or 'No'},{line},{'north' if index else 'wind'}" for index, line in enumerate(CLEAN_LINES)
    ],
    **{
        date_format: format_lines(date_format)
        for date_format in ["%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d %b %Y", "%B %d, %Y", "%d-%b-%y"]
    },
    **{
        date_format: format_lines(date_format) for date_format in ["%Y/%m/%d", "%Y-%m-%dT00:00:00", "%m/%d/%Y 12:00 AM"]
    },
    "%Y%m%d": format_lines("%Y%m%d", header=("date", "Länge", "b")),
    "parts": [line.replace('"', "") for line in format_lines("%Y,%m,%d", header=("Year,Month,Day", "Länge", "b"))],
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_variant_of_a_file_gives_the_same_series(variant):
    series = read_series(FILE_VARIANTS[variant])
    assert series.targets == ["Länge", "b"]
    assert series.timeline.frequency == "D"
    assert list(series.timeline.steps) == list(DATES)
    np.testing.assert_array_equal(series.values, VALUES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_column_is_found_in_any_encoding_and_letter_case(encoding):
    series = read_series(CLEAN_LINES, encoding, targets=["LÄNGE"])
    assert series.targets == ["Länge"]
    assert series.inputs == ["b"]
    assert series.time_name == "day"


@given(st.floats(-1e9, 1e9), st.sampled_from(["{:.3f}", "{:,.3f}", "{:_.3f}", "{:.6e}"]), st.sampled_from(".,"))
def test_any_number_is_read_back(value, number_format, mark):
    text = number_format.format(value)
    cell = text.replace("_", "\xa0").translate(str.maketrans(".,", ",." if mark == "," else ".,"))
    column, _ = parse_numbers([[cell]], mark, frozenset())
    assert column[0] == float(text.replace(",", ""))


@pytest.mark.parametrize(
    ("lines", "values"),
    [
        (["value", "1,5", "2,25", "3", "0,5"], [1.5, 2.25, 3, 0.5]),
        (["7", "NA", "5", "9"], [7, np.nan, 5, 9]),
        (["t,v", "0.0,4", "0.5,7", "1.5,5", "2.0,1"], [4, 7, np.nan, 5, 1]),
        ([",0", "0,4.5", "1,7.5", "2,5.5"], [4.5, 7.5, 5.5]),
    ],
)
def test_a_file_with_no_dates_is_read_by_row_or_step_number(lines, values):
    np.testing.assert_array_equal(read_series(lines).values, np.array(values)[:, None])


@pytest.mark.parametrize(
    ("dates", "date_format", "frequency", "season"),
    [
        (pd.date_range("2020-01", periods=30, freq="MS"), "%d/%m/%Y", "MS", 12),
        (pd.date_range("2020-01", periods=30, freq="MS"), "%b %Y", "MS", 12),
        (pd.date_range("2020-01", periods=30, freq="MS"), "%Y-%m", "MS", 12),
        (pd.date_range("2020-01", periods=30, freq="QE"), "%Y-%m-%d", "3ME", 4),
        (pd.date_range("2020-01-15", periods=30, freq=pd.DateOffset(months=1)), "%Y-%m-%d", "1 months", 12),
        (pd.date_range("1990", periods=30, freq="YS"), "%Y", "12MS", 1),
        (pd.date_range("2020-01", periods=30, freq="B"), "%Y-%m-%d", "B", 5),
        (pd.date_range("2020-01", periods=30, freq="W"), "%Y-%m-%d", "7D", 52),
        (pd.date_range("2020-01-13", periods=99, freq="15min"), "%m/%d/%Y %I:%M %p", "15min", 96),
        (pd.date_range("2020-03-28", periods=60, freq="h", tz="Europe/Berlin"), "%Y-%m-%dT%H:%M:%S%z", "h", 24),
    ],
)
def test_the_frequency_gives_the_season_and_the_next_steps(dates, date_format, frequency, season):
    header = "year,v" if date_format == "%Y" else "date,v"
    timeline = read_series(
        [header, *(f"{date:{date_format}},{index % 7}" for index, date in enumerate(dates[:-3]))]
    ).timeline
    assert timeline.frequency == frequency
    assert timeline.get_calendar_season() == season
    assert [*timeline.steps, *timeline.get_next_steps(3)] == list(dates)


@pytest.mark.parametrize(
    ("header", "date_format", "frequency"),
    [
        ("period", "{0.year} Q{0.quarter}", "QS"),
        ("period", "Q{0.quarter} {0.year}", "QS"),
        ("Year,Quarter", "{0.year},{0.quarter}", "QS"),
        ("period", "{0:%YM%m}", "MS"),
        ("month", "{0:%Y%m}", "MS"),
        ("Year,Month", "{0:%Y,%B}", "MS"),
        ("week", "{0:%G-W%V}", "W-MON"),
        ("日期", "{0.year}年{0.month}月{0.day}日", "D"),
        ("Datum", "{0:%d.%m.%Y}", "D"),
        ("unix", "{0.value}", "h"),
    ],
)
def test_periods_are_sorted_by_time(header, date_format, frequency):
    dates = pd.date_range("2021-01-01", periods=10, freq=frequency)
    cells = [date_format.format(date).removesuffix("000000") for date in dates]
    series = read_series([f"{header},v", *[f"{cell},{index**2}" for index, cell in enumerate(cells)][::-1]])
    assert list(series.timeline.steps) == list(dates)
    assert series.values.flatten().tolist() == [index**2 for index in range(10)]


def test_a_clear_season_in_the_data_overrides_the_calendar():
    noise, pattern = np.random.default_rng(0).normal(size=(2, 600, 1))
    trend = np.arange(600)[:, None]
    assert find_season(np.tile(pattern[:10], (60, 1)) + 0.1 * noise + trend, calendar_season=7, max_season=96) == 10


def test_data_with_no_season_keeps_that_of_the_calendar():
    noise = np.random.default_rng(0).normal(size=(600, 1))
    assert find_season(noise.cumsum(axis=0), calendar_season=7, max_season=96) == 7
    assert find_season(noise, calendar_season=1, max_season=96) == 1


def test_a_missing_code_matches_by_value_not_by_spelling():
    series = read_series([*CLEAN_LINES[:9], "2024-02-02,-999.00,-999", *CLEAN_LINES[10:]], missing=[-999])
    assert series.audit["empty_cells"] == 2


def test_gaps_and_empty_cells_are_counted():
    series = read_series([*CLEAN_LINES[:5], *CLEAN_LINES[6:9], "2024-02-02,,#N/A", *CLEAN_LINES[10:], CLEAN_LINES[-1]])
    assert series.audit["missing_steps"] == 1
    assert series.audit["empty_cells"] == 2
    assert series.audit["repeated_rows"] == 1
    assert np.isnan(series.values).all(axis=1).nonzero()[0].tolist() == [4, 8]


@pytest.mark.parametrize(
    ("lines", "message", "remedy"),
    [
        ([*CLEAN_LINES, "2024-01-26,1,2"], r"lines 3 and 42.*data\.repeated", {"repeated": "mean"}),
        (
            ["d,v", *(f"01/{index:02}/2024,{index % 3}" for index in range(1, 13))],
            r"line 3: '01/02/2024'.*data\.day_first",
            {"day_first": True},
        ),
        (["a;b", "1,234;5,100", "2,500;1,000", "1,750;3,250"], r"line 2: '1,234'.*data\.decimal", {"decimal": "comma"}),
        (
            [*CLEAN_LINES[:7], "2024-01-31,broken,2", *CLEAN_LINES[8:]],
            r"line 8: 'broken'.*data\.missing",
            {"missing": ["broken"]},
        ),
        ([*CLEAN_LINES[:7], "2024-01-31 07:13,1,2", *CLEAN_LINES[8:]], r"line 8.*data\.frequency", {"frequency": "D"}),
        ([*CLEAN_LINES[:7], "2024-31-31,1,2", *CLEAN_LINES[8:]], r"line 8: '2024-31-31'.*data\.time", {"time": []}),
        ([*CLEAN_LINES[:7], "2204-01-31,1,2", *CLEAN_LINES[8:]], "longest gap ends at 2204-01-31", {"time": []}),
        (["No,wind", "1,a", "2,b", "3,c"], r"'No' is a row counter.*data\.targets", {"targets": ["no"]}),
    ],
)
def test_a_conflict_or_an_ambiguity_names_its_row_and_setting(lines, message, remedy):
    with pytest.raises(SeqlabError, match=message):
        read_series(lines)
    assert len(read_series(lines, **remedy).values) >= 3


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        ([], {}, "no column of numbers"),
        (CLEAN_LINES[:1], {}, "no column of numbers"),
        (CLEAN_LINES, {"targets": ["Lange"]}, "no column 'Lange'"),
        (CLEAN_LINES, {"targets": ["day"]}, "which is the time"),
        (CLEAN_LINES, {"frequency": "often"}, "not a step"),
        ([*CLEAN_LINES[:7], "2024-01-31,1,234.5,2", *CLEAN_LINES[8:]], {}, "line 8, has 4 cell"),
        (["t,v", "1,0", "2,950 kW", "3,1 MW"], {}, "line 4.*mixes kW and MW"),
        (["t,v", "1,950", "2,990", "3,1.20K"], {}, "line 4.*mixes plain numbers and K"),
    ],
)
def test_the_error_for_an_invalid_file_names_its_cause(lines, settings, message):
    with pytest.raises(SeqlabError, match=message):
        read_series(lines, **settings)


MONTHS = pd.date_range("1950", "2019-12", freq="MS")
MINUTES = pd.date_range("1970-01-01 22:00", periods=3000, freq="min")
ALL_HOURS = pd.date_range("2020", "2020-03-02 09:00", freq="h")
HOURS = ALL_HOURS[(ALL_HOURS.day_of_week < 5) & (ALL_HOURS.hour >= 9) & (ALL_HOURS.hour < 18)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("header", "cells", "steps"),
    [
        ("交易日", DATES.strftime("%Y%m%d"), DATES),
        ("step", range(20_000, 20_040), range(20_000, 20_040)),
        ("date", range(45_316, 45_356), DATES),
        ("date", MONTHS.strftime("%m/%d/%y"), MONTHS),
        ("time", MINUTES.strftime("%H:%M"), MINUTES),
        ("time", HOURS, HOURS),
        ("time", HOURS[-101:], HOURS[-101:]),
    ],
)
def test_inferred_times_keep_each_value_at_its_step(header, cells, steps, order):
    rows = [f"{cell},{index * index},412" for index, cell in enumerate(cells)][:-1]
    series = read_series([f"{header},v,height", *rows[::order]])
    assert [*series.timeline.steps, *series.timeline.get_next_steps(1)] == list(steps)
    assert series.values.tolist() == [[index * index] for index in range(len(rows))]
    assert series.audit["left_out"] == {"height": "constant"}

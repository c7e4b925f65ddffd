"""Layouts, types, decimal marks and times are decided from the whole file, or an error names the line and setting."""

import json
from datetime import date, datetime, time
from pathlib import Path

import holidays
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.tasks.forecasting.csv_series import CsvSeries
from seqlab.tasks.forecasting.metadata import find_season
from seqlab.tasks.forecasting.timeline import compute_calendar_features

from helpers import get_csv_overrides

DAYS = pd.date_range("2018-01-01", periods=600)
DEFAULTS = {name: value for name, value in compose(["data=csv"])["data"].items() if name != "_target_"}


def build_data(content, name="a.csv", **overrides):
    """Write `content`, a frame or a list of lines, to the file `name`, and return a data module that reads it."""
    if isinstance(content, pd.DataFrame):
        content.to_csv(name, index=False)
    elif content is not None:
        Path(name).write_text("\n".join(content) + "\n")
    return CsvSeries(**DEFAULTS | {"path": name} | overrides)


def read_series(content, name="a.csv", **overrides):
    return build_data(content, name, **overrides).read()


def build_stores(levels, day_count=300):
    rng = np.random.default_rng(0)
    stores = []
    for name, level in levels.items():
        units = (level * rng.uniform(0.8, 1.2, day_count)).round(2)
        stores.append(pd.DataFrame({"store": name, "date": DAYS[:day_count], "units": units}))
    return pd.concat(stores, ignore_index=True)


def build_wide(step_names):
    rows = [[f"S{number:02}", *(100 * number + np.arange(len(step_names)))] for number in range(1, 31)]
    return pd.DataFrame(rows, columns=["id", *step_names])


@pytest.mark.parametrize(
    ("step_names", "next_step"),
    [
        ([f"V{number}" for number in range(1, 25)], 25),
        (DAYS[:24].strftime("%Y-%m-%d"), DAYS[24]),
        (pd.date_range("2018", periods=24, freq="MS").strftime("%b %Y"), pd.Timestamp("2020")),
        (range(1990, 2014), 2014),
    ],
)
def test_a_series_in_each_row_requires_the_wide_layout(step_names, next_step):
    frame = build_wide(step_names)
    with pytest.raises(SeqlabError, match=r"data\.layout=wide"):
        read_series(frame)
    series = read_series(frame, layout="wide")
    assert series.names == list(frame.id)
    assert series.targets == ["value"]
    np.testing.assert_array_equal(series.values.reshape(30, 24), frame.iloc[:, 1:])
    assert series.timeline.get_next_steps(1)[0] == next_step


RAGGED_WIDE_LINES = ["V1,kind,V2,V3,V4,V5", "H1,x,1,5,,2", "H2,x,7,9,,", "H3,y,,4,8,"]


def test_wide_series_may_differ_in_length():
    series = read_series(RAGGED_WIDE_LINES, layout="wide")
    assert series.names == ["H1", "H2", "H3"]
    np.testing.assert_array_equal(series.values[:, 0], [1, 5, np.nan, 2, 7, 9, 4, 8])
    assert series.timeline.steps.tolist() == [2, 3, 4, 5, 2, 3, 3, 4]


def test_an_attribute_of_a_wide_series_is_left_out_and_cannot_be_selected():
    assert read_series(RAGGED_WIDE_LINES, layout="wide").audit["left_out"] == {"kind": "no step of the wide layout"}
    with pytest.raises(SeqlabError, match=r"data\.future names 'kind', which is no step"):
        read_series(RAGGED_WIDE_LINES, layout="wide", future="kind")


def test_a_differently_named_column_between_wide_steps_is_an_error():
    header, *rows = RAGGED_WIDE_LINES
    with pytest.raises(SeqlabError, match=r"'W3' of a\.csv is between the steps"):
        read_series([header.replace("V3", "W3"), *rows], layout="wide")


def test_the_first_row_of_a_wide_file_with_no_header_is_not_dropped():
    with pytest.raises(SeqlabError, match=r"line 1: data\.layout=wide requires a header"):
        read_series(["a,5,3,8", "b,1,9,2", "c,4,4,7"], layout="wide")


def test_numbered_columns_are_targets_with_a_time_column_or_the_long_layout():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 15))).add_prefix("sensor_")
    assert len(read_series(frame.assign(date=DAYS[:40])).targets) == 15
    assert len(read_series(frame, layout="long").targets) == 15


def test_a_monash_file_gets_an_error_that_names_the_layout():
    with pytest.raises(SeqlabError, match=r"Monash.*data\.layout=wide"):
        read_series(["@attribute series_name string", "@data", "T1:1,2,3", "T2:4,5,6"], "a.tsf")


@pytest.mark.slow
def test_a_model_of_a_wide_file_forecasts_each_row():
    build_wide([f"V{number}" for number in range(1, 61)]).to_csv("a.csv", index=False)
    forecast = seqlab.train(get_csv_overrides("data.layout=wide", model="linear")).forecast("a.csv")
    assert forecast.xs(61, level="time")["value"].tolist() == pytest.approx(100 * np.arange(1, 31) + 60, abs=0.01)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_counter_that_restarts_for_each_series_is_no_target(is_shuffled):
    frame = build_stores({"a": 10, "b": 10}).assign(time_idx=[*range(300)] * 2).drop([17, 450])
    series = read_series(frame.sample(frac=1, random_state=0) if is_shuffled else frame)
    assert series.targets == ["units"]
    assert series.audit["left_out"] == {"time_idx": "a row counter"}


def test_a_missing_code_is_compared_with_its_own_series():
    frame = build_stores({"a": 12, "b": 900})
    frame.loc[280, "units"] = -999
    data = build_data(frame)
    data.load()
    with pytest.raises(SeqlabError, match=r"line 282.*holds -999.*data\.missing=\[-999\]"):
        data.validate_for_training()
    with pytest.raises(SeqlabError, match="holds -999"):  # As `evaluate` and `forecast` read a file.
        data.read(trained=data.windows.metadata)
    assert read_series(frame, missing=[-999]).audit["empty_cells"] == 1


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_late_number_that_may_have_a_thousands_separator_is_an_error(separator):
    lines = [f"{day:%F}{separator}{900 + index % 7}" for index, day in enumerate(DAYS)]
    lines = [f"date{separator}units", *lines[:-1], f"{DAYS[-1]:%F}{separator}1.243"]
    with pytest.raises(SeqlabError, match=r"line 601: '1\.243'.*data\.decimal"):
        read_series(lines)
    assert read_series(lines, decimal="comma").values[-1, 0] == 1243


@settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 599), st.sampled_from(".,"))
def test_one_unambiguous_number_in_any_row_decides_the_decimal_mark(row, mark):
    expected = 1000.0 + np.arange(600) ** 2 % 977
    expected[row] = 2.5
    cells = [f"{value:,g}".translate(str.maketrans(".,", ",." if mark == "," else ".,")) for value in expected]
    series = read_series(["date;units", *(f"{day:%F};{cell}" for day, cell in zip(DAYS, cells, strict=True))])
    np.testing.assert_array_equal(series.values[:, 0], expected)


@pytest.mark.parametrize("names", [("NA", "EU"), ("# 1", "# 2", "b"), ("b", "## 2"), ("a", "Total"), ("-", "x")])
def test_a_series_keeps_its_rows_whatever_its_name(names):
    frame = build_stores(dict.fromkeys(names, 10))
    series = read_series(frame)
    assert series.names == sorted(names)
    np.testing.assert_array_equal(series.values[:, 0], frame.sort_values(["store", "date"]).units)


def test_a_last_series_named_total_is_no_footer_in_a_file_with_no_dates():
    lines = [f"{name},{step},{step * step}" for name in ("a", "Total") for step in range(30)]
    assert len(read_series(["store,t,v", *lines]).values) == 60


def test_a_field_that_begins_late_is_a_target():
    records = []
    for index, hour in enumerate(pd.date_range("2020", periods=1200, freq="h")):
        records.append({"time": str(hour), "a": index % 7} | ({"b": index % 5} if index >= 1100 else {}))
    series = read_series(list(map(json.dumps, records)), "a.jsonl")
    assert series.targets == ["a", "b"]
    assert series.values[-1].tolist() == [1199 % 7, 1199 % 5]


def test_a_column_that_begins_with_words_is_not_left_out_as_text():
    frame = build_stores({"a": 10}, 600).assign(other=["closed"] * 400 + [index**2 for index in range(200)])
    with pytest.raises(SeqlabError, match=r"line 2: 'closed'.*data\.missing"):
        read_series(frame)
    assert read_series(frame, missing=["closed"]).targets == ["units", "other"]


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        (",5", r"line 602: '' is not a valid time.*data\.time"),
        ("tomorrow,5", r"line 602: 'tomorrow' is not a valid time"),
        ("# 2019-08-24,5", r"line 602: '# 2019-08-24' is not a valid time"),
        ("2019-08-24,50%", r"line 602.*mixes plain numbers and %"),
        ("2019-08-24,1200 g", r"line 602.*mixes plain numbers and g"),
        ("2019-08-24 00:00+02:00,5", r"line 2: '2018-01-01' has no UTC offset, but line 602 has one"),
    ],
)
def test_an_unusual_last_row_is_an_error_that_names_its_line(last_line, message):
    with pytest.raises(SeqlabError, match=message):
        read_series(["date,v", *(f"{day:%F},{index % 7}" for index, day in enumerate(DAYS)), last_line])


@pytest.mark.parametrize("first_line", ["2017-12-31,closed,closed", "2O17-12-31,4,5"])
def test_an_unusual_first_row_does_not_become_the_header(first_line):
    lines = [f"{day:%F},{index % 7},{index % 5}" for index, day in enumerate(DAYS[:40])]
    with pytest.raises(SeqlabError, match=r"line 2, has both values and text.*data\.missing"):
        read_series(["date,a,b", first_line, *lines])


def test_a_date_with_the_day_first_is_not_swapped_in_a_file_of_iso_dates():
    cells = [*DAYS[:580].strftime("%F"), *DAYS[580:].strftime("%d/%m/%Y")]
    series = read_series(pd.DataFrame({"date": cells, "v": np.arange(600) % 7}))
    assert list(series.timeline.steps) == list(DAYS)


def test_two_date_columns_require_data_time():
    frame = pd.DataFrame({"shipped": DAYS[3:], "ordered": DAYS[:-3], "v": np.arange(597) % 7})
    with pytest.raises(SeqlabError, match=r"shipped and ordered.*data\.time"):
        read_series(frame)
    assert read_series(frame, time="ordered").timeline.steps[0] == DAYS[0]


def test_merging_repeated_rows_does_not_merge_series():
    frame = build_stores({"a": 10, "b": 1000})
    assert read_series(pd.concat([frame, frame[:1].assign(units=0)]), repeated="mean").names == ["a", "b"]


@pytest.mark.parametrize("has_dates", [False, True])
def test_series_that_share_no_time_are_not_joined(has_dates):
    frame = build_stores({"a": 10, "b": 1000}).assign(date=DAYS)
    frame = frame if has_dates else frame.drop(columns="date")
    with pytest.raises(SeqlabError, match=r"line 302.*data\.series=store.*data\.series=\[\]"):
        read_series(frame)
    assert read_series(frame, series="store").starts.tolist() == [0, 300]
    assert read_series(frame, series=[]).starts.tolist() == [0]


def test_shuffled_step_numbers_are_the_time_and_no_target():
    series = read_series(pd.DataFrame({"t": range(50), "v": np.arange(50) ** 2}).sample(frac=1, random_state=0))
    assert series.values.tolist() == [[step**2] for step in range(50)]


@pytest.mark.parametrize("header", ["year,week", "week", "period"])
def test_week_numbers_follow_the_iso_calendar(header):
    weeks = [day.isocalendar() for day in pd.date_range("2017-01-02", periods=260, freq="7D")]
    separator = "," * header.count(",")
    lines = [f"{week.year}{separator}{week.week:02},{index % 9}" for index, week in enumerate(weeks)]
    series = read_series([f"{header},cases", *lines])
    assert series.targets == ["cases"]
    assert series.audit["missing_steps"] == 0
    assert list(series.timeline.get_next_steps(2).date) == [
        date.fromisocalendar(2021, 52, 1),
        date.fromisocalendar(2022, 1, 1),
    ]
    with pytest.raises(SeqlabError, match=r"line 262: '2021 ?53' is not a valid time"):
        read_series([f"{header},cases", *lines, f"2021{separator}53,1"])


def test_shuffled_steps_and_numeric_ids_keep_their_order_and_spelling():
    stores = ["007", "010", "12"]
    steps = np.tile(np.arange(8), 3)
    frame = pd.DataFrame({"store": np.repeat(stores, 8), "t": steps, "v": steps**2 + np.repeat([0, 1, 2], 8)})
    series = read_series(frame.sample(frac=1, random_state=0))
    assert series.names == stores
    assert series.values.flatten().tolist() == frame.v.tolist()


def test_office_hours_follow_the_local_clock_into_summer_time():
    hours = pd.date_range("2024-02", "2024-05", freq="h", tz="Europe/Berlin")
    hours = hours[(hours.day_of_week < 5) & (hours.hour >= 9) & (hours.hour < 17)]
    series = read_series(pd.DataFrame({"time": hours, "v": np.arange(len(hours)) % 5}))
    assert len(series.timeline.slots) == 40
    assert series.audit["missing_steps"] == 0
    assert series.timeline.get_next_steps(1)[0].hour == 9


def test_time_type_decides_whether_numbers_are_dates():
    frame = pd.DataFrame({"t": range(45_316, 45_356), "v": np.arange(40) % 7})
    assert read_series(frame, time_type="dates").timeline.steps[0] == pd.Timestamp("2024-01-25")
    assert read_series(frame.rename(columns={"t": "date"}), time_type="steps").timeline.steps[0] == 45_316


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (pd.date_range("2010", periods=125, freq="BME"), ["2020-06-30", "2020-07-31"]),
        (pd.date_range("2010", periods=121, freq="BMS"), ["2020-02-03", "2020-03-02"]),
        (
            [pd.Timestamp("2010-01-30") + pd.DateOffset(months=count) for count in range(121)],
            ["2020-02-29", "2020-03-30"],
        ),
        (
            [pd.Timestamp("2010-01-30") + pd.DateOffset(months=count) for count in range(1, 122)],
            ["2020-03-30", "2020-04-30"],
        ),
    ],
)
def test_monthly_dates_keep_their_rule(dates, expected):
    series = read_series(pd.DataFrame({"date": dates, "price": np.arange(len(dates)) % 9}))
    assert series.audit["missing_steps"] == 0
    assert series.timeline.get_calendar_season() == 12
    assert list(series.timeline.get_next_steps(2).strftime("%F")) == expected


def test_workbook_hours_that_were_built_by_addition_are_whole():
    workbook = openpyxl.Workbook()
    serial = 43831.0
    workbook.active.append(["time", "load"])
    for index in range(3000):
        workbook.active.append([serial, index % 24])
        workbook.active.cell(index + 2, 1).number_format = "yyyy-mm-dd hh:mm"
        serial += 1 / 24
    workbook.save("a.xlsx")
    steps = read_series(None, "a.xlsx").timeline.steps
    assert list(steps) == list(pd.date_range(datetime(2020, 1, 1), periods=3000, freq="h"))


@pytest.mark.slow
def test_times_of_day_are_reported_with_no_date():
    minutes = pd.date_range("2024-01-01 22:00", periods=200, freq="min")
    pd.DataFrame({"time": minutes.strftime("%H:%M"), "v": np.arange(200) % 7}).to_csv("a.csv", index=False)
    run = seqlab.train(get_csv_overrides(model="last_value"))
    assert list(run.forecast("a.csv", plot="plot.png").index) == [time(1, 20), time(1, 21), time(1, 22)]
    assert run.result["audit"]["test"]["from"] == pd.read_csv("run/predictions/test.csv").time[0] == "00:40:00"
    with pytest.raises(SeqlabError, match=r"no dates.*data\.calendar"):
        build_data(None, calendar=["weekday"]).load()


def test_the_season_of_a_smooth_series_is_not_a_neighbouring_lag():
    noise = np.random.default_rng(0).normal(0, 0.05, 2000)
    assert find_season((np.sin(2 * np.pi * np.arange(2000) / 24) + noise)[:, None], 1, 48) == 24


def test_the_calendar_features_are_a_sine_a_cosine_and_a_holiday_flag():
    features = compute_calendar_features(pd.date_range("2024-07-03 18:00", periods=3, freq="6h"), ["hour"], "us")
    assert features == pytest.approx(np.array([[-1, 0, 0], [0, 1, 1], [1, 0, 1]]), abs=1e-6)


def test_a_week_is_flagged_for_a_holiday_on_any_of_its_days():
    weeks = pd.date_range("2016-01-03", periods=260, freq="7D")
    us_holidays = holidays.country_holidays("US")
    expected = [any(day in us_holidays for day in pd.date_range(week, periods=7).date) for week in weeks]
    data = build_data(pd.DataFrame({"date": weeks, "v": np.arange(260) % 9}), holidays="US", lookback=1, horizon=1)
    data.load()
    assert sum(expected) == 49
    assert data.collate(np.arange(data.count("train"))).calendar[:, 0, 0].tolist() == expected[: data.count("train")]
    assert compute_calendar_features(weeks, [], "US", "7D")[:, 0].tolist() == expected


@pytest.mark.parametrize("frequency", ["MS", "ME", "BME"])
def test_a_month_is_flagged_for_its_own_holidays(frequency):
    months = pd.date_range("2023", periods=12, freq=frequency)
    flags = compute_calendar_features(months, [], "US", frequency)[:, 0]
    assert months.month[flags == 0].tolist() == [3, 4, 8]


def test_the_hour_feature_follows_the_local_clock_in_training_and_in_the_export():
    hours = pd.date_range("2020-10-10", "2020-10-26 23:00", freq="h", tz="Europe/London")
    frame = pd.DataFrame({"time": hours, "hour_of_day": hours.hour})
    data = build_data(frame, calendar=["hour"], lookback=1, horizon=1)
    data.load()
    data.export(Path())
    exported = build_data(None, calendar=["hour"])
    exported.load_split("test", data.metadata(), Path())
    for module, split in [(data, "train"), (exported, "test")]:
        batch = module.gather(split, np.arange(module.count(split)))
        expected = module.windows.metadata.inverse_transform(batch.future.numpy()).flatten()
        assert batch.calendar[:, 1, 0].tolist() == pytest.approx(np.sin(2 * np.pi * expected / 24), abs=1e-4)

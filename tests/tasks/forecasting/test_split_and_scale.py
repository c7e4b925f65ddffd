"""No default split trains on a tested time, and no standardised score depends on the unit."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.data.record import StoredRun
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment
from seqlab.tasks.forecasting.series import Series, compute_spans, concatenate_ranges
from seqlab.tasks.forecasting.timeline import Timeline

from helpers import get_csv_overrides, load_experiment

DAYS = pd.date_range("2020-01-01", periods=200)
SCALED_METRICS = ("test/mse", "test/mae", "test/mase")


def build_store(name, days=DAYS, level=20):
    noise = np.random.default_rng(list(name.encode())).normal(size=len(days))
    return pd.DataFrame({"store": name, "date": days, "units": (level * (1 + 0.1 * noise)).round(2)})


def write_stores(*stores, name="a.csv"):
    frame = pd.concat(stores, ignore_index=True)
    frame.to_csv(name, index=False)
    return frame


def get_scaled_scores(result):
    return [result["metrics"][metric] for metric in SCALED_METRICS]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300)), min_size=1, max_size=6))
def test_a_split_by_time_orders_the_splits_across_all_series(spans):
    first_steps, lengths = np.array(spans).T
    steps = pd.Index(concatenate_ranges(first_steps, first_steps + lengths))
    series = Series(Timeline(steps, "1"), np.zeros((len(steps), 1)), ["v"], starts=lengths.cumsum() - lengths)
    splits = compute_spans(series, [0.7, 0.1, 0.2], "time")
    train, val, test = (steps[concatenate_ranges(*span)].tolist() for span in splits.values())
    assert len(train + val + test) == len(steps)
    assert max(train, default=-1) < min(val + test, default=np.inf)
    assert max(val, default=-1) < min(test, default=np.inf)


def test_stores_that_close_early_are_named_and_never_tested_at_trained_times():
    write_stores(build_store("open"), build_store("b", DAYS[:130]), build_store("c", DAYS[:130]))
    experiment = load_experiment(get_csv_overrides("data.horizon=null"))
    audit = experiment.data.audit()
    assert audit["train"]["to"] < audit["val"]["from"] < audit["test"]["from"]
    assert experiment.overlap == {"val": {}, "test": {}}
    assert experiment.data.windows.metadata.horizon == 7
    assert "are not scored: b, c." in " ".join(experiment.data.get_score_notes("test"))


def test_a_split_by_series_counts_the_windows_at_trained_times_as_overlap():
    write_stores(build_store("open"), build_store("b", DAYS[:130]), build_store("c", DAYS[:130]))
    # The open store trains up to day 140. Each closed one has 13 validation days and 26 test days before that.
    expected = {"val": {"train_times": 2 * (13 - 2)}, "test": {"train_times": 2 * (26 - 2)}}
    assert load_experiment(get_csv_overrides("data.split_by=series")).overlap == expected


@pytest.mark.slow
def test_a_series_with_no_scale_is_named_and_changes_no_score():
    launched = build_store("launched", level=50)
    launched.loc[:169, "units"] = 0
    write_stores(build_store("a"), build_store("b"), name="established.csv")
    expected = seqlab.train(get_csv_overrides("data.path=established.csv", model="linear", out="established")).result
    new_stores = [build_store("new", DAYS[150:], 1000), build_store("recent", DAYS[137:], 1000)]
    frame = write_stores(build_store("a"), build_store("b"), launched, *new_stores)
    frame.assign(units=1000 * frame.units).to_csv("a.csv", index=False)
    run = seqlab.train(get_csv_overrides(model="linear"))
    for result in (run.result, run.evaluate(), run.evaluate(["data.path=a.csv"])):
        assert get_scaled_scores(result) == pytest.approx(get_scaled_scores(expected), rel=1e-5)
        assert "give a scale: launched, new, recent." in " ".join(result["notes"])
    forecast = run.forecast("a.csv")["units"].groupby("store").mean()
    assert forecast[["launched", "new"]].tolist() == pytest.approx([50_000, 1_000_000], rel=0.2)


def test_targets_that_never_vary_in_training_are_an_error():
    store = build_store("a")
    write_stores(store.assign(units=store.units * (store.index > 150)))
    with pytest.raises(SeqlabError, match=r"data\.targets: units never varies in the training rows"):
        load_experiment(get_csv_overrides())


@pytest.mark.parametrize("first_changes", [(50, 170), (170, 170)])
def test_an_input_that_is_constant_in_training_reaches_the_model_in_no_unit(first_changes):
    batches = []
    for unit in (1, 1000):
        prices = [unit * (3 + (np.arange(200) >= first_change)) for first_change in first_changes]
        write_stores(build_store("a").assign(price=prices[0]), build_store("b").assign(price=prices[1]))
        data = load_experiment(get_csv_overrides("data.future=[price]")).data
        batches.append(data.gather("test", np.arange(data.count("test"))))
    assert_close(batches[0].calendar, batches[1].calendar)


@pytest.mark.slow
def test_another_file_is_scaled_by_its_own_history():
    write_stores(build_store("a"))
    run = seqlab.train(get_csv_overrides("data.season=7", model="last_value"))
    units = write_stores(build_store("other", level=2000), name="b.csv").units.to_numpy()
    errors = np.abs([units[origin : origin + 3] - units[origin - 1] for origin in range(160, 198)])
    deviation, naive_error = units[:140].std(), np.abs(units[7:140] - units[:133]).mean()
    expected = [np.mean((errors / deviation) ** 2), errors.mean() / deviation, errors.mean() / naive_error]
    assert get_scaled_scores(run.evaluate(["data.path=b.csv"])) == pytest.approx(expected, rel=1e-4)


def test_a_nonseasonal_mase_and_a_subsampled_validation_are_noted(monkeypatch):
    monkeypatch.setattr("seqlab.tasks.forecasting.windows._MAX_VALIDATION_WINDOWS", 20)
    write_stores(build_store("a"), build_store("weekly").assign(units=np.arange(200) % 7))
    data = load_experiment(get_csv_overrides("data.season=7")).data
    (mase_note,) = data.get_score_notes("test")
    assert mase_note.startswith("MASE is not seasonal for 1 series")
    assert mase_note.endswith(": weekly.")
    assert data.get_score_notes("val") == [mase_note, "One window in 2 is scored."]


def load_as_stored_run(original, *overrides):
    """Return data that is loaded from a.csv as a half-finished run of format 2 that had the data `original`."""
    original.export(Path())
    data = Experiment(compose(get_csv_overrides(*overrides))).data
    vars(data).update(data.convert_stored_run(StoredRun(2, {}, original.metadata(), Path())))
    data.load()
    return data


@pytest.mark.parametrize("decimal", ["point", "comma"])
def test_a_stored_run_keeps_its_reading_of_an_ambiguous_number(decimal):
    lines = [f"{day:%F};{950 + index % 90:_}".replace("_", ".") for index, day in enumerate(DAYS)]
    Path("a.csv").write_text("\n".join(["date;units", *lines]))
    original = load_experiment(get_csv_overrides(f"data.decimal={decimal}")).data
    np.testing.assert_array_equal(load_as_stored_run(original).windows.series.values, original.windows.series.values)


def test_a_stored_run_keeps_its_series_and_columns():
    write_stores(build_store("a"), build_store("b"))
    original = load_experiment(get_csv_overrides()).data
    write_stores(build_store("# 1"), build_store("a"), build_store("b").assign(late=np.arange(200) % 3))
    data = load_as_stored_run(original)
    assert data.windows.series.names == ["a", "b"]
    assert data.windows.series.columns == ["units"]


@pytest.mark.parametrize("row", [10, 190])
def test_a_stored_run_never_gets_other_values_silently(row):
    frame = write_stores(build_store("a"))
    original = load_experiment(get_csv_overrides()).data
    frame.loc[row, "units"] += 1
    write_stores(frame)
    with pytest.raises(SeqlabError, match="does not give the values and the split that the stored run recorded"):
        load_as_stored_run(original)


@pytest.fixture
def format_2_runs():
    with tarfile.open(Path(__file__).parents[2] / "stored" / "format2.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.mark.slow
@pytest.mark.usefixtures("format_2_runs")
def test_a_stored_run_with_an_unscaled_series_keeps_its_scores_on_its_own_file():
    run = seqlab.load("late_launch")
    actual = run.evaluate(["data.path=late_launch.csv"])
    assert get_scaled_scores(actual) == pytest.approx(get_scaled_scores(run.result), rel=1e-4)


@pytest.mark.usefixtures("format_2_runs")
def test_a_stored_run_that_was_split_by_series_has_overlap_of_unknown_size():
    run = seqlab.load("stores")
    assert run.result["audit"]["split_by"] == "series"
    assert run.result["overlap"] == {"val": {"train_times": None}, "test": {"train_times": None}}
    assert "time range of training was not recorded" in " ".join(run.evaluate()["notes"])


@pytest.mark.usefixtures("format_2_runs")
def test_a_stored_run_that_was_split_by_time_has_no_overlap():
    assert seqlab.load("late_launch").result["overlap"] == {"val": {}, "test": {}}

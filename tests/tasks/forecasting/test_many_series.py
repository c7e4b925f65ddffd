"""Long files with several series, and columns that are known in advance."""

import io
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import seqlab
from seqlab import SeqlabError

from helpers import get_csv_overrides, load_experiment

DAYS = pd.date_range("2020-01-01", periods=200)
OVERLAPPING_SPANS = {"a": slice(0, 200), "b": slice(60, 200), "c": slice(0, 190)}
STAGGERED_SPANS = {"a": slice(0, 200), "b": slice(0, 100), "c": slice(130, 200)}


def write_stores(spans):
    """Write shuffled random walks of very different scales, over these `spans` of `DAYS`. Return them in order."""
    rng = np.random.default_rng(0)
    stores = []
    for index, (name, span) in enumerate(spans.items()):
        units = 10**index * (5 + rng.normal(size=len(DAYS[span])).cumsum())
        stores.append(pd.DataFrame({"store": name, "date": DAYS[span], "units": units}))
    frame = pd.concat(stores, ignore_index=True)
    frame.sample(frac=1, random_state=0).to_csv("a.csv", index=False)
    return frame


def compute_last_value_errors(store, split_by):
    """Return the errors of `last_value` on the test windows of the frame `store`, by metric."""
    units = store.units.to_numpy()
    if split_by == "time":
        train_end, test_start = store.date.searchsorted([DAYS[140], DAYS[160]])
    else:
        train_end, test_start = round(0.7 * len(units)), round(0.8 * len(units))
    errors = np.abs([units[origin : origin + 3] - units[origin - 1] for origin in range(test_start, len(units) - 2)])
    train_units = units[:train_end]
    seasonal_error = np.abs(train_units[7:] - train_units[:-7]).mean()
    return {"mse": (errors / train_units.std()) ** 2, "mae_units": errors, "mase": errors / seasonal_error}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spans", "overrides", "split_by"),
    [(OVERLAPPING_SPANS, [], "time"), (STAGGERED_SPANS, ["data.split_by=series"], "series")],
)
def test_the_scores_and_predictions_of_each_series_equal_a_reference(spans, overrides, split_by):
    frame = write_stores(spans)
    errors = {name: compute_last_value_errors(store, split_by) for name, store in frame.groupby("store")}
    run = seqlab.train(get_csv_overrides("data.season=7", *overrides, model="last_value"))
    assert run.result["audit"]["split_by"] == split_by
    for result in (run.result, run.evaluate(), run.evaluate(["data.path=a.csv"])):
        for metric in ("mse", "mae_units", "mase"):
            expected_by_series = {name: errors[name][metric].mean() for name in spans}
            assert result["by_series"][f"test/{metric}"] == pytest.approx(expected_by_series, rel=1e-5)
            expected = np.concatenate([errors[name][metric] for name in spans]).mean()
            assert result["metrics"][f"test/{metric}"] == pytest.approx(expected, rel=1e-5)
        assert ("train_times" in result["overlap"]["test"]) == (split_by == "series")
        assert result["data_digests"]["test"] == run.result["data_digests"]["test"]
    saved = pd.read_csv("run/predictions/test.csv", parse_dates=["last_seen"])
    saved = saved.merge(frame, left_on=["series", "last_seen"], right_on=["store", "date"])
    assert saved["units forecast"].tolist() == pytest.approx(saved.units.tolist(), rel=1e-3, abs=1e-3)


def test_no_window_or_filled_value_crosses_from_one_series_to_the_next():
    stores = []
    for code, level in [("007", 1), ("7", 1000)]:
        values = level + np.arange(200.0) % 2
        values[0] = np.nan
        stores.append(pd.DataFrame({"code": code, "date": DAYS, "v": values}))
    pd.concat(stores).to_csv("a.csv", index=False)
    data = load_experiment(get_csv_overrides("data.series=code")).data
    batch = data.collate(np.arange(data.count("train")))
    assert data.windows.series.names == ["007", "7"]
    assert batch.series_indices.bincount().tolist() == [140 - 14] * 2
    assert batch.history[[0, 126], 0].flatten().tolist() == [0, 0]


@pytest.fixture(scope="module")
def staggered_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("staggered")
    with chdir(directory):
        write_stores(STAGGERED_SPANS)
        return seqlab.train(get_csv_overrides(model="last_value", out=directory / "run"))


def test_each_known_or_new_series_is_forecast_from_its_own_end(staggered_run, command):
    frame = write_stores(STAGGERED_SPANS)
    history = pd.concat([frame[frame.store != "a"], frame[:50].assign(store="=new", units=frame.units * 1e6)])
    history.to_parquet("b.parquet")
    _, stdout, _ = command("forecast", staggered_run.path, "--input", "b.parquet", "--plot", "plot.png")
    first_forecasts = pd.read_csv(io.StringIO(stdout), parse_dates=["date"]).groupby("store").first()
    last_rows = history.groupby("store").last()
    assert list(first_forecasts.index) == ["'=new", "b", "c"]
    assert list(first_forecasts.date) == list(last_rows.date + pd.Timedelta(days=1))
    assert first_forecasts.units.tolist() == pytest.approx(last_rows.units.tolist(), rel=1e-4)
    assert Path("plot.png").exists()


def test_a_series_shorter_than_the_lookback_gets_a_note_and_no_forecast(staggered_run, command):
    frame = write_stores(STAGGERED_SPANS)
    pd.concat([frame, frame[:3].assign(store="bb")]).to_csv("b.csv", index=False)
    _, stdout, stderr = command("forecast", staggered_run.path, "--input", "b.csv", "--plot", "plot.png")
    assert "get no forecast: bb" in stderr
    assert set(pd.read_csv(io.StringIO(stdout)).store) == {"a", "b", "c"}


def test_a_frame_may_have_the_series_and_the_time_in_its_index(staggered_run):
    frame = write_stores(STAGGERED_SPANS).set_index(["store", "date"])
    assert staggered_run.forecast(frame).loc["b"].index[0] == DAYS[100]


def test_series_that_two_columns_identify_require_data_series():
    frame = write_stores(OVERLAPPING_SPANS)
    pd.concat([frame.assign(item="x"), frame.assign(item="y", units=frame.units + 1)]).to_csv("a.csv", index=False)
    with pytest.raises(SeqlabError, match=r"data\.series"):
        load_experiment(get_csv_overrides())
    series = load_experiment(get_csv_overrides("data.series=[store,item]")).data.windows.series
    assert series.names[:3] == ["a / x", "a / y", "b / x"]


def test_a_model_of_one_series_forecasts_and_scores_several():
    frame = write_stores(OVERLAPPING_SPANS | {"d": slice(197, 200)})
    frame[frame.store == "a"].to_csv("one.csv", index=False)
    run = seqlab.train(get_csv_overrides("data.path=one.csv", model="linear"))
    assert len(run.forecast("a.csv", overrides=["data.series=store"])) == 9
    assert "not trained on 4 series" in " ".join(run.evaluate(["data.path=a.csv", "data.series=store"])["notes"])


def test_a_very_short_series_does_not_change_the_default_split():
    write_stores(OVERLAPPING_SPANS | {"d": slice(197, 200)})
    assert load_experiment(get_csv_overrides()).data.audit()["split_by"] == "time"


def write_offers():
    """Write units that depend on the column `offer`, without the last three. Return the complete frame."""
    offer = np.random.default_rng(0).random(200) < 0.3
    frame = pd.DataFrame({"date": DAYS, "offer": offer.astype(int), "units": 20.0 + 30 * offer + np.arange(200) % 2})
    frame.assign(units=frame.units[:-3]).to_csv("a.csv", index=False)
    return frame


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "model_overrides", "max_error"),
    [
        ("linear", [], 0.05),
        ("transformer", [], 1),
        ("bahdanau", [], 1),
        ("patchtst", ["model.patch=4", "model.stride=2"], 1),
    ],
)
def test_a_future_column_is_used_in_training_evaluation_and_forecasts(model, model_overrides, max_error):
    frame = write_offers()
    overrides = ["data.future=[offer]", "trainer.max_steps=40", "optim.lr=5e-3", *model_overrides]
    run = seqlab.train(get_csv_overrides(*overrides, model=model))
    assert run.result["metrics"]["test/mse_units"] < max_error
    assert run.evaluate()["metrics"]["test/mse"] == pytest.approx(run.result["metrics"]["test/mse"])
    forecast = run.forecast("a.csv")
    assert list(forecast.index) == list(DAYS[-3:])
    assert forecast.units.tolist() == pytest.approx(frame.units[-3:].tolist(), abs=2)
    with pytest.raises(SeqlabError, match="needs offer for 2020-07-18"):
        run.forecast(pd.read_csv("a.csv")[:-1])


def test_a_forecast_begins_after_the_last_row_with_targets():
    write_offers()
    assert seqlab.train(get_csv_overrides(model="last_value")).forecast("a.csv").index[0] == DAYS[-3]

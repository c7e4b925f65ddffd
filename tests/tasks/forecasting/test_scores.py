"""The windows of one series, and the scores that are computed on them."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import seqlab
from seqlab import SeqlabError

from helpers import (
    QUICK,
    generate_waves,
    get_csv_overrides,
    get_eval_batches,
    get_model_overrides,
    have_same_weights,
    load_experiment,
    read_run_json,
    write_series,
)

GAP_OVERRIDES = ["data.lookback=2", "data.horizon=2", "data.split=[20,12,8]"]
SMALL_OVERRIDES = ["data.lookback=2", "data.horizon=1", "data.split=[10,5,5]"]


def test_every_window_counts_once_in_batches_of_unequal_size(monkeypatch):
    monkeypatch.setattr("seqlab.tasks.forecasting.windows._EVAL_BATCH_VALUES", 4 * 8)
    write_series(v=[*[1, -1] * 10, 0, 1, 2, 3, 3 + 6**0.5])
    overrides = get_csv_overrides("data.lookback=1", "data.horizon=1", "data.split=[10,10,5]", model="last_value")
    assert list(map(len, load_experiment(overrides).data.plan_scoring("test"))) == [4, 1]
    result = seqlab.train(overrides).result
    assert result["counts"]["test"] == 5
    assert result["metrics"]["test/mse"] == pytest.approx(2.0)


@pytest.mark.slow
def test_the_test_rows_change_neither_the_scaler_nor_the_weights():
    for out, shift in [("plain", 0), ("shifted", 1000)]:
        columns = generate_waves()
        for values in columns.values():
            values[240:] += shift
        write_series(**columns)
        seqlab.train(get_csv_overrides("trainer.val_check_interval=2", out=out))
    assert seqlab.load("plain").task.series == seqlab.load("shifted").task.series
    assert have_same_weights("plain", "shifted")
    assert have_same_weights("plain", "shifted", "best")
    assert read_run_json("plain")["metrics"]["test/mse"] != read_run_json("shifted")["metrics"]["test/mse"]


def write_series_with_a_constant_column():
    write_series(a=[1, -1] * 5 + [0] * 10, b=[10, -10] * 5 + list(range(0, 50, 5)), c=[0.1] * 20)


@pytest.mark.parametrize(("targets", "scored_count"), [("[b]", 1), ("[a,b,c]", 2)])
def test_errors_are_given_standardised_and_in_the_units_of_the_data(targets, scored_count):
    write_series_with_a_constant_column()  # Only b has errors, and c is not scored.
    result = seqlab.train(get_csv_overrides(*SMALL_OVERRIDES, f"data.targets={targets}", model="last_value")).result
    for name, error in {"mse": 0.25, "mae": 0.5, "mse_units": 25, "mae_units": 5}.items():
        assert result["metrics"][f"test/{name}"] == pytest.approx(error / scored_count)
        assert result["by_step"][f"test/{name}"] == pytest.approx([error / scored_count])


@pytest.mark.parametrize("targets", ["[b]", "[a,b,c]"])
def test_a_constant_column_gives_a_network_a_finite_loss_and_gradient(targets):
    write_series_with_a_constant_column()
    experiment = load_experiment(get_csv_overrides(*SMALL_OVERRIDES, f"data.targets={targets}"))
    task = experiment.build_task()
    for split in ("train", "test"):
        loss = task.loss(experiment.data.gather(split, np.arange(5))).objective
        assert loss.isfinite()
        loss.backward()
    assert torch.nn.utils.get_total_norm([parameter.grad for parameter in task.parameters()]).isfinite()


@pytest.mark.parametrize("has_dates", [True, False])
def test_the_seasonal_baseline_is_exact_on_a_periodic_series(has_dates):
    frame = write_series(v=np.tile(np.random.default_rng(0).normal(size=24), 20))
    frame.to_csv("a.csv", index=has_dates)
    result = seqlab.train(get_csv_overrides("data.lookback=48", "data.horizon=30", model="seasonal")).result
    assert result["metrics"]["test/mse"] == 0
    network_data = load_experiment(get_csv_overrides("data.lookback=48", "data.horizon=30", model="seq2seq")).data
    for split in ("val", "test"):
        assert result["counts"][split] == network_data.count(split)
        assert result["data_digests"][split] == network_data.scored_digest(split)


def write_series_with_gaps():
    """Write the squares of 0 to 39, with two empty cells and one absent row. Return them, with NaN for those three."""
    values = np.arange(40.0) ** 2
    values[[5, 34, 36]] = np.nan
    frame = write_series(v=values)
    frame.drop(frame.index[36]).to_csv("a.csv")
    return values


def test_a_missing_input_is_filled_from_the_past():
    write_series_with_gaps()
    data = load_experiment(get_csv_overrides(*GAP_OVERRIDES)).data
    history = data.collate(np.array([4])).history.numpy()
    assert data.windows.metadata.inverse_transform(history).flatten() == pytest.approx([16, 16], abs=1e-3)


def test_a_missing_target_does_not_affect_the_loss():
    write_series_with_gaps()
    experiment = load_experiment(get_csv_overrides(*GAP_OVERRIDES))
    task = experiment.build_task().eval()
    batch = experiment.data.collate(np.array([2, 4]))
    expected = task.loss(batch).objective
    batch.future[0, 1] += 5
    assert task.loss(batch).objective == expected


def test_a_missing_target_is_not_scored():
    values = write_series_with_gaps()
    run = seqlab.train(get_csv_overrides(*GAP_OVERRIDES, model="last_value"))
    filled = pd.Series(values).ffill()
    errors = np.concatenate([values[origin : origin + 2] - filled[origin - 1] for origin in range(32, 39)])
    assert run.result["metrics"]["test/mse_units"] == pytest.approx(np.nanmean(errors**2), rel=1e-5)
    saved = pd.read_csv("run/predictions/test.csv")
    assert (saved["v actual"] - saved["v forecast"]).tolist() == pytest.approx(errors.tolist(), abs=1e-2, nan_ok=True)


@pytest.mark.parametrize(
    ("split", "first_row", "last_row"), [("train", 12, 209), ("val", 210, 239), ("test", 240, 299)]
)
def test_the_targets_of_a_window_stay_in_its_split(split, first_row, last_row):
    write_series(v=np.arange(300.0) * 2)
    data = load_experiment(get_csv_overrides()).data
    future = torch.cat([batch.future for batch in get_eval_batches(data, split)]).numpy()
    rows = data.windows.metadata.inverse_transform(future).round() / 2
    expected = np.arange(first_row, last_row - 1)[:, None] + np.arange(3)
    np.testing.assert_array_equal(rows[:, :, 0], expected)


def test_a_split_may_be_in_percent():
    write_series(**generate_waves())
    assert load_experiment(get_csv_overrides("data.split=[70,10,20]")).data.audit()["test"]["windows"] == 58


def test_the_error_for_a_short_series_gives_the_row_counts():
    write_series(v=[1, 5, 2] * 6)
    with pytest.raises(SeqlabError, match=r"18 rows split into 13 for training.*training needs 15"):
        seqlab.train(get_csv_overrides())


def write_series_with_missing_codes():
    values = generate_waves()["a"]
    values[[5, 290]] = -999
    write_series(a=values)


def test_a_likely_missing_code_is_an_error():
    write_series_with_missing_codes()
    with pytest.raises(SeqlabError, match=r"'a' holds -999.*data\.missing=\[-999\]"):
        seqlab.train(get_csv_overrides(model="last_value"))


@pytest.mark.parametrize(("codes", "min_error", "max_error"), [("[-999]", 0, 2), ("[]", 1000, np.inf)])
def test_data_missing_decides_whether_a_code_is_scored(codes, min_error, max_error):
    write_series_with_missing_codes()
    result = seqlab.train(get_csv_overrides(f"data.missing={codes}", model="last_value")).result
    assert min_error < result["metrics"]["test/mse_units"] < max_error


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A network with a calendar feature and a split that is not the default."""
    directory = tmp_path_factory.mktemp("scores")
    with chdir(directory):
        write_series(**generate_waves())
        overrides = ["data.split=[0.9,0.05,0.05]", "data.calendar=[hour]"]
        return seqlab.train(get_csv_overrides(*overrides, out=directory / "run"))


def test_evaluation_on_a_file_keeps_the_split_and_the_inputs_of_the_run(run):
    shutil.copy(run.config["data"]["path"], "test.csv")
    assert run.evaluate(["data=csv", "data.path=test.csv"])["counts"]["test"] == run.result["counts"]["test"]


def test_evaluation_on_another_preset_takes_its_split(run):
    shutil.copy(run.config["data"]["path"], "test.csv")
    assert run.evaluate(["data=sine", "data.path=test.csv"])["counts"]["test"] == 58


def test_predictions_never_overwrite_the_evaluated_file(run):
    shutil.copy(run.config["data"]["path"], "test.csv")
    with pytest.raises(SeqlabError, match=r"could overwrite test\.csv"):
        run.evaluate(["data.path=test.csv"], predictions=".")


def test_evaluation_on_training_rows_is_counted_as_overlap(run):
    assert run.result["overlap"] == {"val": {}, "test": {}}
    write_series(**generate_waves())[50:200].to_csv("early.csv")
    result = run.evaluate(["data.path=early.csv"])
    assert result["overlap"] == {"test": {"train": result["counts"]["test"]}}


def test_other_values_at_training_times_are_no_overlap(run):
    (write_series(**generate_waves()) + 1)[50:200].to_csv("other.csv")
    assert run.evaluate(["data.path=other.csv"])["overlap"] == {"test": {}}


def test_the_sine_series_follows_its_formula():
    windows = load_experiment(["recipe=sine"]).data.windows
    times = windows.series.timeline.steps.to_numpy()
    np.testing.assert_array_equal(times, np.arange(20_000) / 10)
    assert windows.spans["test"] == (16_000, 20_000)
    noise = windows.series.values[:, 0] - (3 * np.sin(0.05 * times) + 0.1 * times)
    assert noise.mean() == pytest.approx(0, abs=0.01)
    assert noise.std() == pytest.approx(0.3, abs=0.01)


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize(
    ("model", "horizon", "window_count", "mse"),
    [("last_value", 96, 2785, 1.2944), ("linear", 96, 2785, 0.3702), ("linear", 720, 2161, 0.4225)],
)
def test_etth1_baselines_give_the_known_scores(model, horizon, window_count, mse, monkeypatch):
    monkeypatch.setattr("seqlab.tasks.forecasting.windows._MAX_SAVED_VALUES", 10_000)  # Every window is still scored.
    result = seqlab.train(["data=etth1", f"model={model}", f"data.horizon={horizon}", *QUICK]).result
    assert result["counts"]["test"] == window_count
    assert round(result["metrics"]["test/mse"], 4) == mse


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "first_time", "columns", "missing_steps", "empty_cells"),
    [
        ("airline-passengers", "1961-01-01", "Month,Passengers", 0, 0),
        ("daily-min-temperatures", "1991-01-01", "Date,Temp", 2, 0),
        ("pollution", "2015-01-01 00:00:00", "time,pm2.5,DEWP,TEMP,PRES,Iws,Is,Ir", 0, 2067),
    ],
)
def test_public_files_need_no_settings(real_data, command, name, first_time, columns, missing_steps, empty_cells):
    path = real_data / "everyday" / f"{name}.csv"
    _, stdout, _ = command("train", "data=csv", f"data.path={path}", *QUICK, *get_model_overrides(), "out=run")
    audit = json.loads(stdout)["audit"]
    assert audit["missing_steps"] == missing_steps
    assert audit["empty_cells"] == empty_cells
    assert command("forecast", "run", "--input", path, "--output", "future.csv")[0] == 0
    header, first_row, *_ = Path("future.csv").read_text().splitlines()
    assert header == columns
    assert first_row.split(",")[0] == first_time

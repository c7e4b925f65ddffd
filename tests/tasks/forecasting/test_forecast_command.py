"""`seqlab forecast` and `Run.forecast`, on one series."""

import io
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

import seqlab
from seqlab import SeqlabError

from helpers import generate_waves, get_csv_overrides, write_series


def write_waves():
    """The first column's name is one that a spreadsheet would run as a formula."""
    waves = generate_waves()
    return write_series(**{"=a": waves["a"], "b": waves["b"]})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forecast")
    with chdir(directory):
        write_waves()
        return seqlab.train(get_csv_overrides("data.calendar=[hour]", model="bahdanau", out=directory / "run"))


def test_the_command_prints_the_dated_forecast_of_a_differently_formatted_file(run, command):
    frame = write_waves()
    frame.iloc[:250, ::-1].iloc[::-1].to_csv("reversed.csv", sep=";", decimal=",")
    status, stdout, _ = command("forecast", run.path, "--input", "reversed.csv")
    assert status == 0
    forecast = pd.read_csv(io.StringIO(stdout), index_col="time", parse_dates=True)
    assert list(forecast.columns) == ["'=a", "b"]
    assert list(forecast.index) == list(frame.index[250:253])
    assert forecast.to_numpy() == pytest.approx(run.forecast(frame.iloc[:250]).to_numpy())


def test_a_forecast_equals_the_test_prediction_of_the_same_window(run):
    history = write_waves().iloc[:250]
    predictions = pd.read_csv(run.path / "predictions" / "test.csv").query(f"last_seen == '{history.index[-1]}'")
    assert run.forecast(history)["b"].tolist() == pytest.approx(predictions["b forecast"].tolist(), abs=1e-3)


def test_the_command_saves_a_plot(run, command):
    write_waves()
    command("forecast", run.path, "--input", "a.csv", "--plot", "plot.png")
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        (slice(5), ["=a", "b"], "looks back 12 steps"),
        (slice(None, None, 2), ["=a", "b"], "steps of 2h"),
        (slice(None), ["b"], "no column"),
    ],
)
def test_an_input_that_does_not_fit_the_model_is_an_error(run, rows, columns, message):
    with pytest.raises(SeqlabError, match=message):
        run.forecast(write_waves()[rows][columns])


def test_a_method_of_another_task_is_an_error(run):
    with pytest.raises(SeqlabError, match="not to translate"):
        run.translate(["a"])


def test_the_command_takes_the_setting_that_its_error_names(command):
    frame = write_series(v=generate_waves()["a"]).set_axis(pd.date_range("2024", periods=300))
    frame.to_csv("a.csv", date_format="%d/%m/%Y")
    seqlab.train(get_csv_overrides("data.lookback=2", model="last_value"))
    Path("b.csv").write_text("date,v\n01/01/2025,1\n02/01/2025,2\n03/01/2025,4\n")
    _, _, stderr = command("forecast", "run", "--input", "b.csv")
    assert "data.day_first=true" in stderr
    _, stdout, _ = command("forecast", "run", "data.day_first=true", "--input", "b.csv")
    assert "2025-01-04,4.0" in stdout

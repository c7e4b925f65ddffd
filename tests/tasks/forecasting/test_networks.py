"""The forecasting networks and baselines: their contracts, their losses, and what they learn."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError

from helpers import (
    ARCHITECTURES,
    QUICK,
    generate_waves,
    get_csv_overrides,
    load_experiment,
    read_run_json,
    skip_if_deleted,
    write_series,
)

PATCHTST = "model.patch=4 model.stride=2 model.dropout=0.1"
ALL_INPUTS = "task.head=rollout task.convolution=3 data.calendar=[hour,month] data.holidays=US data.targets=[a]"
NETWORKS = [("transformer", ALL_INPUTS), ("patchtst", PATCHTST)]
for architecture in ARCHITECTURES:
    NETWORKS += [(architecture, f"task.head={head}") for head in ("last", "all", "rollout")]
AUTOREGRESSIVE_SERIES = ["data=csv", "data.path=a.csv", "data.lookback=8", "data.horizon=1"]


def build_task_and_batch(overrides):
    experiment = load_experiment(overrides)
    return experiment.build_task(), experiment.data.collate(np.arange(4))


@pytest.fixture(scope="module", params=NETWORKS, ids=" ".join)
def network(request, tmp_path_factory):
    """An untrained task and a batch, both in float64."""
    model, overrides = request.param
    with chdir(tmp_path_factory.mktemp("network")):
        write_series(**generate_waves())
        task, batch = build_task_and_batch(get_csv_overrides(*overrides.split(), model=model))
    for name in ("history", "calendar", "future"):
        setattr(batch, name, getattr(batch, name).double())
    return task.double(), batch


@pytest.mark.slow
class TestContracts:
    def test_every_parameter_gets_a_gradient(self, network):
        task, batch = network
        task.train().loss(batch).objective.backward()
        assert [name for name, parameter in task.named_parameters() if parameter.grad is None] == []

    def test_a_forecast_does_not_depend_on_the_batch(self, network):
        task, batch = network
        forecast = task.eval()(batch.history, batch.calendar)
        assert forecast.shape == batch.future.shape
        assert_close(task(batch.history[2:3], batch.calendar[2:3]), forecast[2:3])

    def test_teacher_forcing_is_causal_and_matches_cached_decoding(self, network):
        task, batch = network
        forecast = task.eval()(batch.history, batch.calendar)
        future = forecast.clone()
        future[:, -1] += 100  # No step may read its own target.
        assert_close(task(batch.history, batch.calendar, future), forecast)

    def test_a_forecast_is_equivariant_to_scale_and_shift(self, network):
        task, batch = network
        forecast = task.eval()(batch.history, batch.calendar)
        assert_close(task(3 * batch.history + 7, batch.calendar), 3 * forecast + 7, atol=0.02, rtol=0.02)


@pytest.fixture(scope="module")
def naive_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("naive")
    with chdir(directory):
        write_series(**generate_waves())
        return seqlab.train(get_csv_overrides(model="last_value", out=directory / "run"))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "overrides"), [(name, "") for name in ARCHITECTURES] + [("patchtst", PATCHTST)])
def test_a_network_beats_the_last_value_also_after_it_is_moved(model, overrides, naive_run):
    write_series(**generate_waves())
    run = seqlab.train(get_csv_overrides(*overrides.split(), "trainer.max_steps=100", "optim.lr=2e-2", model=model))
    metrics = run.result["metrics"]
    assert metrics["test/mse"] < naive_run.result["metrics"]["test/mse"] / 10
    assert run.result["counts"] == naive_run.result["counts"]

    shutil.move("run", "moved")
    Path("a.csv").unlink()
    result = seqlab.load("moved").evaluate()
    assert result["metrics"] == pytest.approx({name: metrics[name] for name in result["metrics"]})
    assert result["data_digests"]["test"] == naive_run.result["data_digests"]["test"]


def write_autoregressive_series():
    """Write two AR(1) columns with opposite coefficients, which no shared linear map can both forecast."""
    noise = np.random.default_rng(0).normal(size=(2, 1500))
    write_series(a=lfilter([1], [1, -0.9], noise[0]), b=lfilter([1], [1, 0.9], noise[1]))


def test_linear_mlp_starts_from_least_squares():
    write_autoregressive_series()
    task, data = seqlab.build([*AUTOREGRESSIVE_SERIES, "model=linear_mlp"])
    linear, _ = seqlab.build([*AUTOREGRESSIVE_SERIES, "model=linear"])
    batch = data.gather("val", np.arange(9))
    assert torch.equal(task(batch.history, batch.calendar), linear(batch.history, batch.calendar))


@pytest.mark.slow
def test_linear_mlp_learns_a_shift_equivariant_correction_to_fixed_least_squares():
    write_autoregressive_series()
    training = ["model.width=32", "optim.lr=1e-2", "trainer.max_steps=99"]
    run = seqlab.train([*AUTOREGRESSIVE_SERIES, *QUICK, "model=linear_mlp", *training])
    baseline = seqlab.train([*AUTOREGRESSIVE_SERIES, *QUICK, "model=linear"])
    assert run.result["metrics"]["test/mse"] < 0.85 * baseline.result["metrics"]["test/mse"]
    assert torch.equal(run.task.network.network.least_squares.weight, baseline.task.network.network.weight)
    history, calendar = torch.randn(9, 8, 2, generator=torch.Generator().manual_seed(0)), torch.empty(9, 9, 0)
    assert_close(run.task(history + 50, calendar), run.task(history, calendar) + 50)


def test_the_linear_baseline_is_least_squares_on_the_observed_values():
    values = np.random.default_rng(0).normal(size=300).cumsum()
    values[[50, 120]] = np.nan
    write_series(v=values)
    task, _ = seqlab.build(["data=csv", "data.path=a.csv", "data.lookback=12", "data.horizon=3", "model=linear"])
    histories = sliding_window_view(pd.Series(values).ffill()[:207], 12)
    means = histories.mean(axis=1, keepdims=True)
    inputs = histories - means
    targets = sliding_window_view(values[12:210], 3) - means
    for step, weights in enumerate(task.network.network.weight.numpy()):
        is_observed = ~np.isnan(targets[:, step])
        expected, *_ = np.linalg.lstsq(inputs[is_observed], targets[is_observed, step], rcond=1e-9)
        assert weights == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("objective", "reference_loss"), [("mse", F.mse_loss), ("mae", F.l1_loss)])
def test_the_objective_changes_the_trained_loss_but_not_the_logged_one(objective, reference_loss):
    write_series(**generate_waves())
    task, batch = build_task_and_batch(get_csv_overrides(f"task.objective={objective}"))
    loss = task.eval().loss(batch)
    forecast = task(batch.history, batch.calendar)
    assert_close(loss.objective / 4, reference_loss(forecast, batch.future))
    assert_close(loss.reported / 4, F.mse_loss(forecast, batch.future))


def test_a_model_of_another_task_is_an_error():
    with pytest.raises(SeqlabError, match="model=gpt is not made for the task of data=sine"):
        seqlab.train(["data=sine", f"model={skip_if_deleted('gpt')}"])


@pytest.mark.slow
def test_two_ranks_train_and_score_like_one():
    write_series(**generate_waves())
    seqlab.train(get_csv_overrides("trainer.devices=2", out="two"))
    seqlab.train(get_csv_overrides("trainer.accumulate_grad_batches=2", out="one"))
    assert read_run_json("two")["metrics"] == pytest.approx(read_run_json("one")["metrics"], rel=1e-4)
    actual = pd.read_csv("two/predictions/test.csv")["a forecast"].tolist()
    expected = pd.read_csv("one/predictions/test.csv")["a forecast"].tolist()
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_last_value_is_attributed_to_the_last_step(naive_run):
    (attribution,) = naive_run.inspect(item=3).attribution.values
    assert attribution[-1] != 0
    assert not attribution[:-1].any()


@pytest.fixture(scope="module")
def rollout_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rollout")
    with chdir(directory):
        write_series(**generate_waves())
        overrides = get_csv_overrides("task.head=rollout", "trainer.accumulate_grad_batches=2", out=directory / "run")
        return seqlab.train(overrides)


@pytest.mark.slow
def test_a_run_is_reproduced_exactly(rollout_run):
    assert rollout_run.reproduce(["wandb.mode=disabled"]).identical


@pytest.mark.slow
def test_inspection_shows_the_attention_of_a_rollout(rollout_run):
    inspection = rollout_run.inspect()
    assert inspection.alignment.shape == (3, 12)
    assert_close(inspection.focus.sum(), torch.tensor(1.0))
    self_attention = inspection.self_attention["decoder.layers.0.self_attention"]
    assert_close(self_attention.tril().sum(-1), torch.ones(2, 3))

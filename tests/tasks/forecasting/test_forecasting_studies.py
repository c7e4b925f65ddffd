"""The baselines, figures and notes that forecasting adds to a study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqlab import SeqlabError
from seqlab.harness.study.plan import StudyPlan
from seqlab.harness.study.spec import read_spec

from helpers import generate_waves, get_csv_overrides, write_series, write_study


def plan_study(overrides, axes):
    write_series(**generate_waves())
    return StudyPlan(read_spec(write_study(overrides, axes=axes), []), Path("out"))


@pytest.mark.slow
def test_the_baselines_get_every_lookback():
    lookbacks = []
    for variant in plan_study(get_csv_overrides(), {"data.lookback": [4, 24]}).variants:
        if variant.name.endswith("linear"):
            lookbacks.append(variant.candidates[0].resolved_experiment.data.windows.metadata.lookback)
    assert lookbacks == [4, 24]


@pytest.mark.parametrize(
    ("model", "override", "axes"),
    [
        ("bahdanau", "task.head=last", {"model.scoring": ["dot", "additive"]}),
        ("patchtst", "model.patch=4", {"task.head": ["last", "all"]}),
    ],
)
def test_an_axis_with_no_effect_is_an_error(model, override, axes):
    with pytest.raises(SeqlabError, match="resolve to the same settings"):
        plan_study(get_csv_overrides(override, model=model), axes)


def test_a_baseline_does_not_ignore_a_misspelt_setting(command):
    write_series(**generate_waves())
    status, _, stderr = command("train", *get_csv_overrides("model.widht=8", model="linear"))
    assert status == 2
    assert "model.widht" in stderr


@pytest.mark.slow
def test_a_study_runs_each_baseline_once_and_compares_it(command):
    write_series(**generate_waves(600))
    write_study(get_csv_overrides(), axes={"model": ["transformer", "linear"], "model.width": [8, 16]}, seeds=[0, 1])
    assert command("study", "s.yaml", "--jobs", 2)[0] == 0
    summary = pd.read_csv("runs/s/summary.csv")
    assert list(summary.n) == [2, 2, 1, 1, 1]
    assert list(summary.variant[3:]) == ["last_value", "seasonal"]
    assert summary[["difference_p", "resampled_p"]][1:].notna().all(axis=None)
    assert "t-test over 6 consecutive blocks" in Path("runs/s/report.md").read_text()
    assert Path("runs/s/figures/forecasts.png").exists()
    assert Path("runs/s/figures/by_step.png").exists()


@pytest.mark.slow
def test_a_report_on_several_series_has_their_overlap_and_forecasts(command):
    minutes = pd.date_range("2024-01-01 22:00", periods=200, freq="min").strftime("%H:%M")
    units = np.random.default_rng(0).normal(20, 2, 330)
    frame = pd.DataFrame({"store": ["NA"] * 200 + ["US"] * 130, "date": [*minutes, *minutes[:130]], "units": units})
    frame.to_csv("a.csv", index=False)
    overrides = get_csv_overrides("data.split_by=series", "data.series=store", model="linear")
    assert command("study", write_study(overrides, metric="test/mase"))[0] == 0
    for name in ("report.md", "results.csv"):
        assert "24 of 62 items are at times that training covered" in Path("runs/s", name).read_text()
    assert Path("runs/s/figures/forecasts.png").exists()

"""Resuming, several ranks and studies also work for the other tasks and models than the default translation."""

from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import seqlab
from seqlab.tasks.base import Task

from helpers import (
    get_image_overrides,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
    have_same_weights,
    read_history,
    read_run_json,
    skip_if_deleted,
    write_images,
    write_labelled,
    write_text,
)

pytestmark = pytest.mark.slow

OVERRIDE_FACTORIES = {
    "masks": partial(get_text_overrides, model="bert"),
    "labels": partial(get_labelled_overrides, "model.attention=linear"),
    "images": get_image_overrides,
    "hard attention": partial(get_toy_overrides, "model.attention=hard", "task.token_dropout=0.2", model="bahdanau"),
    "convolution": partial(get_toy_overrides, model="convs2s"),
}


@pytest.fixture(autouse=True)
def write_inputs(use_temporary_directory):
    write_text()
    write_labelled()
    write_images()


@pytest.mark.parametrize("workload", OVERRIDE_FACTORIES)
def test_a_crashed_run_resumes_to_identical_weights(workload, monkeypatch):
    get_overrides = partial(OVERRIDE_FACTORIES[workload], "trainer.val_check_interval=3")
    original_step = Task.training_step

    def crash_at_step_4(task, batch):
        if task.global_step == 4:
            raise ZeroDivisionError
        return original_step(task, batch)

    seqlab.train(get_overrides(out="uninterrupted"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Task, "training_step", crash_at_step_4)
        seqlab.train(get_overrides())
    seqlab.train(get_overrides())
    assert have_same_weights("run", "uninterrupted")
    assert read_history("run") == read_history("uninterrupted")


@pytest.mark.parametrize("workload", ["masks", "labels"])
def test_two_ranks_equal_two_accumulated_batches(workload):
    get_overrides = OVERRIDE_FACTORIES[workload]
    actual = seqlab.train(get_overrides("trainer.devices=2", out="ranks")).result
    expected = seqlab.train(get_overrides("trainer.accumulate_grad_batches=2")).result
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=1e-3)
    assert actual["counts"] == expected["counts"]


def get_study_base():
    overrides = get_labelled_overrides("data.test=a.csv")
    return [override for override in overrides if not override.startswith(("out=", "model"))]


def test_a_study_of_classifiers_reports_their_accuracies_and_the_overlap(command):
    variants = {name: [f"model={skip_if_deleted(name)}", "model.width=16"] for name in ("bytenet", "bert")}
    Path("s.yaml").write_text(f"base: {get_study_base()}\nvariants: {variants}\nseeds: [0]\n")
    status, _, _ = command("study", "s.yaml", "--out", "study")
    assert status == 0
    results = pd.read_csv("study/results.csv")
    assert len(results) == 2
    for run_name, accuracy in zip(results["run"], results["test/accuracy"], strict=True):
        assert accuracy == pytest.approx(read_run_json(Path("study", run_name))["metrics"]["test/accuracy"])
    assert "items also occur in the training data" in Path("study/report.md").read_text()


def test_a_study_axis_that_a_classifier_ignores_is_an_error(command):
    base = [*get_study_base(), f"model={skip_if_deleted('bytenet')}"]
    Path("s.yaml").write_text(f"base: {base}\naxes: {{model.stretch: [1, 2]}}\n")
    status, _, errors = command("study", "s.yaml", "--dry-run")
    assert status == 2
    assert "no effect" in errors

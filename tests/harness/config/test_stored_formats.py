"""What a release stored opens in every later one. `stored/make.py` wrote each archive with that release's code."""

import json
import re
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.utils.files import FORMAT

from helpers import load_weights, read_file_tree, read_history, read_run_json, skip_if_deleted

ARCHIVE_DIRECTORY = Path(__file__).parents[2] / "stored"
FORMATS = [1, 2]
TASKS = ["translation", "forecasting", "classification", "language"]
# The runs of format 2 whose columns, split or scaling follow from a file, with their tasks.
FILE_RUNS = {
    "stores": "forecasting",
    "late_launch": "forecasting",
    "weekly_holidays": "forecasting",
    "local_hours": "forecasting",
    "more_train": "translation",
    "documents": "language",
    "label_codes": "classification",
}
TASK_RUNS = [(format_number, task) for format_number in FORMATS for task in TASKS]
ALL_RUNS = [*TASK_RUNS, (2, "user_code"), *((2, name) for name in FILE_RUNS)]


def extract_archive(format_number, run_name="translation"):
    """Extract an archive into the working directory. Return the commands and outputs that the release recorded."""
    skip_if_deleted((FILE_RUNS | {"user_code": "translation"}).get(run_name, run_name))
    with tarfile.open(ARCHIVE_DIRECTORY / f"format{format_number}.tar.xz") as archive:
        archive.extractall(filter="data")
    return read_run_json(".", "made.json")


def load_run(name):
    return seqlab.load(name, "code" if name == "user_code" else None)


def assert_same_training(actual_run, expected_run):
    for checkpoint in ("last", "best"):
        assert_close(load_weights(actual_run, checkpoint), load_weights(expected_run, checkpoint), atol=1e-3, rtol=0)
    for actual, expected in zip(read_history(actual_run), read_history(expected_run), strict=True):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert read_run_json(actual_run)["data_digests"] == read_run_json(expected_run)["data_digests"]
    expected_loss = read_run_json(expected_run)["metrics"]["test/loss"]
    assert read_run_json(actual_run)["metrics"]["test/loss"] == pytest.approx(expected_loss, rel=1e-3)


@pytest.mark.parametrize("format_number", FORMATS)
def test_the_archive_has_no_absolute_path(format_number):
    extract_archive(format_number)
    absolute_path = re.compile(rb"/(tmp|home|root|work|Users)/")
    assert [path for path, content in read_file_tree(".").items() if absolute_path.search(content)] == []


@pytest.mark.parametrize("format_number", FORMATS)
def test_a_stored_translation_run_gives_the_same_outputs(format_number):
    expected = extract_archive(format_number)["outputs"]["translation"]
    assert seqlab.load("translation").translate(["The dog sleeps.", "No kings laugh."]) == expected


@pytest.mark.parametrize("format_number", FORMATS)
def test_a_stored_forecasting_run_gives_the_same_outputs(format_number):
    expected = extract_archive(format_number, "forecasting")["outputs"]["forecasting"]
    assert seqlab.load("forecasting").forecast("series.csv")["value"].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", [name for name, task in FILE_RUNS.items() if task == "forecasting"])
def test_a_stored_run_gives_the_same_forecast_for_its_own_file(name):
    expected = extract_archive(2, name)["outputs"][name]
    run = seqlab.load(name)
    assert run.forecast(run.config["data"]["path"])["units"].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("format_number", FORMATS)
def test_a_stored_classifier_gives_the_same_outputs(format_number):
    expected = extract_archive(format_number, "classification")["outputs"]["classification"]
    assert seqlab.load("classification").evaluate(["data.length=7"])["metrics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("format_number", FORMATS)
def test_a_stored_language_model_gives_the_same_outputs(format_number):
    expected = extract_archive(format_number, "language")["outputs"]["language"]
    assert seqlab.load("language").generate("The dog", pieces=4) == expected


@pytest.mark.parametrize(("format_number", "name"), ALL_RUNS)
@pytest.mark.slow
def test_a_stored_run_gives_its_stored_scores_and_is_not_modified(format_number, name):
    commands = extract_archive(format_number, name)["commands"]
    files_before, expected = read_file_tree(name), read_run_json(name)["metrics"]
    actual = load_run(name).evaluate()["metrics"]
    for metric in expected:
        if metric.startswith("test/"):
            assert actual[metric] == pytest.approx(expected[metric], rel=1e-4), metric
    assert seqlab.train(commands[name], "keep").result["metrics"] == expected
    assert read_file_tree(name) == files_before


@pytest.mark.parametrize("format_number", FORMATS)
def test_a_half_finished_run_ends_as_it_did_in_its_release(format_number):
    overrides = extract_archive(format_number)["commands"]["half_finished"]
    (run_directory,) = Path("runs").iterdir()
    with pytest.raises(SeqlabError, match="other code"):
        seqlab.train(overrides)
    assert seqlab.train(overrides, "keep").path == run_directory
    assert [restart["step"] for restart in read_run_json(run_directory, "provenance.json")["restarts"]] == [3]
    assert_same_training(run_directory, "translation")


@pytest.mark.parametrize("name", FILE_RUNS)
@pytest.mark.slow
def test_a_half_finished_run_keeps_its_columns_and_split(name):
    overrides = extract_archive(2, name)["commands"][f"{name}.stopped"]
    assert_same_training(seqlab.train(overrides, "keep").path, name)


@pytest.mark.parametrize(("format_number", "name"), ALL_RUNS)
@pytest.mark.slow
def test_a_stored_run_can_be_extended_twice(format_number, name):
    extract_archive(format_number, name)
    extended = load_run(name).extend(8, ["wandb.mode=disabled"], stale="keep")
    assert read_history(extended.path)[:-1] == read_history(name)
    assert extended.result["steps"] == 8
    extended_again = extended.extend(9, ["wandb.mode=disabled"], stale="keep")
    assert extended_again.result["data_digests"] == read_run_json(name)["data_digests"]


@pytest.mark.parametrize("name", FILE_RUNS)
@pytest.mark.slow
def test_reproducing_a_stored_run_keeps_its_columns_and_split(name):
    extract_archive(2, name)
    assert_same_training(seqlab.load(name).reproduce(["wandb.mode=disabled"]).copy, name)


@pytest.mark.parametrize("format_number", FORMATS)
@pytest.mark.slow
def test_a_stored_study_reports_and_grows_with_nothing_retrained(format_number, command):
    extract_archive(format_number)
    run_files, results = read_file_tree("study/runs"), pd.read_csv("study/results.csv")
    assert command("report", "study")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("study/results.csv")[results.columns], results)
    assert "other code" in command("study", "study.yaml", "--out", "study")[2]
    assert command("study", "study.yaml", "seeds=[0,1]", "--out", "study", "--stale", "keep")[0] == 0
    assert read_file_tree("study/runs").items() >= run_files.items()
    assert len(list(Path("study/runs").iterdir())) == 6 + 2
    grown = seqlab.results("study").dropna(subset="test/loss")
    assert list(grown.stale.notna()) == [True, False] * 2
    assert list(grown["test/loss"][::2]) == pytest.approx(list(results["test/loss"].dropna()), rel=1e-12)


@pytest.mark.parametrize(
    ("file", "command_line"),
    [
        ("translation/config.yaml", "evaluate translation"),
        ("translation/result.json", "evaluate translation"),
        ("translation/provenance.json", "extend translation --steps 9"),
        ("translation/checkpoints/best.ckpt", "evaluate translation"),
        ("study/study.json", "report study"),
    ],
)
def test_a_later_format_is_an_error(command, file, command_line):
    extract_archive(1)
    if file.endswith(".ckpt"):
        torch.save(torch.load(file) | {"format": FORMAT + 1}, file)
    else:
        Path(file).write_text(json.dumps(yaml.safe_load(Path(file).read_text()) | {"format": FORMAT + 1}))
    status, _, error = command(*command_line.split())
    assert status == 2
    assert f"{file} has format {FORMAT + 1}, from a later version" in error


def test_overlap_with_a_run_of_format_1_is_marked_as_unknown():
    commands = extract_archive(1, "classification")["commands"]
    assert seqlab.load("classification").evaluate(["data.length=7"])["overlap"] == {"test": {"train": None}}
    child = seqlab.train([*commands["classification"], "init=classification", "out=child"])
    assert child.result["overlap"]["test"] == {"init": None}

"""`seqlab train`: its files, its output, and its handling of an existing run."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import seqlab
from seqlab import SeqlabError
from seqlab.utils.files import FORMAT

from helpers import (
    USER_CODE,
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    read_file_tree,
    read_history,
    read_run_json,
    run_sacrebleu,
    write_tsv,
)


@pytest.mark.parametrize(
    "name", ["config.yaml", "provenance.json", "metrics.jsonl", "checkpoints/last.ckpt", "data/tokenizer.model"]
)
def test_a_run_directory_has_its_files(trained, name):
    assert (trained.path / name).is_file()


def test_the_result_describes_the_training(trained):
    result = trained.result
    assert result["format"] == FORMAT
    assert result["status"] == "finished"
    assert result["steps"] == 120
    assert result["synthetic"] is True
    assert result["train_items"] == pytest.approx(120 * 200, rel=0.03)
    assert result["parameters"] == sum(parameter.numel() for parameter in trained.task.parameters())


def test_the_test_scores_are_those_of_the_sacrebleu_command(trained):
    bleu, chrf = run_sacrebleu(trained.path / "data/test.reference.txt", trained.path / "predictions/test.txt")
    assert trained.result["metrics"]["test/bleu"] == pytest.approx(bleu, abs=1e-5)
    assert trained.result["metrics"]["test/chrf"] == pytest.approx(chrf, abs=1e-5)


def test_the_validation_score_is_the_best_in_the_history(trained):
    expected = max(row.get("val/bleu", 0) for row in read_history(trained.path))
    assert trained.result["metrics"]["val/bleu"] == expected


@pytest.mark.parametrize("name", ["precision", "accelerator", "threads"])
def test_the_stored_config_is_resolved(trained, name):
    assert trained.config["trainer"][name] not in ("auto", None)


def test_the_command_prints_its_progress_and_then_its_result(command):
    status, output, progress = command("train", *get_toy_overrides("trainer.log_every_n_steps=2"))
    assert status == 0
    assert json.loads(output) == {"run": "run", **read_run_json("run")}
    for expected in ("synthetic", "tokens/s", "left", "val/bleu", "reference"):
        assert expected in progress


def test_a_directory_with_other_files_is_not_modified():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine")
    with pytest.raises(SeqlabError, match="other files"):
        seqlab.train(get_toy_overrides())
    assert read_file_tree("run") == {Path("run/config.yaml"): b"mine"}


def get_overrides(*overrides):
    return get_parallel_overrides("data.train=a.tsv", *overrides)


@pytest.fixture(scope="module")
def run_template(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parallel")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_tsv("a.tsv", generate_toy_pairs(60))
        seqlab.train(get_overrides())
    return directory


@pytest.fixture
def run_files(run_template):
    """Copy a.tsv and the finished run of `get_overrides` into the working directory, and return the run's files."""
    shutil.copytree(run_template, ".", dirs_exist_ok=True)
    return read_file_tree("run")


def test_a_finished_run_is_printed_and_not_trained_again(run_files, command):
    status, output, progress = command("train", *get_overrides())
    assert status == 0
    assert json.loads(output) == {"run": "run", **read_run_json("run")}
    assert "already finished" in progress
    assert read_file_tree("run") == run_files


@pytest.mark.parametrize("stale", ["refuse", "keep"])
def test_a_run_with_other_settings_is_never_kept(run_files, stale):
    with pytest.raises(SeqlabError, match=r"optim\.lr: 0\.003 -> 0\.1"):
        seqlab.train(get_overrides("optim.lr=0.1"), stale)
    assert read_file_tree("run") == run_files


def test_moving_a_data_file_leaves_a_run_current(run_files):
    Path("a.tsv").rename("b.tsv")
    seqlab.train(get_overrides("data.train=b.tsv"))
    assert read_file_tree("run") == run_files


def test_a_run_with_other_data_is_kept_only_on_request(run_files):
    write_tsv("a.tsv", generate_toy_pairs(61))
    with pytest.raises(SeqlabError, match=r"other data \(train\.tsv\)"):
        seqlab.train(get_overrides())
    seqlab.train(get_overrides(), stale="keep")
    assert read_file_tree("run") == run_files


def test_rerunning_a_stale_run_archives_it(run_files):
    write_tsv("a.tsv", generate_toy_pairs(61))
    seqlab.train(get_overrides(), stale="rerun")
    assert Path("run.stale1/result.json").read_bytes() == run_files[Path("run/result.json")]
    assert read_run_json("run")["audit"] != read_run_json("run.stale1")["audit"]


def test_edited_code_is_reported_by_training_and_by_evaluation():
    shutil.copytree(USER_CODE, "code")
    overrides = get_toy_overrides("code=code", model="mine")
    seqlab.train(overrides)
    with Path("code/my_model.py").open("a") as file:
        file.write("EDITED = True\n")
    with pytest.raises(SeqlabError, match="edited after this program loaded it"):
        seqlab.train(overrides)
    del sys.modules["my_model"]  # As in a new process.
    with pytest.raises(SeqlabError, match=r"other code \(my_model\.py\)"):
        seqlab.train(overrides)
    assert "my_model.py" in seqlab.load("run", code="code").evaluate()["notes"][0]

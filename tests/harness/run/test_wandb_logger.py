"""The real W&B client in offline mode. The tests read back the file that it writes."""

import io
import signal
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

import pytest

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run.wandb_logger import _group_notes, import_wandb

from helpers import (
    PROBE,
    get_toy_overrides,
    read_history,
    read_run_json,
    read_wandb_records,
    start_command,
    wait_for_exit_status,
)

OFFLINE_OVERRIDES = [
    *PROBE,
    "wandb.mode=offline",
    "trainer.max_steps=12",
    "trainer.log_every_n_steps=2",
    "trainer.val_check_interval=4",
]


def select_records(records, record_type):
    return [record[record_type] for record in records if record["type"] == record_type]


@dataclass
class ResumedRun:
    directory: Path
    first_id: str  # From before the resume.
    stderr: str
    records: list[dict]

    def read_summary(self):
        summary = {}
        for record in select_records(self.records, "summary"):
            summary |= record["update"]
        return summary

    def read_training_rows(self):
        return [row["item"] for row in select_records(self.records, "history") if "train/loss" in row["item"]]


@pytest.fixture(scope="module")
def resumed_run(isolated, tmp_path_factory):
    """A run that was killed in update 7 and resumed. Its best validation is the first."""
    directory = tmp_path_factory.mktemp("resumed") / "run"
    overrides = get_toy_overrides(
        *OFFLINE_OVERRIDES,
        "wandb.group=g",
        "wandb.tags=[a,b]",
        "wandb.log_model=true",
        "trainer.log_layer_norms=true",
        "trainer.monitor=val/loss",
        out=directory,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBE_LOSSES", '{"4": 1, "8": 2, "12": 3}')
        assert wait_for_exit_status(start_command("train", *overrides, PROBE_SIGNAL="7 SIGKILL")) == -signal.SIGKILL
        first_id = read_run_json(directory, "provenance.json")["id"]
        with redirect_stderr(io.StringIO()) as stderr:
            seqlab.train(overrides)
    return ResumedRun(directory, first_id, stderr.getvalue(), read_wandb_records(directory))


@pytest.mark.slow
class TestResumedRun:
    def test_one_offline_run_remains_and_its_sync_command_is_printed(self, resumed_run):
        (offline_directory,) = resumed_run.directory.glob("wandb/offline-run-*")
        assert f"wandb sync {offline_directory}" in resumed_run.stderr

    def test_the_run_keeps_its_id_and_names(self, resumed_run):
        record = select_records(resumed_run.records, "run")[0]
        assert record["run_id"] == resumed_run.first_id
        assert record["run_group"] == "g"
        assert record["tags"] == ["a", "b"]
        assert record["project"] == "seqlab"

    def test_the_config_is_the_resolved_one(self, resumed_run):
        config = select_records(resumed_run.records, "run")[0]["config"]["update"]
        assert config["model"]["width"] == 16
        assert config["optim"]["warmup"] == 1

    def test_curves_are_plotted_against_the_update_count(self, resumed_run):
        metric = select_records(resumed_run.records, "metric")[0]
        assert metric["glob_name"] == "*"
        assert metric["step_metric"] == "step"

    def test_the_history_equals_the_local_one(self, resumed_run):
        actual = [(row["_step"], row["train/loss"]) for row in resumed_run.read_training_rows()]
        assert actual == [(row["step"], row["train/loss"]) for row in read_history(resumed_run.directory)]

    def test_the_first_row_has_the_training_metrics_and_layer_norms(self, resumed_run):
        expected_names = {"train/lr", "train/grad_norm", "train/items_per_second", "grad_norm/embeddings.0"}
        assert expected_names <= resumed_run.read_training_rows()[0].keys()

    def test_the_alignment_is_saved_and_logged(self, resumed_run):
        assert any(name.startswith("val/alignment") for name in resumed_run.read_training_rows()[-1])
        assert (resumed_run.directory / "figures/alignment12.png").exists()

    def test_the_summary_has_the_scores_of_the_best_checkpoint(self, resumed_run):
        summary = resumed_run.read_summary()
        metrics = read_run_json(resumed_run.directory)["metrics"]
        assert {name: summary[name] for name in metrics} == metrics
        assert summary["val/loss"] == 1

    def test_the_summary_has_the_samples(self, resumed_run):
        assert any(name.startswith("samples") for name in resumed_run.read_summary())

    def test_the_model_is_logged_as_an_artifact(self, resumed_run):
        assert "model" in [artifact["type"] for artifact in select_records(resumed_run.records, "artifact")]


@pytest.mark.slow
def test_no_row_is_lost_when_a_callback_logs_to_wandb_directly():
    callback = "+callbacks.p._target_=watchers.Pictures"
    seqlab.train(get_toy_overrides(*PROBE, callback, "wandb.mode=offline", "trainer.val_check_interval=2"))
    steps_with_image = []
    for record in select_records(read_wandb_records("run"), "history"):
        row = record["item"]
        if "train/loss" in row and any(name.startswith("mine") for name in row):
            steps_with_image.append(row["step"])
    assert steps_with_image == [2, 4, 6]


def test_the_mode_is_offline_unless_wandb_mode_is_set(monkeypatch):
    assert compose([])["wandb"]["mode"] == "offline"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert compose([])["wandb"]["mode"] == "disabled"


@pytest.mark.parametrize("setting", ["wandb.project=a/b", f"wandb.tags=[{'x' * 65}]"])
def test_a_name_that_wandb_rejects_raises_before_training(setting):
    with pytest.raises(SeqlabError, match=r"W&B rejects .*(a/b|64 characters)"):
        seqlab.train(get_toy_overrides("wandb.mode=offline", setting))
    assert not Path("run").exists()


@pytest.mark.parametrize("method", ["init", "log", "finish"])
@pytest.mark.slow
def test_a_wandb_failure_does_not_stop_the_training(method, monkeypatch, capfd):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("injected")

    wandb = import_wandb()
    monkeypatch.setattr(wandb if method == "init" else wandb.Run, method, raise_connection_error)
    assert seqlab.train(get_toy_overrides(*OFFLINE_OVERRIDES, "trainer.max_steps=4")).result["status"] == "finished"
    assert [row["step"] for row in read_history("run")] == [2, 4]
    assert "W&B failed (injected)" in capfd.readouterr().err
    monkeypatch.undo()
    wandb.teardown()


def test_a_note_on_the_whole_run_is_repeated_for_every_split():
    result = {"notes": ["Training stopped early.", "test: 3 items overlap."], "counts": {"val": 5, "test": 5}}
    assert _group_notes(result) == {
        "notes": "Training stopped early.\ntest: 3 items overlap.",
        "val/notes": "Training stopped early.",
        "test/notes": "Training stopped early.\n3 items overlap.",
    }

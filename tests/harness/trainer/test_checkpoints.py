"""A run that is stopped in any way resumes to the weights and the history of an uninterrupted run."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.harness.trainer.checkpoints import ResumeCheckpoint, load_checkpoint

from helpers import (
    PROBE,
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    have_same_weights,
    load_experiment,
    load_weights,
    read_history,
    read_run_json,
    start_command,
    wait_for_exit_status,
    wait_until,
    write_tsv,
    write_user_code,
)

pytestmark = pytest.mark.slow

SIGINT_STATUS = 128 + signal.SIGINT
SIGTERM_STATUS = 128 + signal.SIGTERM
SIGKILL_STATUS = -signal.SIGKILL

# This enables every feature that has a state.
STATEFUL_OVERRIDES = [
    *PROBE,
    "trainer.max_steps=30",
    "trainer.val_check_interval=7",
    "trainer.log_every_n_steps=4",
    "trainer.accumulate_grad_batches=2",
    "trainer.average_decay=0.9",
    "trainer.patience=9",
    "model.attention_dropout=0.1",
    "model.ff_dropout=0.1",
]


def read_saved_step(run_directory):
    return load_checkpoint(Path(run_directory, "checkpoints/last.ckpt"))["global_step"]


def train_in_subprocess(overrides, **environment):
    """Return the exit status of `seqlab train`."""
    return wait_for_exit_status(start_command("train", *overrides, **environment))


def train_until_step(overrides, step):
    """Stop the run after update `step`, as SIGTERM would."""
    save_if_due = ResumeCheckpoint._save_if_due

    def stop_at_step(self, trainer, task, is_due):
        if trainer.global_step == step:
            self._record_signal(signal.SIGTERM)
        save_if_due(self, trainer, task, is_due)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ResumeCheckpoint, "_save_if_due", stop_at_step)
        seqlab.train(overrides)


@pytest.fixture(scope="module")
def uninterrupted(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted") / "run"
    seqlab.train(get_toy_overrides(*STATEFUL_OVERRIDES, out=directory))
    return directory


# Signals and failures


def test_a_run_resumes_exactly_after_every_kind_of_stop_and_a_move(uninterrupted):
    stops = [
        ({"PROBE_SIGNAL": "3 SIGTERM"}, SIGTERM_STATUS, 3),
        ({"PROBE_SIGNAL": "7 SIGINT"}, SIGINT_STATUS, 7),  # Validation is due.
        ({"PROBE_SIGNAL": "13 SIGKILL"}, SIGKILL_STATUS, 7),  # Rows 8 and 12 are written, and will be again.
        ({"PROBE_SIGNAL_SCORING": "14 SIGTERM"}, SIGTERM_STATUS, 14),
        ({"PROBE_SIGNAL_SCORING": "21 SIGKILL"}, SIGKILL_STATUS, 14),
        ({"PROBE_SIGNAL": "25 SIGINT"}, SIGINT_STATUS, 25),
        ({"PROBE_SIGNAL_SCORING": "30 SIGTERM test"}, SIGTERM_STATUS, 30),
    ]
    directory = Path("run")
    for index, (environment, expected_status, expected_step) in enumerate(stops):
        status = train_in_subprocess(get_toy_overrides(*STATEFUL_OVERRIDES, out=directory), **environment)
        assert status == expected_status
        assert read_saved_step(directory) == expected_step
        assert not (directory / "result.json").exists()
        directory = directory.rename(f"moved{index}")
    with (directory / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3')  # A partly written row.

    seqlab.train(get_toy_overrides(*STATEFUL_OVERRIDES, out=directory))
    assert have_same_weights(directory, uninterrupted)
    assert have_same_weights(directory, uninterrupted, "best")
    assert read_history(directory) == read_history(uninterrupted)
    assert read_history(directory)[0]["train/probe"] == 4
    for key in ("metrics", "train_items", "best_step"):
        assert read_run_json(directory)[key] == read_run_json(uninterrupted)[key]
    restarts = read_run_json(directory, "provenance.json")["restarts"]
    assert [restart["step"] for restart in restarts] == [step for _, _, step in stops]


def test_sigkill_loses_only_the_updates_since_the_timed_save(uninterrupted):
    overrides = get_toy_overrides(*STATEFUL_OVERRIDES, "trainer.save_minutes=0")
    assert train_in_subprocess(overrides, PROBE_SIGNAL="6 SIGKILL") == SIGKILL_STATUS
    assert read_saved_step("run") == 5
    seqlab.train(get_toy_overrides(*STATEFUL_OVERRIDES))
    assert have_same_weights("run", uninterrupted)
    assert read_history("run") == read_history(uninterrupted)


def test_a_full_disk_leaves_the_previous_checkpoint_intact(uninterrupted):
    overrides = get_toy_overrides(*STATEFUL_OVERRIDES)
    assert train_in_subprocess(overrides, PROBE_DISK_FULL="9 now") == 2
    assert read_saved_step("run") == 7
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    seqlab.train(overrides)
    assert have_same_weights("run", uninterrupted)


def test_activation_checkpointing_gives_the_same_weights(uninterrupted):
    seqlab.train(get_toy_overrides(*STATEFUL_OVERRIDES, "trainer.activation_checkpointing=true"))
    assert have_same_weights("run", uninterrupted)


def test_training_restores_the_signal_handlers():
    expected_handlers = [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]
    seqlab.train(get_toy_overrides("trainer.max_steps=1"))
    assert [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)] == expected_handlers


def test_a_second_command_in_the_same_run_directory_raises():
    first_process = start_command("train", *get_toy_overrides(*PROBE), PROBE_WAIT="2 barrier")
    try:
        wait_until(lambda: list(Path().glob("barrier.*")))
        with pytest.raises(SeqlabError, match="Another command is working in run"):
            seqlab.train(get_toy_overrides(*PROBE))
    finally:
        Path("barrier").touch()
    assert wait_for_exit_status(first_process) == 0


def test_a_resume_accepts_only_changes_that_cannot_affect_the_result():
    write_tsv("a.tsv", generate_toy_pairs(60))
    overrides = get_parallel_overrides("data.train=a.tsv")
    train_until_step(overrides, 3)
    for change in ("optim.lr=0.1", "seed=1", "trainer.accumulate_grad_batches=2", "trainer.precision=bf16-mixed"):
        key, _, _ = change.partition("=")
        with pytest.raises(SeqlabError, match=key):
            seqlab.train([*overrides, change])

    shutil.copy("a.tsv", "copy.tsv")
    write_tsv("a.tsv", generate_toy_pairs(61))
    with pytest.raises(SeqlabError, match="other data"):
        seqlab.train(overrides, stale="keep")

    seqlab.train([*overrides, "data.train=copy.tsv", "trainer.log_every_n_steps=1"])
    assert read_run_json("run", "provenance.json")["restarts"][0]["changed"] == ["trainer.log_every_n_steps: 20 -> 1"]


def test_a_run_resumes_from_the_last_checkpoint_and_tests_the_best(monkeypatch):
    monkeypatch.setenv("PROBE_LOSSES", json.dumps({2: 1, 4: 2, 6: 3, 8: 4}))
    selection = ["trainer.monitor=val/loss", "trainer.val_check_interval=2", "trainer.patience=3"]
    overrides = get_toy_overrides(*PROBE, *selection, "trainer.max_steps=20")
    train_until_step(overrides, 6)
    best_weights = load_weights("run", "best")

    run = seqlab.train(overrides)
    assert read_run_json("run", "provenance.json")["restarts"][0]["step"] == 6
    assert run.result["steps"] == 8
    assert run.result["best_step"] == 2
    assert run.result["metrics"]["val/loss"] == 1
    assert_close(load_weights("run", "best"), best_weights, atol=0, rtol=0)
    assert not torch.equal(best_weights["embeddings.0.weight"], load_weights("run")["embeddings.0.weight"])
    assert run.result["metrics"]["test/loss"] == pytest.approx(run.evaluate()["metrics"]["test/loss"])
    with pytest.raises(SeqlabError, match="patience"):
        run.extend(30)


# The state of a user's callbacks, schedulers and modules

EPOCH_STATE_CODE = """
    from lightning import Callback
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    class Anneal(Callback):
        size = 0.5
        def on_train_epoch_start(self, trainer, task):
            task.label_smoothing = self.size = self.size / 2
            task.output_weight.data *= 0.9
        def state_dict(self): return {"size": self.size}
        def load_state_dict(self, state): self.size = state["size"]

    class Plateau(Translation):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            scheduler = ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}
"""


@pytest.mark.parametrize(
    ("overrides", "stop_steps"),
    [
        pytest.param(["+callbacks.a._target_=mine.Anneal"], [3, 5, 15, 17], id="callback"),
        pytest.param(["task._target_=mine.Plateau", "trainer.val_check_interval=9"], [10, 28], id="scheduler"),
        pytest.param(
            ["+trainer.min_steps=25", "trainer.patience=1", "trainer.val_check_interval=4", "optim.lr=0.5"],
            [20],
            id="pending early stop",
        ),
    ],
)
def test_state_that_changes_once_in_an_epoch_resumes_exactly(overrides, stop_steps):
    overrides = [write_user_code(EPOCH_STATE_CODE), "trainer.max_steps=34", "trainer.log_every_n_steps=4", *overrides]
    seqlab.train(get_toy_overrides(*overrides, out="uninterrupted"))
    for step in stop_steps:
        train_until_step(get_toy_overrides(*overrides), step)
    seqlab.train(get_toy_overrides(*overrides))
    assert have_same_weights("run", "uninterrupted")
    assert read_history("run") == read_history("uninterrupted")


def test_callbacks_resume_exactly_at_any_index_in_an_epoch(command, monkeypatch):
    overrides = [
        *PROBE,
        "+callbacks.noisy._target_=watchers.Noisy",
        "+callbacks.noisy.size=0.001",
        "+callbacks.lr._target_=lightning.pytorch.callbacks.LearningRateMonitor",
        "trainer.max_steps=18",
        "trainer.val_check_interval=5",
        "trainer.accumulate_grad_batches=2",
        "trainer.log_every_n_steps=3",
        "+trainer.num_sanity_val_steps=1",
    ]
    last_step_of_epoch = (load_experiment(get_toy_overrides()).data.batches_per_epoch() + 1) // 2
    seqlab.train(get_toy_overrides(*overrides, out="uninterrupted"))
    for step in (2, last_step_of_epoch, 10, 18):
        monkeypatch.setenv("PROBE_SIGNAL", f"{step} SIGTERM")
        status, _, _ = command("train", *get_toy_overrides(*overrides))
        assert status == SIGTERM_STATUS
    seqlab.train(get_toy_overrides(*overrides))

    rows = read_history("run")
    assert have_same_weights("run", "uninterrupted")
    assert rows == read_history("uninterrupted")
    assert [row["step"] for row in rows if "val/loss" in row] == [5, 10, 15, 18]
    assert rows[-1]["train/batches"] == 36
    assert rows[0]["lr-MuonAdamW/pg1"] == rows[0]["train/lr"]


def test_notes_from_before_a_resume_are_printed_after_the_scores(command):
    code = write_user_code("""
        class Task(Translation):
            def on_train_batch_start(self, batch, index):
                self.encoder.train(self.global_step >= 2)
    """)
    overrides = get_toy_overrides(code, "task._target_=mine.Task")
    train_until_step(overrides, 3)
    status, output, _ = command("train", *overrides)
    result = json.loads(output)
    assert status == 0
    assert list(result)[-2:] == ["metrics", "notes"]
    (note,) = (note for note in result["notes"] if "eval mode" in note)
    assert note.endswith(": task.encoder.")

    _, output, _ = command("evaluate", "run", "--code", "code")
    evaluation = json.loads(output)
    assert list(evaluation)[-2:] == ["metrics", "notes"]
    assert note in evaluation["notes"]


# Stacks of matrices, which runs of formats 1 and 2 trained with AdamW

EXPERTS_CODE = """
    class Experts(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.stack = nn.Parameter(torch.randn(2, width, width) / width)
        def forward(self, x):
            return (x @ self.stack).sum(dim=0)

    class Model(Transformer):
        def feed_forward(self):
            return self.residual(Experts(self.width))
"""


def get_expert_overrides(out="run"):
    overrides = get_toy_overrides(write_user_code(EXPERTS_CODE), "model._target_=mine.Model", out=out)
    return [override for override in overrides if "ff_width" not in override]


def count_weights(run_directory, name_part):
    return sum(weight.numel() for name, weight in load_weights(run_directory).items() if name_part in name)


def test_a_new_run_trains_stacks_with_muon():
    result = seqlab.train(get_expert_overrides()).result
    muon_share = count_weights("run", ".branch.") / result["parameters"]
    assert result["optimizer_shares"] == pytest.approx({"Muon": muon_share, "AdamW": 1 - muon_share})
    assert not [note for note in result["notes"] if "eval mode" in note or "optimiser" in note]


def test_a_run_that_began_with_stacks_under_adamw_resumes_and_reproduces_that_way(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("seqlab.tasks.base.Task.muon_trains_3d_weights", False)
        seqlab.train(get_expert_overrides("uninterrupted"))
        train_until_step(get_expert_overrides(), 3)
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    del checkpoint["muon_trains_stacks"], checkpoint["callbacks"]["TrainingRecord"]  # As in format 2.
    torch.save(checkpoint, "run/checkpoints/last.ckpt")

    run = seqlab.train(get_expert_overrides())
    assert have_same_weights("run", "uninterrupted")
    muon_share = count_weights("run", "attention.branch.") / run.result["parameters"]
    assert run.result["optimizer_shares"]["Muon"] == pytest.approx(muon_share)
    assert run.reproduce().identical

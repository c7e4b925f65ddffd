"""When a run validates, logs and stops, and which weights it scores."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import seqlab
from seqlab.harness.trainer.checkpoints import load_checkpoint

from helpers import (
    PROBE,
    get_toy_overrides,
    have_same_weights,
    load_experiment,
    load_weights,
    read_history,
    write_user_code,
)


def read_validation_steps(run_directory):
    return [row["step"] for row in read_history(run_directory) if "val/loss" in row]


def count_training_tokens():
    data = load_experiment(get_toy_overrides()).data
    return int(data.corpus.sides[1].lengths.sum())


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 4])
def test_intervals_count_updates(accumulation):
    overrides = get_toy_overrides(
        f"data.batch_tokens={count_training_tokens() // 7 + 1}",
        f"trainer.accumulate_grad_batches={accumulation}",
        "trainer.max_steps=22",
        "trainer.val_check_interval=5",
        "trainer.log_every_n_steps=8",
    )
    assert load_experiment(overrides).data.batches_per_epoch() == 7
    seqlab.train(overrides)
    assert read_validation_steps("run") == [5, 10, 15, 20, 22]
    assert [row["step"] for row in read_history("run")] == [5, 8, 10, 15, 16, 20, 22]


@pytest.fixture(scope="module")
def two_epoch_run(isolated, tmp_path_factory):
    overrides = ["trainer.max_steps=null", "trainer.max_epochs=2", "+trainer.check_val_every_n_epoch=1"]
    return seqlab.train(get_toy_overrides(*overrides, out=tmp_path_factory.mktemp("epochs") / "run"))


def test_max_epochs_counts_passes_over_the_data(two_epoch_run):
    assert two_epoch_run.result["train_items"] == 2 * count_training_tokens()


def test_check_val_every_n_epoch_validates_at_the_end_of_each_epoch(two_epoch_run):
    epoch_length = load_experiment(get_toy_overrides()).data.batches_per_epoch()
    assert read_validation_steps(two_epoch_run.path) == [epoch_length, 2 * epoch_length]


def test_a_user_scheduler_sees_max_epochs():
    code = write_user_code("""
        class Task(Translation):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), 0.01)
                return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]
    """)
    length = ["trainer.max_steps=null", "trainer.max_epochs=3", "trainer.log_every_n_steps=15"]
    seqlab.train(get_toy_overrides(code, "task._target_=mine.Task", *length))
    assert [row["train/lr"] for row in read_history("run")] == pytest.approx([0.01, 0.0075, 0.0025])


def test_a_time_limit_stops_at_an_update_boundary_and_the_run_is_tested():
    overrides = get_toy_overrides("+trainer.max_time={seconds:0.001}", "trainer.accumulate_grad_batches=3")
    result = seqlab.train(overrides).result
    assert result["steps"] == 1
    assert result["best_step"] == 1
    assert result["counts"]["test"] == 12
    (row,) = read_history("run")
    assert row["step"] == 1
    assert row["train/items"] == result["train_items"]


@pytest.mark.slow
def test_the_weights_depend_on_the_seed_and_not_on_validation_or_the_global_generator():
    overrides_by_run = {"base": "seed=0", "validated": "trainer.val_check_interval=2", "other_seed": "seed=1"}
    for global_seed, (out, override) in enumerate(overrides_by_run.items()):
        torch.manual_seed(global_seed)
        seqlab.train(get_toy_overrides(override, "trainer.average_decay=0.5", out=out))
    assert have_same_weights("base", "validated")
    assert not have_same_weights("base", "other_seed")


@pytest.mark.slow
def test_the_tested_weights_are_the_moving_average():
    overrides = ["optim.schedule=constant", "optim.warmup=0", "trainer.average_decay=0.1"]
    seqlab.train(get_toy_overrides(*overrides, "trainer.max_steps=1", out="one"))
    seqlab.train(get_toy_overrides(*overrides, "trainer.max_steps=2", out="two"))
    first_weights = load_weights("one")
    second_weights = load_weights("two")
    expected = {}
    for name, initial in load_experiment(get_toy_overrides()).build_task().state_dict().items():
        expected[name] = 0.1 * (0.1 * initial + 0.9 * first_weights[name]) + 0.9 * second_weights[name]
    assert_close(load_weights("two", "best"), expected)


@pytest.mark.parametrize(
    ("variable", "value", "expected_steps"),
    [
        pytest.param("PROBE_LOSSES", '{"2": 5, "4": NaN}', 4, id="validation"),
        pytest.param("PROBE_NAN", "3 now", 3, id="training"),
    ],
)
def test_a_nan_loss_ends_the_run_as_diverged_and_is_never_the_best(
    variable, value, expected_steps, monkeypatch, command
):
    monkeypatch.setenv(variable, value)
    overrides = [*PROBE, "trainer.monitor=val/loss", "trainer.val_check_interval=2", "trainer.max_steps=20"]
    status, output, _ = command("train", *get_toy_overrides(*overrides))
    result = json.loads(output, parse_constant=pytest.fail)
    assert status == 0
    assert result["status"] == "diverged"
    assert result["steps"] == expected_steps
    assert result["metrics"] == {}
    assert load_checkpoint(Path("run/checkpoints/best.ckpt"))["global_step"] == 2


def test_too_high_a_learning_rate_diverges():
    assert seqlab.train(get_toy_overrides("optim=adamw", "optim.lr=1e30")).result["status"] == "diverged"

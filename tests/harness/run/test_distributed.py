"""Several ranks, as real processes joined by gloo on this machine."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.data.stream import TrainingBatches
from seqlab.harness import processes
from seqlab.harness.config.compose import compose
from seqlab.harness.run import distributed
from seqlab.harness.run.distributed import is_externally_launched
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.trainer.settings import TrainerSettings
from seqlab.training import collectives

from helpers import (
    PROBE,
    check_distributed_mean,
    get_toy_overrides,
    have_same_weights,
    load_experiment,
    load_weights,
    read_history,
    read_run_json,
    start_command,
    wait_for_exit_status,
)

BASE_OVERRIDES = [
    *PROBE,
    "trainer.max_steps=10",
    "trainer.val_check_interval=4",
    "trainer.average_decay=0.9",
    "search.max_length=3",
]
# Both have four micro-batches in each update.
TWO_RANK_OVERRIDES = [*BASE_OVERRIDES, "trainer.devices=2", "trainer.accumulate_grad_batches=2"]
ONE_RANK_OVERRIDES = [*BASE_OVERRIDES, "trainer.accumulate_grad_batches=4"]


def train_in_subprocess(overrides, **environment):
    """Return the exit status of `seqlab train`."""
    return wait_for_exit_status(start_command("train", *overrides, **environment))


def read_test_loss(run_directory):
    return read_run_json(run_directory)["metrics"]["test/loss"]


@pytest.mark.slow
def test_accumulation_and_ranks_give_the_clipped_gradient_of_one_batch(monkeypatch):
    overrides = [*PROBE, "model.dropout=0.0", "trainer.max_steps=1", "trainer.gradient_clip_val=0.05"]
    overrides += ["data.words=[3,30]", "data.batch_tokens=20", "data.scored_pairs=1", "seed=1"]
    experiment = load_experiment(get_toy_overrides(*overrides))
    data = experiment.data
    task = experiment.build_task()
    micro_batches = [TrainingBatches(data, 1).get_example_indices(index) for index in (0, 1)]
    item_counts = [data.count_items(indices) for indices in micro_batches]
    assert max(item_counts) >= 1.5 * min(item_counts)  # So a mean of the two means would differ.
    batch = data.collate(np.concatenate(micro_batches))
    logits = task(batch) @ task.output_weight.T
    F.cross_entropy(logits, batch.target, label_smoothing=0.1).backward()
    expected_loss = F.cross_entropy(logits, batch.target).item()
    expected_norm = torch.nn.utils.clip_grad_norm_(task.parameters(), 0.05).item()
    expected_gradients = {name: weight.grad for name, weight in task.named_parameters()}
    assert expected_norm > 0.05

    for out, override in [("accumulated", "trainer.accumulate_grad_batches=2"), ("ranks", "trainer.devices=2")]:
        monkeypatch.setenv("PROBE_GRADIENT", f"{out}.pt")
        seqlab.train(get_toy_overrides(*overrides, override, out=out))
        assert_close(torch.load(f"{out}.pt"), expected_gradients, atol=1e-8, rtol=1e-4)
        (row,) = read_history(out)
        assert row["train/grad_norm"] == pytest.approx(expected_norm, rel=1e-5)
        assert row["train/loss"] == pytest.approx(expected_loss, rel=1e-5)
    # With one test sentence, rank 1 had nothing to score.
    assert read_run_json("ranks")["metrics"] == pytest.approx(read_run_json("accumulated")["metrics"], rel=1e-4)
    assert read_run_json("ranks")["counts"] == {"test": 1, "val": 1}


@dataclass
class TracedRun:
    run: Any
    data: Any
    traces: list[list[dict]]  # For each rank, a record of each of its micro-batches.


@pytest.fixture(scope="module")
def traced_run(isolated, tmp_path_factory):
    """Two ranks train for two epochs of five micro-batches, and share an odd number of test batches."""
    directory = tmp_path_factory.mktemp("traced")
    overrides = [*PROBE, "data.scored_pairs=700", "search.max_length=3", "trainer.devices=2", "trainer.max_steps=5"]
    overrides = get_toy_overrides(*overrides, out=directory / "run")
    token_count = load_experiment(overrides).data.corpus.sides[1].lengths.sum()
    overrides.append(f"data.batch_tokens={token_count // 5 + 1}")
    data = load_experiment(overrides).data
    assert data.batches_per_epoch() == 5
    assert len(data.plan_scoring("test")) % 2 == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBE_TRACE", str(directory))
        run = seqlab.train(overrides)
    traces = []
    for rank in (0, 1):
        lines = (directory / f"rank{rank}.jsonl").read_text().splitlines()
        traces.append([json.loads(line) for line in lines])
    return TracedRun(run, data, traces)


@pytest.mark.slow
class TestTwoRanks:
    def test_each_rank_has_one_micro_batch_in_each_update(self, traced_run):
        for trace in traced_run.traces:
            assert [record["update"] for record in trace] == [1, 2, 3, 4, 5]

    def test_each_epoch_covers_the_data_once_in_a_new_order(self, traced_run):
        epoch_tokens = [[], []]
        for batch_index in range(10):
            update_index, rank = divmod(batch_index, 2)
            epoch_tokens[batch_index // 5] += traced_run.traces[rank][update_index]["targets"]
        for tokens in epoch_tokens:
            assert sorted(tokens) == sorted(traced_run.data.corpus.sides[1].tokens)
        assert epoch_tokens[0] != epoch_tokens[1]

    def test_each_micro_batch_draws_different_random_numbers(self, traced_run):
        assert len({record["random"] for trace in traced_run.traces for record in trace}) == 10

    def test_logged_test_values_are_reduced_over_all_ranks(self, traced_run):
        metrics = traced_run.run.result["metrics"]
        assert metrics["test/sentences"] == 700
        assert metrics["test/pieces"] == pytest.approx(traced_run.data.eval_sequences["test"][0].lengths.mean())

    def test_scores_and_predictions_equal_those_of_one_process(self, traced_run):
        run = traced_run.run
        expected = run.evaluate(predictions="one_process")["metrics"]
        assert {name: run.result["metrics"][name] for name in expected} == pytest.approx(expected)
        assert (run.path / "predictions/test.txt").read_bytes() == Path("one_process/test.txt").read_bytes()


@pytest.fixture(scope="module")
def uninterrupted(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted") / "run"
    seqlab.train(get_toy_overrides(*TWO_RANK_OVERRIDES, out=directory))
    return directory


@pytest.mark.slow
def test_two_ranks_resume_exactly(uninterrupted):
    overrides = get_toy_overrides(*TWO_RANK_OVERRIDES)
    assert train_in_subprocess(overrides, PROBE_SIGNAL="3 SIGTERM") == 128 + signal.SIGTERM  # Only rank 1 receives it.
    assert train_in_subprocess(overrides, PROBE_SIGNAL="6 SIGKILL launcher") == -signal.SIGKILL
    seqlab.train(overrides)
    assert have_same_weights("run", uninterrupted)
    assert have_same_weights("run", uninterrupted, "best")
    assert read_history("run") == read_history(uninterrupted)


@pytest.mark.slow
def test_one_rank_resumes_a_run_of_two_ranks_up_to_rounding(uninterrupted):
    status = train_in_subprocess(get_toy_overrides(*TWO_RANK_OVERRIDES), PROBE_SIGNAL="5 SIGINT launcher")
    assert status == 128 + signal.SIGINT
    seqlab.train(get_toy_overrides(*ONE_RANK_OVERRIDES))
    assert_close(load_weights("run"), load_weights(uninterrupted), atol=2e-3, rtol=0)
    assert read_run_json("run")["train_items"] == read_run_json(uninterrupted)["train_items"]
    assert read_test_loss("run") == pytest.approx(read_test_loss(uninterrupted), rel=1e-4)
    assert "trainer.devices: 2 -> 1" in read_run_json("run", "provenance.json")["restarts"][0]["changed"]


@pytest.mark.slow
@pytest.mark.own_server
def test_three_ranks_resume_to_identical_weights():
    """With three ranks the order of a sum matters, and the model is large enough for several of DDP's buckets."""
    overrides = [*PROBE, "trainer.devices=3", "trainer.max_steps=3", "model.width=256", "model.ff_width=1024"]
    overrides += ["data.scored_pairs=1", "search.max_length=2"]
    seqlab.train(get_toy_overrides(*overrides, out="uninterrupted"))
    assert train_in_subprocess(get_toy_overrides(*overrides), PROBE_SIGNAL="2 SIGTERM") == 128 + signal.SIGTERM
    seqlab.train(get_toy_overrides(*overrides))
    assert have_same_weights("run", "uninterrupted")


@pytest.mark.slow
def test_torchrun_gives_the_weights_of_the_builtin_launcher(uninterrupted):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["--nproc-per-node=2", "-m", "seqlab", "train", *get_toy_overrides(*TWO_RANK_OVERRIDES)]
    process = subprocess.run([*torchrun, *arguments], capture_output=True, text=True)
    assert process.stdout.count('"status": "finished"') == 1, process.stderr
    assert have_same_weights("run", uninterrupted)
    assert read_test_loss("run") == pytest.approx(read_test_loss(uninterrupted), rel=1e-4)


@pytest.mark.slow
def test_a_mean_is_reduced_over_ranks_with_unequal_counts(tmp_path):
    processes.start_fork_server()
    torch.multiprocessing.start_processes(
        check_distributed_mean, [tmp_path / "rendezvous"], 2, start_method="forkserver"
    )


# The launcher's environment


def set_launcher_environment(monkeypatch, world_size):
    """Make this process rank 0, as torchrun would."""
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(LightningEnvironment().main_port),
        "LOCAL_RANK": "0",
        "RANK": "0",
        "WORLD_SIZE": str(world_size),
    }
    monkeypatch.setattr(os, "environ", environment)


def test_a_world_size_that_differs_from_the_settings_raises(monkeypatch):
    set_launcher_environment(monkeypatch, world_size=4)
    with pytest.raises(SeqlabError, match=r"4 processes were launched, but trainer\.devices=1"):
        seqlab.train(get_toy_overrides())


@pytest.mark.slow
def test_a_launched_rank_keeps_the_configured_thread_count(monkeypatch):
    set_launcher_environment(monkeypatch, world_size=1)
    del os.environ["OMP_NUM_THREADS"]
    seqlab.train(get_toy_overrides("trainer.strategy=ddp", "trainer.threads=1", "trainer.max_steps=1"))
    assert torch.get_num_threads() == 1


def test_the_variables_of_srun_are_converted_to_those_of_torchrun(monkeypatch):
    slurm_environment = {
        "SLURM_STEP_NUM_TASKS": "8",
        "SLURM_NODEID": "1",
        "SLURM_LOCALID": "2",
        "SLURM_PROCID": "6",
        "SLURM_JOB_ID": "77",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "node[03-04]",
    }
    monkeypatch.setattr(os, "environ", slurm_environment)
    assert is_externally_launched()
    expected = {"MASTER_ADDR": "node03", "WORLD_SIZE": "8", "GROUP_RANK": "1", "LOCAL_RANK": "2", "RANK": "6"}
    assert {name: os.environ[name] for name in expected} == expected


# Messages between ranks


def test_ranks_on_gpus_exchange_messages_with_only_an_nccl_group(monkeypatch):
    set_launcher_environment(monkeypatch, world_size=1)
    backends = []
    monkeypatch.setattr(TrainerSettings, "check_device", lambda self: None)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: backends.append(backend))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    settings = Experiment(
        compose(get_toy_overrides("trainer.accelerator=cuda", "trainer.strategy=ddp"))
    ).trainer_settings
    with distributed.init_process_group(settings):
        assert distributed.run_on_rank_zero(lambda: "id") == "id"
        assert collectives.all_gather(15) == [15]
    assert backends == ["nccl"]


def test_messages_reach_every_rank_and_only_the_last_round_stays_in_the_store():
    store = dist.HashStore()

    def exchange_messages(rank):
        channel = collectives.Channel(store, rank, world_size=3)
        for step in range(50):
            assert channel.all_gather((step, rank)) == [(step, 0), (step, 1), (step, 2)]

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(exchange_messages, range(3)))  # Reading the results raises a thread's failure.
    assert store.num_keys() == 3

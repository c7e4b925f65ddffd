"""CUDA graphs on a real GPU."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from torch.testing import assert_close

import seqlab
from seqlab.data.stream import TrainingBatches
from seqlab.fast import attention, graphs
from seqlab.harness import processes
from seqlab.training.cuda_graphs import CudaGraphs

from graph_simulator import WORKLOADS, PaddingOnly, fit_weights, train_until_validation, write_inputs
from helpers import (
    ARCHITECTURES,
    get_toy_overrides,
    have_same_weights,
    list_run_directories,
    load_weights,
    read_history,
    wait_for_exit_status,
    write_study,
)

pytestmark = pytest.mark.gpu
ON_GPU = ["trainer.accelerator=cuda", "trainer.precision=auto"]
LEARNING = ["data.words=[3,3]", "data.train_pairs=1500", "data.vocab_size=1200", "data.batch_tokens=300"]
LEARNING += ["model.width=48", "optim.lr=1e-2", "trainer.max_steps=200"]


@pytest.fixture
def captures(monkeypatch):
    calls = []
    capture = graphs.GraphPool.capture

    def capture_and_count(self, function):
        calls.append(function)
        return capture(self, function)

    monkeypatch.setattr(graphs.GraphPool, "capture", capture_and_count)
    return calls


@pytest.mark.parametrize("workload", WORKLOADS)
def test_replays_equal_eager_steps_with_the_same_dropout(workload, captures, capfd):
    write_inputs(workload)
    overrides = WORKLOADS[workload]("optim=adamw", "optim.eps=1e-3")
    replayed = fit_weights(overrides, CudaGraphs(), accelerator="cuda", devices=1)
    assert "CUDA graphs" not in capfd.readouterr().err
    assert captures
    assert_close(replayed, fit_weights(overrides, PaddingOnly(), accelerator="cuda", devices=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ARCHITECTURES)
@pytest.mark.parametrize("setting", ["trainer.precision=auto", "trainer.precision=16-mixed", "trainer.strategy=ddp"])
def test_it_learns_and_its_replayed_search_equals_the_eager_one(model, setting, captures, capfd):
    run = seqlab.train(get_toy_overrides(*ON_GPU, *LEARNING, setting, "trainer.accumulate_grad_batches=2", model=model))
    assert "without CUDA graphs" not in capfd.readouterr().err
    assert captures or "ddp" in setting  # A rank is a process of its own.
    assert run.result["metrics"]["test/bleu"] > 60
    run.evaluate(["trainer.cuda_graphs=false"], predictions="eager")
    assert Path("eager/test.txt").read_text() == Path("run/predictions/test.txt").read_text()


class RaiseOnSync(Callback):
    """From the tenth batch to the fourteenth, nothing is compared or logged."""

    def on_train_batch_end(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if 9 <= trainer.global_step < 14 else "default")


def test_a_step_never_synchronises_with_the_host(monkeypatch):
    try:
        overrides = get_toy_overrides("data.train_pairs=3000", "data.words=[3,3]")
        # One shape needs one capture.
        monkeypatch.setattr(TrainingBatches, "get_example_indices", lambda self, index: np.arange(20))
        cuda_graphs = CudaGraphs()
        fit_weights(
            overrides, cuda_graphs, RaiseOnSync(), steps=15, accelerator="cuda", devices=1, precision="bf16-mixed"
        )
        assert not cuda_graphs.has_warned
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("model", ["bahdanau", "transformer"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_deterministic_mode_resumes_to_identical_weights(model, precision, capfd):
    overrides = [*ON_GPU, f"trainer.precision={precision}", "trainer.deterministic=true", "trainer.max_steps=30"]
    overrides += ["trainer.average_decay=0.9", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=8"]
    for out, train, status in [("a", seqlab.train, 0), ("b", train_until_validation, 143), ("b", seqlab.train, 0)]:
        assert (
            wait_for_exit_status(
                processes.start_process(partial(train, get_toy_overrides(*overrides, out=out, model=model)), 1, {}, 9)
            )
            == status
        )
    assert "without CUDA graphs" not in capfd.readouterr().err
    assert have_same_weights("a", "b")
    assert read_history("a") == read_history("b")


def test_training_graphs_outlive_many_searches(capfd):
    seqlab.train(get_toy_overrides(*ON_GPU, "trainer.max_steps=80", "trainer.val_check_interval=2"))
    assert "without CUDA graphs" not in capfd.readouterr().err


def test_runs_that_share_a_card_end_as_they_do_alone(command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    for name in ("torch.get_num_threads", "seqlab.harness.study.local.count_usable_cores"):
        monkeypatch.setattr(name, lambda: 3)
    write_study(get_toy_overrides(*ON_GPU, "trainer.deterministic=true", "trainer.threads=1"), seeds=[0, 1, 2])
    for options in (["--jobs", "3"], ["--out", "alone"]):
        status, _, error = command("study", "s.yaml", *options)
        assert status == 0
        assert "capacity for" not in error
    assert not any("without CUDA graphs" in log.read_text() for log in Path("runs/s/logs").glob("*.log"))
    for run_directory in list_run_directories():
        assert_close(load_weights(run_directory), load_weights(Path("alone/runs", run_directory.name)), atol=0, rtol=0)


@pytest.mark.parametrize("is_masked", [False, True])
def test_attention_takes_more_sequences_than_a_fused_kernel(is_masked):
    q = torch.randn(70_000, 1, 4, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(len(q), 1, 1, 4, dtype=torch.bool, device="cuda") if is_masked else None
    output = attention.compute_attention(q, q, q, mask, 0.0, False, 0.25)
    output.sum().backward()
    assert_close(output, (q @ q.mT * 0.25).softmax(dim=-1) @ q, atol=0.1, rtol=0.05)

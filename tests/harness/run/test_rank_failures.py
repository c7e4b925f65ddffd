"""One rank fails, or skips parameters, while the others continue."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run import distributed
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.trainer.signals import RankSignalInterrupt, SignalInterrupt
from seqlab.training import collectives

import graph_simulator
from helpers import USER_CODE, get_toy_overrides, load_weights, write_study


@pytest.fixture
def destroyed_groups(monkeypatch):
    """Make this process rank 0 of a simulated group of two. The list gets one item for each destroyed group."""
    calls = []
    monkeypatch.setattr(os, "environ", os.environ | {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "2"})
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 2)]))
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroyed"))
    return calls


def join_group():
    return distributed.init_process_group(Experiment(compose(get_toy_overrides("trainer.devices=2"))).trainer_settings)


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    "error", [ZeroDivisionError(), SeqlabError("Out of memory."), RankSignalInterrupt(15), SystemExit(1)]
)
def test_a_rank_that_fails_alone_does_not_destroy_the_group(destroyed_groups, error):
    with pytest.raises(type(error)), join_group():
        raise error
    assert destroyed_groups == []


def test_ranks_that_finish_destroy_the_group(destroyed_groups):
    with join_group():
        pass
    assert len(destroyed_groups) == 1


def test_ranks_that_agree_to_stop_destroy_the_group(destroyed_groups):
    with pytest.raises(SignalInterrupt), join_group():
        raise SignalInterrupt(signal.SIGTERM)
    assert len(destroyed_groups) == 1


def test_ranks_that_raise_a_broadcast_error_destroy_the_group(destroyed_groups, monkeypatch):
    with pytest.raises(SeqlabError, match="stale"), join_group():
        monkeypatch.setattr(collectives, "all_gather", lambda value, **_: [value, None])
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_rank", lambda: 0)
        distributed.run_on_rank_zero(partial(raise_error, SeqlabError("stale")))
    assert len(destroyed_groups) == 1


@pytest.mark.slow
def test_a_study_shows_the_error_of_the_rank_that_failed_first(command):
    base = get_toy_overrides(f"code={USER_CODE}", "task._target_=ranks.FailingRank", "trainer.devices=2")
    status, _, progress = command("study", write_study(base))
    assert status == 1
    assert "failed: rank 1: ZeroDivisionError: planted" in progress
    (log,) = Path("runs/s/logs").glob("*.log")
    assert 'raise ZeroDivisionError("planted")' in log.read_text()


@pytest.mark.slow
def test_a_killed_rank_is_reported_and_not_its_peers_connection_error():
    with pytest.raises(distributed.RankError, match="rank 1 was killed by SIGKILL"):
        seqlab.train(get_toy_overrides(f"code={USER_CODE}", "task._target_=ranks.KilledRank", "trainer.devices=2"))


@pytest.mark.slow
def test_parameters_that_a_step_skips_get_the_gradients_of_one_process():
    base_overrides = [
        f"code={USER_CODE}",
        "task._target_=ranks.Experts",
        "optim.weight_decay=0.1",
        "data.scored_pairs=2",
    ]
    seqlab.train(get_toy_overrides(*base_overrides, "trainer.accumulate_grad_batches=4", out="one_process"))
    expected = torch.load("gradients.pt")
    seqlab.train(
        get_toy_overrides(*base_overrides, "trainer.accumulate_grad_batches=2", "trainer.devices=2", out="ranks")
    )
    assert_close(torch.load("gradients.pt"), expected, atol=1e-5, rtol=1e-3)
    assert len({frozenset(gradients) for gradients in expected}) > 1  # The used experts differ between updates.
    assert not any("unused" in gradients for gradients in expected)
    assert torch.equal(load_weights("ranks")["unused"], torch.ones(2, 2))  # No weight decay was applied either.


@pytest.mark.slow
def test_replayed_steps_with_an_unused_parameter_train_on_two_ranks():
    base_overrides = [
        f"code={USER_CODE}",
        "task._target_=ranks.UnusedParameter",
        "model.dropout=0.0",
        "trainer.max_steps=3",
    ]
    overrides = get_toy_overrides(*base_overrides, "trainer.devices=2", "trainer.cuda_graphs=true")
    settings = Experiment(compose(overrides)).trainer_settings
    assert distributed.launch_ranks(partial(graph_simulator.train_with_graphs, overrides), settings) >= 3
    actual = torch.load("gradients.pt")
    seqlab.train(get_toy_overrides(*base_overrides, "trainer.accumulate_grad_batches=2", out="one_process"))
    assert_close(actual, torch.load("gradients.pt"), atol=1e-5, rtol=1e-3)

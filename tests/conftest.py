import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import seqlab
from seqlab.harness import processes
from seqlab.harness.cli import main

import graph_simulator
from forked import start_sharing_the_server
from helpers import get_toy_overrides

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        assert item.get_closest_marker("real_data") or "real_data" not in item.fixturenames, f"Mark {item.name}."
        if item.get_closest_marker("real_data") and not os.environ.get("SEQLAB_DATA"):
            item.add_marker(pytest.mark.skip(reason="SEQLAB_DATA is not set"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test reads the user's W&B login, or writes to the user's caches."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("SEQLAB_CACHE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def hide_real_data_from_unmarked_tests(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("real_data"):
        monkeypatch.setenv("SEQLAB_DATA", str(tmp_path / "no data"))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # `code=` adds to it.


@pytest.fixture(autouse=True)
def share_fork_server(request, monkeypatch):
    if not request.node.get_closest_marker("own_server"):
        monkeypatch.setattr(processes, "start_process", partial(start_sharing_the_server, processes.start_process))


@pytest.fixture(scope="session")
def trained(isolated, tmp_path_factory):
    """A finished run that has learnt something. Tests must not modify it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    learning = ["model.width=32", "optim.lr=2e-2", "trainer.max_steps=120", "search.max_length=30"]
    return seqlab.train(get_toy_overrides(*learning, "data.train_pairs=2000", "data.vocab_size=1200", out=out))


@pytest.fixture
def simulated_graphs(monkeypatch):
    """Simulate CUDA graphs on the CPU, and yield the class that counts captures and replays."""
    graph_simulator.install(monkeypatch.setattr)
    # oneDNN's LSTM has a workspace that cannot be copied.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield graph_simulator.Simulated


@pytest.fixture
def real_data():
    return Path(os.environ["SEQLAB_DATA"])


@pytest.fixture
def command(monkeypatch, capfd):
    """Run `seqlab ...` in this process, and return its status, standard output and standard error."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["seqlab", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capfd.readouterr()

    return run

"""The real W&B client in online mode, against a mock server that each test starts on loopback."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

import seqlab
from seqlab import SeqlabError
from seqlab.harness.run.wandb_logger import import_wandb
from seqlab.utils.config import get_package_resource

from helpers import (
    PROBE,
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    read_history,
    read_run_json,
    write_study,
    write_tsv,
    write_user_code,
)
from wandb_server import API_KEY, MockWandbServer

pytestmark = pytest.mark.slow

ONLINE_OVERRIDES = ["wandb.mode=online", "trainer.log_every_n_steps=2"]


def log_in(server, key):
    """Write what `wandb login --host` writes: the host to the settings file, and the key to .netrc."""
    import_wandb().teardown()
    Path("settings").write_text(f"[default]\nbase_url = {server.url}\n")
    Path("netrc").write_text(f"machine {urlsplit(server.url).netloc}\n  login user\n  password {key}\n")
    assert urlsplit(import_wandb().setup().settings.base_url).hostname == "127.0.0.1"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(Path.cwd()))
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    monkeypatch.setenv("WANDB_DATA_DIR", str(Path("home").absolute()))
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "30")
    with MockWandbServer() as server:
        log_in(server, API_KEY)
        yield server
        server.accepts_uploads.set()
        import_wandb().teardown()


def read_run_id(run_directory):
    return read_run_json(run_directory, "provenance.json")["id"]


def test_a_resumed_run_reaches_a_self_hosted_server_with_each_step_once(server, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    monkeypatch.setenv("WANDB_NAME", "named")
    overrides = get_toy_overrides(*PROBE, *ONLINE_OVERRIDES, "wandb.log_model=true")
    monkeypatch.setenv("PROBE_SIGNAL", "3 SIGTERM")
    with pytest.raises(SystemExit):
        seqlab.train(overrides)
    result = seqlab.train(overrides).result
    run_id = read_run_id("run")
    assert import_wandb().setup().settings.base_url == server.url
    assert list(server.runs) == [run_id]
    assert server.runs[run_id]["displayName"] == "named"
    assert server.runs[run_id]["tags"] == ["a", "b"]
    assert server.get_training_steps(run_id) == [2, 4, 6]
    assert [row["step"] for row in read_history("run")] == [2, 4, 6]
    assert {name: server.summaries[run_id][name] for name in result["metrics"]} == pytest.approx(result["metrics"])
    assert server.files[f"model-{run_id}/checkpoints/best.ckpt"] == Path("run/checkpoints/best.ckpt").read_bytes()
    assert server.exit_codes[run_id] == 0


@pytest.mark.parametrize(("key", "message"), [("b" * 40, "does not accept your W&B key"), ("short", "not valid")])
def test_a_wrong_key_raises_before_training(server, key, message):
    log_in(server, key)
    with pytest.raises(SeqlabError, match=message):
        seqlab.train(get_toy_overrides(*ONLINE_OVERRIDES))
    assert not Path("run").exists()


def test_a_missing_login_raises_before_training(server):
    Path("netrc").unlink()
    with pytest.raises(SeqlabError, match=f"not logged in to {server.url}"):
        seqlab.train(get_toy_overrides(*ONLINE_OVERRIDES))
    assert not Path("run").exists()


def test_the_wait_for_an_unresponsive_server_times_out(server, monkeypatch, command):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    log_in(server, API_KEY)
    server.accepts_uploads.clear()
    status, output, progress = command("train", *get_toy_overrides(*ONLINE_OVERRIDES))
    assert status == 0
    assert json.loads(output)["status"] == "finished"
    assert "seqlab upload" in progress
    assert not server.exit_codes


def test_a_run_that_failed_to_upload_can_be_uploaded_after_it_has_moved(server, command):
    server.rejects_runs = True
    result = seqlab.train(get_toy_overrides(*ONLINE_OVERRIDES, "wandb.log_model=true")).result
    run_id = read_run_id("run")
    Path("run").rename("moved")
    status, _, error = command("upload", "moved")
    assert status == 2
    assert "is not fully uploaded: permission denied" in error
    server.rejects_runs = False
    for _ in range(2):
        status, _, _ = command("upload", "moved", "wandb.project=later")
        assert status == 0
        assert server.get_training_steps(run_id) == [2, 4, 6]
    assert server.runs[run_id]["project"] == "later"
    assert {name: server.summaries[run_id][name] for name in result["metrics"]} == pytest.approx(result["metrics"])
    assert server.files[f"model-{run_id}/checkpoints/best.ckpt"] == Path("moved/checkpoints/best.ckpt").read_bytes()


@pytest.mark.parametrize("http_status", [409, 410])  # The client retries the first until its timeout.
def test_a_run_that_was_deleted_on_the_server_is_uploaded_under_one_new_id(server, monkeypatch, http_status):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    log_in(server, API_KEY)
    seqlab.train(get_toy_overrides("trainer.log_every_n_steps=2"))
    server.deleted_ids = {read_run_id("run")}
    server.deleted_status = http_status
    for _ in range(2):
        seqlab.upload("run")
    (new_id,) = server.runs
    assert new_id != read_run_id("run")
    assert server.get_training_steps(new_id) == [2, 4, 6]


def test_the_summary_has_the_notes_by_split_in_training_and_in_an_upload(server):
    result = seqlab.train(get_toy_overrides(*ONLINE_OVERRIDES, "search.max_length=1")).result
    run_id = read_run_id("run")
    summaries = [server.summaries.pop(run_id)]
    seqlab.upload("run")
    summaries.append(server.summaries[run_id])
    for summary in summaries:
        assert summary["notes"].splitlines() == result["notes"]
        assert "outputs were ended by the length limit" in summary["test/notes"]
        assert "greedy" in summary["val/notes"]
        assert "greedy" not in summary["test/notes"]


def test_wandb_log_in_a_callback_reaches_the_run_and_never_fails_the_training(server):
    code = write_user_code("""
        import wandb
        from lightning import Callback

        class LogsToWandb(Callback):
            def on_train_batch_end(self, trainer, *_):
                wandb.log({"custom": trainer.global_step})
    """)
    callback = [code, "+callbacks.custom._target_=mine.LogsToWandb"]
    seqlab.train(get_toy_overrides(*callback, out="disabled"))
    seqlab.train(get_toy_overrides(*callback, *ONLINE_OVERRIDES))
    rows = server.history[read_run_id("run")]
    assert [row["custom"] for row in rows if "custom" in row] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in rows if "train/loss" in row] == [2, 4, 6]
    server.rejects_runs = True
    assert seqlab.train(get_toy_overrides(*callback, *ONLINE_OVERRIDES, out="rejected")).result["status"] == "finished"
    assert import_wandb().run is None


def test_the_callers_active_run_stays_open_and_global(server):
    wandb = import_wandb()
    with wandb.init(project="outer") as outer_run:
        seqlab.train(get_toy_overrides(*ONLINE_OVERRIDES))
        assert wandb.run is outer_run
        assert outer_run.id not in server.exit_codes
    assert server.get_training_steps(read_run_id("run")) == [2, 4, 6]


def test_both_printed_commands_upload_only_the_current_runs_of_a_study(server, command):
    base = get_parallel_overrides("data.train=a.tsv", "wandb.mode=offline", "wandb.log_model=true")
    for pair_count in (60, 70):
        write_tsv("a.tsv", generate_toy_pairs(pair_count))
        _, _, progress = command("study", write_study(base), "--stale", "rerun")
    current_run, archived_run = sorted(Path("runs/s/runs").iterdir())
    expected_ids = {read_run_id(current_run), read_run_json("runs/s", "study.json")["id"]}
    assert read_run_id(archived_run) not in expected_ids
    assert not [path for path in Path("home").rglob("*") if path.is_file()]  # Nothing is staged outside.

    sync_command = shlex.split(re.search(r"wandb sync .*", progress)[0])
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    subprocess.run([sys.executable, "-m", *sync_command], check=True, env=environment, capture_output=True, timeout=60)
    assert server.runs.keys() == expected_ids
    assert f"model-{read_run_id(current_run)}/checkpoints/best.ckpt" in server.files

    server.runs.clear()
    Path("runs/s").rename("moved")
    status, _, _ = command("upload", "moved")
    assert status == 0
    assert server.runs.keys() == expected_ids
    assert {run["groupName"] for run in server.runs.values()} == {"s"}


def test_an_agent_starts_one_run_for_each_trial_of_the_builtin_sweep(server, monkeypatch):
    sweep = yaml.safe_load((get_package_resource("experiments") / "sweep.yaml").read_text())
    overrides = [override for override in get_toy_overrides() if not override.startswith(("out=", "wandb."))]
    sweep["command"][2:3] = overrides
    server.sweep_yaml = yaml.safe_dump(sweep)
    trials = {"trial1": {"optim.lr": 1e-05, "model.dropout": 0.2}, "trial2": {"optim.lr": 0.02, "model.dropout": 0}}
    assert trials["trial1"].keys() == sweep["parameters"].keys()
    server.pending_trials = dict(trials)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    agent_command = [sys.executable, "-m", "wandb", "agent", "--count", "1", "team/paper/abc"]
    agents = [subprocess.Popen(agent_command) for _ in trials]
    assert [agent.wait(120) for agent in agents] == [0, 0]
    assert server.runs.keys() == trials.keys()
    for run_id, settings in trials.items():
        run = seqlab.load(f"runs/sweep-abc/{run_id}")
        server_run = server.runs[run_id]
        assert run.config["optim"]["lr"] == settings["optim.lr"]
        assert run.config["model"]["dropout"] == settings["model.dropout"]
        assert server_run["project"] == "paper"
        assert server_run["sweep"] == "abc"
        assert json.loads(server_run["config"])["optim.lr"]["value"] == settings["optim.lr"]
        assert server.summaries[run_id][sweep["metric"]["name"]] == run.result["metrics"]["val/bleu"]

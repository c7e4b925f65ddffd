"""Submitting jobs to Slurm, and requeueing them. Shell scripts and submitit's local executor replace Slurm."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit
import torch.distributed as dist
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.plugins.environments import LightningEnvironment
from submitit.core.utils import DelayedSubmission, JobPaths

import seqlab
from seqlab import SeqlabError
from seqlab.harness.study import jobs, slurm
from seqlab.harness.study.plan import StudyPlan
from seqlab.harness.study.records import JobFilePaths
from seqlab.harness.study.slurm import SlurmLauncher
from seqlab.harness.study.spec import read_spec
from seqlab.harness.trainer.checkpoints import load_checkpoint

from helpers import (
    PROBE,
    get_toy_overrides,
    list_run_directories,
    read_history,
    read_run_json,
    wait_until,
    write_study,
)


@pytest.fixture(autouse=True)
def write_program(use_temporary_directory, monkeypatch):
    """Put stubs of Slurm's commands first on the PATH, and return a function that replaces one by a shell script.

    By default, sbatch accepts a job and does not run it.
    """
    directory = Path("bin").absolute()
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(SlurmLauncher, "poll_seconds", 0)

    def write_script(name, body):
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)

    write_script("sbatch", 'cp "$1" submitted.sh; echo Submitted batch job 7')
    for name in ("squeue", "srun", "scancel", "scontrol", "sacct"):
        write_script(name, "")
    return write_script


@pytest.fixture
def stub_job():
    """A job with only its files. The signal handlers that executing it changes are restored afterwards."""
    Path("logs").mkdir()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR2, signal.SIGTERM)}
    yield SimpleNamespace(paths=JobFilePaths(Path(), "run"))
    for number, handler in handlers.items():
        signal.signal(number, handler)


def read_options(text, *overrides):
    Path("s.yaml").write_text(f"slurm: {text}\n")
    return read_spec("s.yaml", overrides).slurm


def create_launcher(options):
    return SlurmLauncher(Path("out"), options, max_parallel_jobs=None, stale_policy="refuse")


def submit_script(options):
    """Return the lines of the batch script for `options`."""
    create_launcher(options).create_executor(slurm._Resources(tasks_per_node=2)).submit(print)
    return Path("submitted.sh").read_text().splitlines()


def test_options_reach_the_batch_script_unchanged():
    text = (
        "{account: '0123', qos: 010, exclusive: true, setup: ['export A=1,2', true], time: 1:30:00,"
        " additional_parameters: {nice: 5, licenses: 'a:1,b:2', no-kill: true}}"
    )
    lines = submit_script(read_options(text, "slurm.additional_parameters.reservation=007", "slurm.comment='true'"))
    flags = ["account=0123", "qos=010", "exclusive", "time=90", "nice=5", "licenses=a:1,b:2", "no-kill"]
    for flag in [*flags, "reservation=007", "comment=true"]:
        assert f"#SBATCH --{flag}" in lines
    assert {"export A=1,2", "true"} <= set(lines)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("019:,.-_ =aeflnrstux'[]#", max_size=8) | st.sampled_from(["true", "null", "no", "5", "1e3"]))
def test_quoted_text_is_kept(text):
    options = {"account": text, "setup": [text], "additional_parameters": {"comment": text}}
    assert read_options(yaml.safe_dump(options, default_flow_style=True, default_style='"')) == options


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{}", ["--cpus-per-task=2"]),
        ("{cpus_per_task: 8, srun_args: [-m, 4]}", ["--cpus-per-task=8", "-m", "4"]),
        ("{additional_parameters: {cpus-per-task: 6}}", ["--cpus-per-task=6"]),
        ("{cpus_per_gpu: 4, gpus_per_task: 1}", []),
    ],
)
def test_srun_kills_the_other_ranks_and_gets_the_cpu_count(text, expected):
    (line,) = (line for line in submit_script(read_options(text)) if line.startswith("srun"))
    arguments = shlex.split(line)
    assert arguments[arguments.index("--kill-on-bad-exit=1") + 1 : arguments.index("-u") - 1] == expected


def test_an_option_of_the_wrong_type_is_named():
    with pytest.raises(SeqlabError, match=r"slurm\.setup='module load cuda' must be of type list"):
        submit_script(read_options("{setup: module load cuda}"))


@pytest.mark.parametrize(
    ("time_limit", "expected"), [(10, 10), ("4:30", 5), ("1:30:00", 90), ("2-12", 3600), ("1-0:05", 1445)]
)
def test_the_time_limit_is_converted_to_minutes(time_limit, expected):
    assert create_launcher({"time": time_limit}).options["time"] == expected


@pytest.mark.parametrize(("minutes", "expected_seconds"), [(5, 60), (10, 120), (90, 600), (3600, 600)])
def test_the_warning_time_grows_with_the_time_limit(minutes, expected_seconds):
    assert create_launcher({"time": minutes}).options["signal_delay_s"] == expected_seconds


@pytest.mark.slow
def test_a_job_without_any_output_is_reported_as_such(command):
    status, _, progress = command("study", write_study(), "--slurm")
    assert status == 1
    assert "wrote no error output" in progress


@pytest.mark.slow
def test_a_failure_of_the_batch_script_is_reported_with_its_output_file(write_program, command):
    write_program("sbatch", 'sh "$1" 2> runs/s/slurm/8_0_log.err; echo Submitted batch job 8')
    status, _, progress = command("study", write_study(slurm={"setup": ["no_such_program || exit 1"]}), "--slurm")
    assert status == 1
    (line,) = (line for line in progress.splitlines() if line.startswith("[1/1]"))
    assert "runs/s/slurm/8_0_log.err" in line
    assert "no_such_program" in line
    (log,) = Path("runs/s/logs").glob("*.log")
    assert "no_such_program" in log.read_text()


def test_only_the_first_error_of_a_job_is_recorded(stub_job, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, error in [("1", ValueError("two\nlines")), ("0", RuntimeError("Connection closed by peer"))]:
        monkeypatch.setenv("RANK", rank)
        jobs._record_error(stub_job, error)
    assert stub_job.paths.exception_path.read_text() == "rank 1: ValueError: two lines"


@pytest.mark.parametrize("failing_rank", ["this", "other"])
def test_a_failed_job_is_not_requeued_at_its_time_limit(stub_job, monkeypatch, failing_rank):
    def execute_job(job, stale):
        if failing_rank == "other":
            job.paths.exception_path.write_text("rank 1: ZeroDivisionError")
        try:
            os.kill(os.getpid(), signal.SIGUSR2)
            for _ in range(3000):  # A signal that arrives just before one long sleep would not interrupt it.
                time.sleep(0.01)
        except SystemExit:
            if failing_rank == "this":
                raise ZeroDivisionError from None
            raise

    monkeypatch.setattr(slurm, "execute_job", execute_job)
    requeue_calls = []
    signal.signal(signal.SIGUSR2, lambda *_: requeue_calls.append("requeued"))
    with pytest.raises(ZeroDivisionError if failing_rank == "this" else SystemExit):
        slurm._RequeueingTask(warning_seconds=5)(stub_job, "refuse")
    assert requeue_calls == []


def test_a_job_is_requeued_in_time_if_its_validation_exceeds_the_warning_time(stub_job, monkeypatch):
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=60))

    def run_long_validation(job, stale):
        signal.signal(signal.SIGTERM, lambda *_: None)  # As in training, which saves only after the validation.
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR2]).start()
        store.get("requeued")  # Like a wait for another rank, this blocks Python's signal handlers.

    monkeypatch.setattr(slurm, "execute_job", run_long_validation)
    signal.signal(signal.SIGUSR2, lambda *_: store.set("requeued", "yes"))
    slurm._RequeueingTask(warning_seconds=0.1)(stub_job, "refuse")
    assert store.check(["requeued"])


def start_rank(rank, port):
    """Start one of the two ranks of job 7, as srun would. It waits at update 3 until the file `barrier` exists."""
    environment = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NODEID": "0",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_LOCALID": str(rank),
        "SLURM_PROCID": str(rank),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "SUBMITIT_EXECUTOR": "slurm",
        "PROBE_WAIT": "3 barrier",
    }
    return subprocess.Popen([sys.executable, "-m", "submitit.core._submit", "slurm"], env=os.environ | environment)


@pytest.mark.slow
def test_at_the_time_limit_all_ranks_wait_for_the_save_before_the_requeue(write_program):
    spec = read_spec(write_study(get_toy_overrides(*PROBE, "trainer.devices=2")), [])
    (job,) = StudyPlan(spec, Path("out").absolute()).list_seed_jobs()
    job.paths.log_path.parent.mkdir(parents=True)
    submission = DelayedSubmission(slurm._RequeueingTask(warning_seconds=600), job, "refuse")
    submission.set_timeout(60, 3)
    Path("slurm").mkdir()
    submission.dump(JobPaths("slurm", "7").submitted_pickle)
    write_program(
        "scontrol", f'cp {job.paths.directory.last_checkpoint_path} saved.ckpt\necho "$@" > scontrol_arguments'
    )

    port = LightningEnvironment().main_port
    ranks = [start_rank(0, port), start_rank(1, port)]
    try:
        wait_until(lambda: len(list(Path().glob("barrier.*"))) == 2)
        for process in ranks:
            process.send_signal(signal.SIGUSR2)
        time.sleep(0.5)  # The signal must be handled before the ranks continue.
        Path("barrier").touch()
        ranks[0].wait(120)
        assert Path("scontrol_arguments").read_text() == "requeue 7\n"
        assert load_checkpoint(Path("saved.ckpt"))["global_step"] == 3
        assert ranks[1].poll() is None
    finally:
        for process in ranks:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_requeued_job_has_the_history_of_an_uninterrupted_run(command, monkeypatch):
    """submitit's local executor requeues a job as Slurm does."""
    handles = []

    class RecordingExecutor(submitit.LocalExecutor):
        def map_array(self, *arguments):
            submitted = super().map_array(*arguments)
            handles.extend(submitted)
            return submitted

    def create_executor(self, resources):
        executor = RecordingExecutor(self.output_directory.absolute())
        executor.update_parameters(timeout_min=10)
        return executor

    def query_queued_ids(self):
        return {handle.job_id for handle in handles if not handle.done()}

    monkeypatch.setattr(SlurmLauncher, "create_executor", create_executor)
    monkeypatch.setattr(SlurmLauncher, "query_queued_ids", query_queued_ids)
    monkeypatch.setattr(SlurmLauncher, "poll_seconds", 0.2)
    monkeypatch.setenv("PROBE_SIGNAL", "3 SIGUSR2")
    status, _, progress = command("study", write_study(get_toy_overrides(*PROBE)), "--slurm")
    assert status == 0, progress
    (run_directory,) = list_run_directories()
    assert [restart["step"] for restart in read_run_json(run_directory, "provenance.json")["restarts"]] == [3]
    monkeypatch.delenv("PROBE_SIGNAL")
    seqlab.train(get_toy_overrides(*PROBE))
    assert read_history(run_directory) == read_history("run")

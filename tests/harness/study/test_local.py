"""Local processes of a study: the allocation of cores and GPUs, retries, and stop signals."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from seqlab.harness.study.local import Slot, allocate_slots

from helpers import (
    PROBE,
    get_toy_overrides,
    have_same_weights,
    start_command,
    wait_for_exit_status,
    wait_until,
    write_study,
    write_user_code,
)

TASK_THAT_RUNS_OUT_OF_MEMORY = """
    from pathlib import Path

    class Task(Translation):
        def on_train_batch_start(self, batch, index):
            seed = self.hparams.seed
            marker = Path(f"attempted{seed}")
            if index == 3 and (seed == 2 or not marker.exists()):
                marker.touch()
                raise torch.OutOfMemoryError("CUDA out of memory.")
"""


@pytest.mark.parametrize(
    ("max_slot_count", "core_count", "cores_per_job", "expected"), [(3, 8, 1, [2, 2, 2]), (9, 4, 2, [2, 2])]
)
def test_the_threads_are_divided_among_the_slots(max_slot_count, core_count, cores_per_job, expected):
    slots = allocate_slots(max_slot_count, core_count, [], cores_per_job, gpus_per_job=0, share_gpus=True)
    assert [slot.thread_count for slot in slots] == expected


def test_exclusive_gpus_limit_the_slot_count():
    slots = allocate_slots(4, 16, ["0", "2", "5", "7", "8"], cores_per_job=2, gpus_per_job=2, share_gpus=False)
    assert [slot.gpu_ids for slot in slots] == [["0", "2"], ["5", "7"]]


def test_shared_gpus_are_assigned_round_robin():
    slots = allocate_slots(9, 3, ["0", "2"], cores_per_job=1, gpus_per_job=1, share_gpus=True)
    assert [slot.gpu_ids for slot in slots] == [["0"], ["2"], ["0"]]


def write_probe_study():
    write_study(get_toy_overrides(*PROBE, "trainer.val_check_interval=2"), seeds=[0, 1])


def find_run(study_directory, seed):
    (run_directory,) = study_directory.glob(f"runs/*seed{seed}")
    return run_directory


@pytest.fixture(scope="module")
def uninterrupted_study(enter_project):
    with enter_project() as run_seqlab:
        write_probe_study()
        run_seqlab("study", "s.yaml")
        return Path("runs/s").absolute()


@pytest.fixture(scope="module")
def out_of_memory_study(enter_project):
    """Two slots share a GPU. Seed 1 runs out of memory once, and seed 2 always."""
    with enter_project() as run_seqlab, pytest.MonkeyPatch.context() as patch:
        slots = [Slot(1, ["0"]), Slot(1, ["0"])]
        patch.setattr("seqlab.harness.study.local.allocate_slots", lambda *_: slots)
        code = write_user_code(TASK_THAT_RUNS_OUT_OF_MEMORY)
        write_study(get_toy_overrides(code, "task._target_=mine.Task", "trainer.val_check_interval=2"), seeds=[1, 2])
        progress = run_seqlab("study", "s.yaml", "--jobs", 2, expected_status=1).stderr
        return SimpleNamespace(directory=Path("runs/s").absolute(), progress=progress, slots=slots)


@pytest.mark.slow
def test_out_of_memory_on_a_shared_gpu_is_retried_with_fewer_slots(out_of_memory_study):
    assert out_of_memory_study.progress.count("will be retried") == 2
    assert len(out_of_memory_study.slots) == 1


@pytest.mark.slow
def test_out_of_memory_on_an_unshared_gpu_is_a_failure(out_of_memory_study):
    assert out_of_memory_study.progress.count(": failed") == 1
    assert "seed 2: failed" in out_of_memory_study.progress


@pytest.mark.slow
def test_a_retried_run_has_the_weights_of_an_uninterrupted_one(out_of_memory_study, uninterrupted_study):
    assert have_same_weights(find_run(out_of_memory_study.directory, 1), find_run(uninterrupted_study, 1))


def wait_for_barrier(name):
    """Wait until a run has reached the barrier of PROBE_WAIT, and return its process id."""
    wait_until(lambda: list(Path().glob(f"{name}.*")))
    (marker,) = Path().glob(f"{name}.*")
    return int(marker.suffix[1:])


def is_running(column, value):
    """Return whether ps lists a process, other than a zombie, that has `value` in `column`."""
    listing = subprocess.run(["ps", "-A", "-o", f"{column}=,stat="], capture_output=True, text=True).stdout
    return any(line.split()[0] == str(value) and "Z" not in line for line in listing.splitlines())


def interrupt_study():
    """Send SIGINT to the study and its run at update 3, as a terminal does. Return the study's exit status."""
    study = start_command("study", "s.yaml", PROBE_WAIT="3 barrier3")
    try:
        worker_pid = wait_for_barrier("barrier3")
        os.kill(study.pid, signal.SIGINT)
        os.kill(worker_pid, signal.SIGINT)
    finally:
        Path("barrier3").touch()
    status = wait_for_exit_status(study)
    wait_until(lambda: not is_running("pid", worker_pid))
    return status


def kill_study():
    """Kill only the study's main process at update 5, and wait until its whole process group has exited."""
    arguments = [sys.executable, "-m", "seqlab", "study", "s.yaml"]
    study = subprocess.Popen(arguments, env=os.environ | {"PROBE_WAIT": "5 barrier5"}, start_new_session=True)
    try:
        wait_for_barrier("barrier5")
    finally:
        study.kill()
        Path("barrier5").touch()
    assert study.wait(120) == -signal.SIGKILL
    wait_until(lambda: not is_running("pgid", study.pid))


@pytest.fixture(scope="module")
def resumed_study(enter_project):
    """A study that was interrupted, then killed, and then completed. Neither stop may leave a process running."""
    with enter_project() as run_seqlab:
        write_probe_study()
        interrupt_status = interrupt_study()
        kill_study()
        partial_report = run_seqlab("report", "runs/s").stdout
        run_seqlab("study", "s.yaml")
        return SimpleNamespace(
            directory=Path("runs/s").absolute(), interrupt_status=interrupt_status, partial_report=partial_report
        )


@pytest.mark.slow
def test_an_interrupted_study_exits_with_the_status_of_sigint(resumed_study):
    assert resumed_study.interrupt_status == 130


@pytest.mark.slow
def test_a_killed_study_reports_its_pending_runs(resumed_study):
    assert "pending" in resumed_study.partial_report


@pytest.mark.slow
def test_a_resumed_study_has_the_results_of_an_uninterrupted_one(resumed_study, uninterrupted_study):
    assert (resumed_study.directory / "table.tex").read_text() == (uninterrupted_study / "table.tex").read_text()
    for seed in (0, 1):
        assert have_same_weights(find_run(resumed_study.directory, seed), find_run(uninterrupted_study, seed))


@pytest.mark.slow
def test_a_relocated_study_can_be_reported(resumed_study, uninterrupted_study, command):
    shutil.move(resumed_study.directory, "moved")
    try:
        status, _, error = command("report", "moved")
        losses = pd.read_csv("moved/results.csv")["test/loss"]
    finally:
        shutil.move("moved", resumed_study.directory)
    assert status == 0, error
    assert losses.equals(pd.read_csv(uninterrupted_study / "results.csv")["test/loss"])

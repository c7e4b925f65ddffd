"""Submit a study's runs as Slurm job arrays, through submitit. A run that times out saves and is requeued."""

import math
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from seqlab.errors import SeqlabError
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.resume import StalePolicy
from seqlab.harness.study.jobs import Job, execute_job
from seqlab.harness.study.launch import JobExit
from seqlab.utils.files import write_text

try:
    import submitit
except ImportError as error:
    raise SeqlabError("--slurm needs submitit. Install it with: pip install submitit") from error

_MAX_REQUEUES = 100
_MAX_WARNING_SECONDS = 600  # Slurm signals a job this long before its time limit, or a fifth of the limit if less.
_SAVING_FRACTION = 0.75  # The fraction of the warning time that is for saving. The rest is for the requeue.
_DEFAULT_ARRAY_PARALLELISM = 256
_DEFAULT_MINUTES = 60
_DEFAULT_CPUS_PER_TASK = 2
_OUTPUT_TAIL_LINES = 20  # Of each Slurm output file, copied to the log of a failed run.
_CAUSE_LINES = 3  # Of those, shown as the cause.
_OPTION_TYPES = {
    "setup": list,
    "teardown": list,
    "srun_args": list,
    "additional_parameters": dict,
    "signal_delay_s": int,
    "array_parallelism": int,
}


class _Resources(NamedTuple):
    node_count: int = 1
    tasks_per_node: int = 1
    gpus_per_node: int = 0


@dataclass
class _RequeueingTask:
    """The callable that submitit runs on every rank of a job."""

    warning_seconds: float

    def checkpoint(self, job: Job, stale_policy: StalePolicy) -> submitit.helpers.DelayedSubmission:
        """Tell submitit to requeue the same call, which resumes the run."""
        return submitit.helpers.DelayedSubmission(self, job, stale_policy)

    def __call__(self, job: Job, stale_policy: StalePolicy) -> None:
        """Execute `job`. When Slurm warns of the time limit, save first: submitit would requeue immediately."""
        requeue_handler = signal.getsignal(signal.SIGUSR2)
        requeue_lock = threading.Lock()
        error_path = job.paths.exception_path
        if os.environ.get("SLURM_PROCID", "0") == "0":
            error_path.unlink(missing_ok=True)  # A rank may have lost its peer when Slurm requeued the job.

        def requeue_once() -> None:
            if callable(requeue_handler) and not error_path.exists() and requeue_lock.acquire(blocking=False):
                requeue_handler(signal.SIGUSR2, None)  # It does nothing on ranks other than 0.

        def exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
            raise SystemExit(128 + signal_number)

        # submitit's handler ignores SIGTERM. Training installs another handler while it runs.
        ignore_sigterm = signal.signal(signal.SIGTERM, exit_on_signal)
        signal.signal(signal.SIGUSR2, lambda *_: None)
        # If a validation lasts longer than the warning time, the run resumes from the checkpoint before it.
        with _watch_for_warning(_SAVING_FRACTION * self.warning_seconds, requeue_once) as warning_received:
            try:
                execute_job(job, stale_policy)
            except SystemExit:
                if warning_received.is_set() and not error_path.exists():  # The run was stopped, and no rank failed.
                    signal.signal(signal.SIGTERM, ignore_sigterm)
                    requeue_once()
                    time.sleep(self.warning_seconds)  # Wait for the requeue: a rank that exits fails the job.
                raise


@contextmanager
def _watch_for_warning(timeout_seconds: float, on_timeout: Callable[[], None]) -> Iterator[threading.Event]:
    """On SIGUSR2, set the yielded event and send SIGTERM to this process.

    Call `on_timeout` if the block has not exited `timeout_seconds` later. A thread receives the signal, because no
    Python signal handler runs while a rank waits for another.
    """
    warning_received = threading.Event()
    block_exited = threading.Event()
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def wait_for_warning() -> None:
        with reader:
            signal_byte = None
            while signal_byte != bytes([signal.SIGUSR2]):
                signal_byte = reader.recv(1)
                if not signal_byte:  # The block has exited.
                    return
            warning_received.set()
            os.kill(os.getpid(), signal.SIGTERM)
            if not block_exited.wait(timeout_seconds):
                on_timeout()

    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=wait_for_warning, daemon=True).start()
    try:
        yield warning_received
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        block_exited.set()
        writer.close()


def _parse_minutes(time_limit: object) -> int:
    """Convert `time_limit` from any of Slurm's formats to minutes, which submitit needs to requeue a job."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time_limit))
    if not match:
        raise SeqlabError(f"slurm.time={time_limit} must be minutes, or have the form 12:00:00 or 2-00:00:00.")
    days, clock = match.groups()
    fields = list(map(int, clock.split(":")))
    if days is None and len(fields) < 3:  # Without days, the short forms are MINUTES and MINUTES:SECONDS.
        fields.insert(0, 0)
    hours, minutes, seconds = [*fields, 0, 0][:3]
    if days is not None:
        hours += 24 * int(days)
    return 60 * hours + minutes + math.ceil(seconds / 60)


def _resolve_options(user_options: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters for submitit: `user_options` with the defaults and the arguments that srun needs."""
    for name, expected_type in _OPTION_TYPES.items():
        if name in user_options and not isinstance(user_options[name], expected_type):
            raise SeqlabError(f"slurm.{name}={user_options[name]!r} must be of type {expected_type.__name__}.")
    options = dict(user_options)
    options["time"] = _parse_minutes(options.get("time", _DEFAULT_MINUTES))
    options.setdefault("signal_delay_s", min(60 * options["time"] // 5, _MAX_WARNING_SECONDS))
    sbatch_options = dict(options)
    for name, value in options.get("additional_parameters", {}).items():
        sbatch_options[name.replace("-", "_")] = value
    if "cpus_per_task" not in sbatch_options and "cpus_per_gpu" not in sbatch_options:  # Slurm accepts only one.
        options["cpus_per_task"] = sbatch_options["cpus_per_task"] = _DEFAULT_CPUS_PER_TASK
    srun_arguments = ["--kill-on-bad-exit=1"]  # Otherwise the other ranks wait for a failed one until the time limit.
    if sbatch_options.get("cpus_per_task"):  # In Slurm 22.05, srun does not inherit it from sbatch.
        srun_arguments.append(f"--cpus-per-task={sbatch_options['cpus_per_task']}")
    options["srun_args"] = [*srun_arguments, *options.get("srun_args", [])]
    return options


def _get_resources(job: Job) -> _Resources:
    trainer = Experiment(job.config).trainer_settings
    gpus_per_node = 0
    if job.config["trainer"]["accelerator"] in ("cuda", "gpu"):  # Not "auto": the login node may have no GPU.
        gpus_per_node = trainer.local_world_size
    return _Resources(trainer.num_nodes, trainer.local_world_size, gpus_per_node)


class SlurmLauncher:
    poll_seconds = 5.0

    def __init__(
        self, study_directory: Path, options: dict[str, Any], max_parallel_jobs: int | None, stale_policy: StalePolicy
    ) -> None:
        self.output_directory = study_directory / "slurm"
        self.options = _resolve_options(options)
        self._job_name = study_directory.absolute().name
        self._max_parallel_jobs = max_parallel_jobs
        self._stale_policy = stale_policy
        self._jobs_by_id: dict[str, Job] = {}
        try:
            self.create_executor(_Resources())  # Only to validate the options.
        except (RuntimeError, ValueError, NameError) as error:
            raise SeqlabError(f"Cannot use Slurm: {error}") from error

    def create_executor(self, resources: _Resources) -> submitit.Executor:
        parameters = {
            "nodes": resources.node_count,
            "ntasks_per_node": resources.tasks_per_node,
            "job_name": self._job_name,
            "array_parallelism": _DEFAULT_ARRAY_PARALLELISM,
        }
        if resources.gpus_per_node:
            parameters["gpus_per_node"] = resources.gpus_per_node
        if self._max_parallel_jobs:
            parameters["array_parallelism"] = self._max_parallel_jobs
        executor = submitit.SlurmExecutor(self.output_directory.absolute(), max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(**(parameters | self.options))
        return executor

    def query_queued_ids(self) -> set[str]:
        """Return the ids that squeue lists. submitit's query needs Slurm's accounting, which not every cluster has."""
        listing = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True)
        if listing.returncode != 0:  # A busy controller may not answer, which does not mean that the jobs have exited.
            return set(self._jobs_by_id)
        return set(listing.stdout.decode().split())

    def start_jobs(self, pending_jobs: Sequence[Job]) -> list[Job]:
        queued_ids = self.query_queued_ids()
        jobs_by_resources = defaultdict(list)
        for job in pending_jobs:
            previous_id = job.paths.slurm_id_path.read_text() if job.paths.slurm_id_path.exists() else None
            if previous_id in queued_ids:
                self._jobs_by_id[previous_id] = job  # An earlier command submitted it.
            else:
                job.paths.exception_path.unlink(missing_ok=True)
                jobs_by_resources[_get_resources(job)].append(job)
        for resources, jobs in jobs_by_resources.items():
            self._submit_array(jobs, resources)
        return list(pending_jobs)

    def collect_exits(self) -> list[JobExit]:
        exits = []
        for job_id in sorted(self._jobs_by_id.keys() - self.query_queued_ids()):
            job = self._jobs_by_id.pop(job_id)
            if job.has_result:
                exits.append(JobExit(job))
            else:
                exits.append(JobExit(job, self._collect_slurm_output(job_id, job)))
        return exits

    def stop_jobs(self, force: bool) -> None:
        if self._jobs_by_id:
            subprocess.run(["scancel", *self._jobs_by_id], check=False)
        if force:
            self._jobs_by_id.clear()

    def _submit_array(self, jobs: list[Job], resources: _Resources) -> None:
        task = _RequeueingTask(self.options["signal_delay_s"])
        try:
            handles = self.create_executor(resources).map_array(task, jobs, [self._stale_policy] * len(jobs))
        except submitit.core.utils.FailedJobError as error:
            raise SeqlabError(f"Slurm rejected the jobs. Check the study's `slurm` options.\n{error}") from error
        for job, handle in zip(jobs, handles, strict=True):
            self._jobs_by_id[handle.job_id] = job
            write_text(job.paths.slurm_id_path, handle.job_id)

    def _collect_slurm_output(self, job_id: str, job: Job) -> str:
        """Append the end of Slurm's output for `job_id` to the log of `job`.

        Return the cause of the failure, or "" if a rank has recorded its error. Failures of the batch script, of
        Python's start-up and kills by Slurm appear only in Slurm's files.
        """
        directory = self.output_directory
        extension = "err"
        if self.options.get("stderr_to_stdout"):
            extension = "out"
        cause = ""
        with job.paths.log_path.open("a", encoding="utf-8") as log:
            for path in sorted(directory.glob(f"{job_id}_*_log.{extension}")):
                lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
                if lines:
                    print(f"The end of {path}:", *lines[-_OUTPUT_TAIL_LINES:], sep="\n", file=log)
                if lines and not cause:
                    last_lines = " | ".join(lines[-_CAUSE_LINES:])
                    cause = f"Slurm job {job_id} ended without a result. {path} ends with: {last_lines}"
            if not cause:
                cause = (
                    f"Slurm job {job_id} wrote no error output to {directory}. It may have been cancelled, or the "
                    f"compute node may be unable to write there. `sacct --jobs {job_id}` shows its state."
                )
                print(cause, file=log)
        if job.paths.exception_path.exists():
            return ""
        return cause

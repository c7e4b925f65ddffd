"""Run a list of jobs with a local or Slurm launcher, and show their progress in a live table."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, Protocol

from rich.live import Live
from rich.table import Table
from rich.text import Text

from seqlab.harness.run.directory import read_metrics_rows
from seqlab.harness.study.jobs import Job
from seqlab.harness.trainer.signals import SignalInterrupt, handle_stop_signals
from seqlab.training.schedule import UNLIMITED_STEPS
from seqlab.utils.console import console
from seqlab.utils.files import write_text

_REDRAW_SECONDS = 1.0
_MAX_TABLE_ROWS = 20
_MAX_CAUSE_LENGTH = 1_100


class JobExit(NamedTuple):
    job: Job
    cause: str = ""  # The cause of a failure, if the job's error file and log do not show it.
    should_retry: bool = False  # It ran out of memory on a shared GPU, which does not count as a failure.


class Launcher(Protocol):
    poll_seconds: float

    def start_jobs(self, pending_jobs: Sequence[Job]) -> list[Job]:
        """Start the longest prefix of `pending_jobs` for which there is capacity, and return it."""

    def collect_exits(self) -> list[JobExit]:
        """Return the jobs that have exited since the last call."""

    def stop_jobs(self, force: bool) -> None:
        """Signal every job to save and exit or, with `force`, kill them all."""


def run_missing_jobs(jobs: Sequence[Job], launcher: Launcher, metric: str) -> None:
    """Run the `jobs` that have no result, continuing after failures. The progress display shows `metric`.

    After one stop signal the running jobs save and exit, and a second kills them. Both end by raising `SignalInterrupt`.
    """
    pending_jobs = [job for job in jobs if not job.has_result]
    running_jobs: list[Job] = []
    received_signals: list[int] = []
    progress = _ProgressDisplay(pending_jobs, len(jobs), metric)

    def handle_signal(signal_number: int) -> None:
        launcher.stop_jobs(force=bool(received_signals))
        received_signals.append(signal_number)

    for job in pending_jobs:
        job.paths.log_path.parent.mkdir(parents=True, exist_ok=True)
    with handle_stop_signals(handle_signal), Live(console=console, auto_refresh=False, transient=True) as live:
        while (running_jobs and len(received_signals) < 2) or (pending_jobs and not received_signals):
            if pending_jobs and not received_signals:
                for job in launcher.start_jobs(pending_jobs):
                    job.paths.failure_marker_path.unlink(missing_ok=True)
                    running_jobs.append(pending_jobs.pop(0))
                if received_signals:  # The signal arrived while a job was being started.
                    launcher.stop_jobs(force=False)
            time.sleep(launcher.poll_seconds)
            for job, cause, should_retry in launcher.collect_exits():
                running_jobs.remove(job)
                if should_retry:
                    console.print(f"{job.label}: out of GPU memory. It will be retried with fewer runs on its GPU.")
                    pending_jobs.insert(0, job)
                    continue
                if not (job.has_result or received_signals):
                    write_text(job.paths.failure_marker_path, cause if cause else _read_failure_cause(job))
                progress.report_exit(job)
            if console.is_terminal and time.monotonic() - progress.last_draw_time > _REDRAW_SECONDS:
                live.update(progress.render_table(running_jobs, pending_jobs), refresh=True)
    if received_signals:
        raise SignalInterrupt(received_signals[0])


def _read_failure_cause(job: Job) -> str:
    """Return the recorded error of the failed `job`, or else the last line of its log."""
    for path in (job.paths.exception_path, job.paths.log_path):
        if path.exists():
            lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
            if lines:
                return lines[-1][:_MAX_CAUSE_LENGTH]
    return "the process exited without any output"


class _ProgressDisplay:
    def __init__(self, pending_jobs: Sequence[Job], job_count: int, metric: str) -> None:
        self._job_count = job_count
        self._done_count = job_count - len(pending_jobs)
        self._metric = metric
        self._start_time = time.monotonic()
        self.last_draw_time = self._start_time
        # A resumed job starts above step 0, and its earlier steps must not count towards the estimate of the speed.
        self._initial_steps = {job.paths.name: _read_latest_metrics(job)["step"] for job in pending_jobs}
        self._steps_of_exited_jobs = 0.0

    def report_exit(self, job: Job) -> None:
        self._done_count += 1
        self._steps_of_exited_jobs += _read_latest_metrics(job)["step"] - self._initial_steps[job.paths.name]
        status = job.paths.read_status()
        if status == "failed":
            status += f": {job.paths.failure_marker_path.read_text()}\n  Its log is {job.paths.log_path}"
        elif status == "finished" and not job.score_function:
            score = job.paths.directory.read_result()["metrics"].get(self._metric)
            if score is None:  # No validation of the run had a finite score.
                status += f", with no finite {self._metric}"
            else:
                status += f", {self._metric} {score:.4g}"
        console.print(f"[{self._done_count}/{self._job_count}] {job.label}: {status}")

    def render_table(self, running_jobs: Sequence[Job], pending_jobs: Sequence[Job]) -> Table:
        self.last_draw_time = time.monotonic()
        table = Table("run", "update", "loss", self._metric, "left", box=None, caption_justify="left")
        completed_steps = self._steps_of_exited_jobs
        remaining_steps = sum(job.step_count - self._initial_steps[job.paths.name] for job in pending_jobs)
        for index, job in enumerate(running_jobs):
            metrics = _read_latest_metrics(job)
            step = metrics["step"]
            completed_steps += step - self._initial_steps[job.paths.name]
            remaining_steps += job.step_count - step
            if index >= _MAX_TABLE_ROWS:
                continue
            step_cell = str(step)
            time_cell = ""
            if job.step_count != UNLIMITED_STEPS:
                step_cell += f"/{job.step_count}"
                time_cell = _format_remaining_time(metrics.get("train/seconds", 0), step, job.step_count - step)
            loss_cell = _format_metric(metrics, "train/loss")
            table.add_row(Text(job.label), step_cell, loss_cell, _format_metric(metrics, self._metric), time_cell)
        caption = f"{self._done_count} of {self._job_count} runs done"
        remaining_time = _format_remaining_time(
            self.last_draw_time - self._start_time, completed_steps, remaining_steps
        )
        has_unknown_step_count = any(job.step_count == UNLIMITED_STEPS for job in (*running_jobs, *pending_jobs))
        if remaining_time and not has_unknown_step_count:
            caption += f", about {remaining_time} left"
        table.caption = caption
        return table


def _read_latest_metrics(job: Job) -> dict[str, float]:
    """Return the last value that `job` has logged for each metric, and its step."""
    metrics: dict[str, float] = {"step": 0}
    for row in read_metrics_rows(job.paths.directory.metrics_path):
        metrics.update(row)
    return metrics


def _format_metric(metrics: dict[str, float], name: str) -> str:
    return f"{metrics[name]:.4g}" if name in metrics else ""


def _format_remaining_time(elapsed_seconds: float, completed_steps: float, remaining_steps: float) -> str:
    if completed_steps <= 0:
        return ""
    return str(timedelta(seconds=round(elapsed_seconds * remaining_steps / completed_steps)))

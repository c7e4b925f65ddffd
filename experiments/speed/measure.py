"""Measurement of the wall time, peak memory and training rate of subprocesses."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqlab.harness.run.directory import read_metrics_rows
from seqlab.utils.files import write_text

# The updates of a short run.
WARM_UP_STEPS = 5
MEASURED_STEPS = 20
_POLL_SECONDS = 0.25

Measurements = dict[str, float]


@dataclass
class CommandResult:
    seconds: float
    megabytes: float  # Peak resident memory, summed over the command's processes.
    output: str


@dataclass
class TrainingResult:
    rate: float  # Items per second, after the warm-up.
    command: CommandResult


def read_status_kibibytes(pid: int, field: str) -> int:
    """Return a memory `field`, such as VmHWM, of Linux's /proc/PID/status. A zombie process has none, and gives 0."""
    match = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    if match is None:
        return 0
    return int(match[1])


def read_status_megabytes(pid: int, field: str) -> float:
    return read_status_kibibytes(pid, field) * 1024 / 1e6


def _read_peak_megabytes(pid: int) -> float:
    """Sum the peak memory of `pid` and its descendants. `getrusage` would omit some, such as W&B's service."""
    child_pids = []
    try:
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            child_pids += path.read_text().split()
        megabytes = read_status_megabytes(pid, "VmHWM")
    except OSError:  # The process has just exited.
        return 0.0
    for child_pid in child_pids:
        megabytes += _read_peak_megabytes(int(child_pid))
    return megabytes


def run_command(*command: object, cwd: Path | None = None, environment: dict[str, str] | None = None) -> CommandResult:
    """Run `command` with the variables in `environment` added. Exit with its output if it fails."""
    variables = dict(os.environ)
    if environment is not None:
        variables.update(environment)
    peak_megabytes = 0.0
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=variables, stdout=log, stderr=log)
        while process.poll() is None:
            peak_megabytes = max(peak_megabytes, _read_peak_megabytes(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}:\n{output[-3000:]}")
    return CommandResult(seconds, peak_megabytes, output)


def run_seqlab(*arguments: object, **environment: str) -> CommandResult:
    return run_command(sys.executable, "-m", "seqlab", *arguments, environment=environment)


def read_training_rate(run_directory: Path) -> float:
    """Return the items per second between the first and the last row of the run's metrics.jsonl."""
    first, *_, last = read_metrics_rows(run_directory / "metrics.jsonl")
    return (last["train/items"] - first["train/items"]) / (last["train/seconds"] - first["train/seconds"])


def train_seqlab(work_directory: Path, *overrides: str) -> TrainingResult:
    """Run `seqlab train` on the CPU for WARM_UP_STEPS + MEASURED_STEPS updates, in a new run directory."""
    run_directory = Path(tempfile.mkdtemp(dir=work_directory))
    result = run_seqlab(
        "train",
        *overrides,
        f"trainer.max_steps={WARM_UP_STEPS + MEASURED_STEPS}",
        f"trainer.log_every_n_steps={WARM_UP_STEPS}",
        "trainer.accelerator=cpu",
        f"out={run_directory}",
    )
    return TrainingResult(read_training_rate(run_directory), result)


def measure_interleaved(round_count: int, contenders: dict[str, Callable[[], Measurements]]) -> dict[str, Measurements]:
    """Call each of `contenders` once per round, and return the medians of its measurements.

    Interleaving spreads any drift in the machine's speed over all contenders.
    """
    samples = defaultdict(list)
    for _ in range(round_count):
        for name, measure in contenders.items():
            for quantity, value in measure().items():
                samples[name, quantity].append(value)
                log_progress(f"{name}, {quantity}: {value:,.2f}")
    medians = defaultdict(dict)
    for (name, quantity), values in samples.items():
        medians[name][quantity] = statistics.median(values)
    return dict(medians)


def select_fastest(name: str, candidates: list[dict[str, Any]], measure_rate: Callable[..., float]) -> dict[str, Any]:
    """Call `measure_rate(**candidate)` once for each of the peer's `candidates`, and return the one of highest rate."""
    rates = []
    for candidate in candidates:
        rate = measure_rate(**candidate)
        log_progress(f"{name}, trial of {candidate}: {rate:,.1f} per second")
        rates.append(rate)
    return candidates[rates.index(max(rates))]


def write_lines(path: Path, lines: list[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in lines))


def log_progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)

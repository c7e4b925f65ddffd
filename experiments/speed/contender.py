"""Processes that start and compile side by side, and are then timed one at a time."""

import os
import re
import signal
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.05
_REPORT_COUNT = 3  # Reports in the warm-up, and in the measurement.
_MEASUREMENT_TIMEOUT = 120  # Seconds.


class ContenderError(Exception):
    """A contender exited or timed out before it had reported its rate."""


class Contender:
    """A command that works until it is killed, and prints its rate at intervals. `pattern` captures that rate."""

    def __init__(
        self,
        command: list[object],
        log_path: Path,
        pattern: str = r"rate: (\S+)\n",
        directory: Path | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        self.log_path, self.pattern = log_path, pattern
        self.start_time = time.monotonic()
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=directory,
                env=os.environ | (environment or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,  # Signals then reach its loader and compiler processes too.
            )

    def warm_up(self, timeout: float) -> float:
        """Wait for the first reports, suspend the process, and return the seconds since it started."""
        self._wait_for_reports(_REPORT_COUNT, timeout)
        os.killpg(self.process.pid, signal.SIGSTOP)
        return time.monotonic() - self.start_time

    def measure_rate(self) -> float:
        """Resume the process, return the median of its next rates, and kill it."""
        first_index = len(self._read_rates()) + 1  # The next report includes the suspension.
        os.killpg(self.process.pid, signal.SIGCONT)
        rates = self._wait_for_reports(first_index + _REPORT_COUNT, _MEASUREMENT_TIMEOUT)
        self.kill()
        return statistics.median(rates[first_index:])

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _read_rates(self) -> list[float]:
        return [float(rate) for rate in re.findall(self.pattern, self.log_path.read_text())]

    def _wait_for_reports(self, count: int, timeout: float) -> list[float]:
        deadline = time.monotonic() + timeout
        while len(self._read_rates()) < count:
            if self.process.poll() is not None:
                raise ContenderError(f"exited with status {self.process.returncode}, see {self.log_path.name}")
            if time.monotonic() > deadline:
                self.kill()
                raise ContenderError(f"timed out after {timeout:.0f} s")
            time.sleep(_POLL_SECONDS)
        return self._read_rates()

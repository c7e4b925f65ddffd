"""A model contract, the exceptions that its test raises, and the result of running it."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch


class Contract(NamedTuple):
    """A required property of a model, and a function that raises an exception if the model lacks it."""

    description: str
    test: Callable[[], None]


class ContractViolation(Exception):
    """The model violates a contract. The message gives the observed behaviour and its usual cause."""


class PerformanceWarning(Exception):
    """The model violates a contract in a way that costs time but changes no result."""


@dataclass
class CheckResult:
    """The result of one contract's test. `fault` is the error message, or None if the model is correct."""

    description: str
    fault: str | None = None
    performance_warning: str | None = None  # The message of a `PerformanceWarning`.

    def __str__(self) -> str:
        if self.performance_warning:
            return f"slow  {self.description}\n      {self.performance_warning}"
        if self.fault:
            return f"FAIL  {self.description}\n      {self.fault}"
        return f"ok    {self.description}"


def run_check(description: str, test: Callable[[], None]) -> CheckResult:
    """Call `test` with a fixed seed, and convert any exception into a result. The torch RNG state is restored."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            test()
    except PerformanceWarning as warning:
        return CheckResult(description, performance_warning=str(warning))
    except ContractViolation as violation:
        return CheckResult(description, fault=str(violation))
    except Exception as error:
        return CheckResult(description, fault=_format_exception(error))
    return CheckResult(description)


def _format_exception(error: Exception) -> str:
    """Return the type and message of `error`, with the innermost traceback frame that is outside torch."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if "torch" not in Path(frame.filename).parts:
            return f"{type(error).__name__} in {frame.filename}, line {frame.lineno}: {error}"
    return f"{type(error).__name__}: {error}"

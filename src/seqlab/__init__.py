"""The Python API of seqlab.

Every import of a submodule executes this file, and Python 3.12 has no lazy imports. So each function imports the part
of the harness that it needs, and importing a model or a layer does not load the harness.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seqlab.errors import SeqlabError
from seqlab.utils.provenance.file_usage import install_hooks

if TYPE_CHECKING:
    import pandas as pd

    from seqlab.data.base import Data
    from seqlab.harness.checks.results import CheckResult
    from seqlab.harness.run.resume import StalePolicy
    from seqlab.harness.run.trained import Run
    from seqlab.tasks.base import Task

__all__ = ["SeqlabError", "build", "check", "load", "results", "train", "upload"]

install_hooks()  # Before any other module of seqlab, or of the user's code that extends it, is imported.


def build(overrides: Sequence[str] = ()) -> tuple[Task, Data]:
    """Return the LightningModule and the LightningDataModule that `overrides` describe, for your own Trainer."""
    from seqlab.harness.run.build import build

    return build(overrides)


def train(overrides: Sequence[str] = (), stale: StalePolicy = "refuse") -> Run:
    """Train or resume the run that `overrides` describe, like `seqlab train`. A finished run is returned at once."""
    from seqlab.harness.config.compose import add_trial_overrides, compose

    overrides = add_trial_overrides(overrides)
    config = compose(overrides)  # Before torch is imported, so that a misspelt key is reported at once.

    from seqlab.harness.run.train import train

    run_directory = train(config, stale, cli_overrides=overrides)
    return load(run_directory.path, config["code"])


def load(run: Path | str, code: Path | str | None = None) -> Run:
    """Open the run directory `run`. `code` is the directory of your own modules, if the run used any."""
    from seqlab.harness.run.trained import Run

    return Run(run, code)


def check(overrides: Sequence[str] = ()) -> list[CheckResult]:
    """Test a model against its contracts, like `seqlab check`. A result's `fault` is None if the contract holds."""
    from seqlab.harness.config.compose import compose

    config = compose(overrides)

    from seqlab.harness.checks.check import check_model

    return check_model(config)


def results(study: Path | str) -> pd.DataFrame:
    """Return one row for each run in the study directory `study`, as in its results.csv."""
    from seqlab.harness.report.frames import build_results_frame
    from seqlab.harness.study.records import StudyRecord

    return build_results_frame(StudyRecord.read(Path(study)))


def upload(folder: Path | str, overrides: Sequence[str] = ()) -> None:
    """Upload a run directory or a study directory to W&B, like `seqlab upload`. `overrides` may change `wandb.*`."""
    from seqlab.harness.report.upload import upload_study
    from seqlab.harness.run.directory import RunDirectory
    from seqlab.harness.run.upload import upload_run

    directory = RunDirectory(folder)
    if (directory.path / "study.json").exists():
        upload_study(directory.path, overrides)
    else:
        upload_run(directory, overrides)

"""A job of a study, and the entry point of the process that executes it, locally or on a cluster."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from seqlab.errors import SeqlabError
from seqlab.harness.config.migrations import SettingsMigration
from seqlab.harness.run import provenance
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.distributed import describe_error
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.provenance import Staleness
from seqlab.harness.run.records import Record
from seqlab.harness.run.resume import StalePolicy
from seqlab.harness.run.train import train
from seqlab.harness.study.records import JobFilePaths
from seqlab.harness.trainer.settings import SPEED_SETTINGS
from seqlab.utils.config import Config, describe_changes
from seqlab.utils.hardware import is_out_of_gpu_memory

OUT_OF_GPU_MEMORY_EXIT_CODE = 3
CHANGED_INPUTS_MESSAGE = "The code or data changed after the study started. Run the study's command again."


@dataclass(frozen=True, kw_only=True)
class Job:
    """One process of a study. It trains a run or, if it has `score_function`, scores one without training."""

    label: str
    config: Config
    paths: JobFilePaths
    run_inputs: Record  # The settings, code and data at the time of planning.
    settings_migration: SettingsMigration
    step_count: int  # UNLIMITED_STEPS if only trainer.max_time ends the run.
    is_tuning: bool  # A tuning run does not score the test set.
    # The study's metric or table has train_seconds, so a change of a setting that affects only speed makes a run stale.
    is_stale_on_speed_change: bool
    score_function: Callable[[RunDirectory], None] | None = None  # It writes a result into the job's directory.

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def has_result(self) -> bool:
        return self.paths.directory.result_path.exists()

    def find_staleness(self) -> Staleness | None:
        """Return how the stored run differs from this job, or None if it does not differ or has saved nothing."""
        directory = self.paths.directory
        if not (directory.result_path.exists() or directory.last_checkpoint_path.exists()):
            return None
        record = directory.read_provenance()
        staleness = Staleness.from_provenance(record, self.run_inputs, self.settings_migration)
        if self.is_stale_on_speed_change:
            explicit = {name: value for name, value in self.config["trainer"].items() if value not in (None, "auto")}
            staleness.settings += describe_changes(record["trainer"], explicit, explicit.keys() & SPEED_SETTINGS)
        return staleness if staleness else None


def execute_job(job: Job, stale_policy: StalePolicy) -> None:
    """Execute `job` in this process, with standard output and standard error redirected to its log."""
    with job.paths.log_path.open("ab") as log:
        for file_descriptor in (1, 2):
            os.dup2(log.fileno(), file_descriptor)
    os.environ.pop("WANDB_SWEEP_ID", None)  # If a W&B sweep started the study, its runs are not that sweep's trial.
    try:
        if job.score_function:
            job.score_function(job.paths.directory)
        else:
            _train_job(job, stale_policy)
    except (SeqlabError, OSError) as error:
        _record_error(job, error)
        print("Error:", *str(error).splitlines(), file=sys.stderr, flush=True)
        exit_code = OUT_OF_GPU_MEMORY_EXIT_CODE if is_out_of_gpu_memory(error.__cause__) else 2
        raise SystemExit(exit_code) from error
    except Exception as error:
        _record_error(job, error)
        raise
    except KeyboardInterrupt as interrupt:
        raise SystemExit(128 + signal.SIGINT) from interrupt


def _train_job(job: Job, stale_policy: StalePolicy) -> None:
    current_inputs = provenance.collect_run_inputs(Experiment(job.config))
    if Staleness.from_provenance(job.run_inputs | {"restarts": []}, current_inputs, job.settings_migration):
        raise SeqlabError(CHANGED_INPUTS_MESSAGE)
    train(job.config, stale_policy, test=not job.is_tuning)


def _record_error(job: Job, error: Exception) -> None:
    """Write `error` to the error file of `job`, unless another rank has failed first or the disk is full."""
    with suppress(OSError), job.paths.exception_path.open("x", encoding="utf-8") as file:
        file.write(describe_error(error))

"""The loop that runs a study's jobs, and its progress display, with fabricated results."""

import pytest

from seqlab.harness.study.launch import JobExit, _ProgressDisplay, run_missing_jobs
from seqlab.harness.study.plan import StudyPlan
from seqlab.harness.study.spec import read_spec

from helpers import get_toy_overrides, write_study
from study_records import STUDY_DIRECTORY, write_result

TIME_LIMIT = ["trainer.max_steps=null", "trainer.max_time=00:00:10:00"]


class FakeLauncher:
    """Finishes each job at once, with the next of `metrics_by_job` as its result."""

    poll_seconds = 0

    def __init__(self, metrics_by_job):
        self._metrics_by_job = iter(metrics_by_job)
        self._running_job = None

    def start_jobs(self, pending_jobs):
        self._running_job = pending_jobs[0]
        return [self._running_job]

    def collect_exits(self):
        write_result(self._running_job.paths.name, next(self._metrics_by_job))
        return [JobExit(self._running_job)]


def test_a_tuning_run_with_no_finite_validation_does_not_stop_the_study(capsys):
    plan = StudyPlan(read_spec(write_study(tune={"optim.lr": [0.1, 0.2]}), []), STUDY_DIRECTORY)
    run_missing_jobs(plan.list_tuning_jobs(), FakeLauncher([{}, {"val/bleu": 1.0}]), "val/bleu")
    assert "finished, with no finite val/bleu" in capsys.readouterr().err
    assert [job.config["optim"]["lr"] for job in plan.list_seed_jobs()] == [0.2]


@pytest.mark.parametrize(
    ("overrides", "expected_step", "expected_time"),
    [(["trainer.max_steps=24"], "12/24", "0:00:03"), (TIME_LIMIT, "12", "")],
)
def test_the_progress_table_estimates_the_time_only_from_a_step_limit(overrides, expected_step, expected_time):
    jobs = StudyPlan(read_spec(write_study(get_toy_overrides(*overrides)), []), STUDY_DIRECTORY).list_seed_jobs()
    progress = _ProgressDisplay(jobs, len(jobs), "val/bleu")
    write_result(jobs[0].paths.name, {}, history=[{"step": 12, "train/seconds": 3.0}])
    table = progress.render_table(running_jobs=jobs, pending_jobs=[])
    cells_by_header = {column.header: list(column.cells) for column in table.columns}
    assert cells_by_header["update"] == [expected_step]
    assert cells_by_header["left"] == [expected_time]
    assert table.caption.endswith("left") == bool(expected_time)


def test_a_dry_run_shows_no_step_count_for_a_time_limit(command):
    status, output, error = command("study", write_study(get_toy_overrides(*TIME_LIMIT)), "--dry-run")
    assert status == 0, error
    assert "until max_time" in output

"""Run a study: handle stale runs, tune, train the seeds, and score the evaluations."""

from collections.abc import Callable, Sequence
from pathlib import Path

from seqlab.errors import SeqlabError
from seqlab.harness.run import provenance
from seqlab.harness.run.directory import contains_files, lock_directory
from seqlab.harness.run.resume import StalePolicy
from seqlab.harness.run.wandb_logger import WandbSettings
from seqlab.harness.study.evaluations import ScoringPlan
from seqlab.harness.study.jobs import Job
from seqlab.harness.study.launch import Launcher, run_missing_jobs
from seqlab.harness.study.local import LocalLauncher
from seqlab.harness.study.plan import StudyPlan, check_plan
from seqlab.harness.study.record_builder import build_study_record, print_overview, print_run_table
from seqlab.harness.study.records import StudyRecord
from seqlab.harness.study.spec import StudySpec
from seqlab.harness.trainer.signals import SignalInterrupt
from seqlab.utils.console import console

_MAX_LISTED_STALE_RUNS = 8


def print_plan(spec: StudySpec, output_directory: Path) -> None:
    """Check `spec` and list its runs, without starting any or writing to `output_directory`."""
    plan, _ = _prepare_study(spec, output_directory)
    print_run_table(plan)


def run_study(
    spec: StudySpec,
    output_directory: Path,
    *,
    max_parallel_jobs: int | None,
    use_slurm: bool,
    stale_policy: StalePolicy,
    write_and_log_report: Callable[[Path, WandbSettings], None],
) -> bool:
    """Run the jobs of `spec` that have no result in `output_directory`, and return whether all now have one.

    `write_and_log_report` is called last, while the directory is still locked, unless a signal stopped the study.
    """
    plan, scoring_plan = _prepare_study(spec, output_directory)
    wandb_settings = plan.variants[0].resolved_experiment.requested.wandb
    wandb_settings.validate_access()
    has_record = (output_directory / "study.json").exists()
    if not has_record and contains_files(output_directory):
        raise SeqlabError(
            f"{output_directory} contains files but no study.json. Choose an empty or new directory with --out."
        )
    with lock_directory(output_directory):
        study_id = StudyRecord.read(output_directory).id if has_record else provenance.generate_id()
        _handle_stale_runs(plan.list_jobs(), stale_policy)
        print_overview(plan)
        build_study_record(plan, scoring_plan, study_id).write()
        launcher = _create_launcher(plan, max_parallel_jobs, use_slurm, stale_policy)
        progress_metric = plan.metrics.validation_metric
        try:
            run_missing_jobs(plan.list_tuning_jobs(), launcher, progress_metric)

            # They depend on the selected candidates, so the first staleness check could not include them.
            seed_jobs = plan.list_seed_jobs()
            _handle_stale_runs(seed_jobs, stale_policy)
            build_study_record(plan, scoring_plan, study_id).write()
            run_missing_jobs(seed_jobs, launcher, progress_metric)

            scoring_jobs = scoring_plan.list_jobs()
            run_missing_jobs(scoring_jobs, launcher, progress_metric)

            # These compute metrics from the outputs that `scoring_jobs` have written.
            attempted_names = {job.paths.name for job in scoring_jobs}
            metric_jobs = [job for job in scoring_plan.list_jobs() if job.paths.name not in attempted_names]
            run_missing_jobs(metric_jobs, launcher, progress_metric)
            build_study_record(plan, scoring_plan, study_id).write()
        except SignalInterrupt as stopped:
            console.print("Stopped. Run the same command to resume.")
            stopped.exit_process()
        write_and_log_report(output_directory, wandb_settings)
    return all(job.has_result for job in (*plan.list_jobs(), *scoring_jobs, *metric_jobs))


def _prepare_study(spec: StudySpec, output_directory: Path) -> tuple[StudyPlan, ScoringPlan]:
    """Resolve `spec`, and raise every error that can be found without training."""
    plan = StudyPlan(spec, output_directory)
    check_plan(plan)
    return plan, ScoringPlan(plan)


def _create_launcher(
    plan: StudyPlan, max_parallel_jobs: int | None, use_slurm: bool, stale_policy: StalePolicy
) -> Launcher:
    if use_slurm:
        from seqlab.harness.study.slurm import SlurmLauncher  # It needs submitit, which is optional.

        return SlurmLauncher(plan.directory, plan.spec.slurm, max_parallel_jobs, stale_policy)
    if max_parallel_jobs is None:
        max_parallel_jobs = 1
    trainers = []
    for variant in plan.variants:
        for candidate in variant.candidates:
            trainers.append(candidate.resolved_experiment.trainer_settings)
    return LocalLauncher(
        max_parallel_jobs, trainers, stale_policy, needs_exclusive_gpu=plan.metrics.includes_training_time
    )


def _handle_stale_runs(jobs: Sequence[Job], stale_policy: StalePolicy) -> None:
    """Apply the `--stale` option to the stored runs of `jobs` that were made with other code or data."""
    stale_runs = []
    for job in jobs:
        staleness = job.find_staleness()
        if staleness:
            stale_runs.append((job, staleness))
    if stale_runs and stale_policy == "refuse":
        lines = [f"{len(stale_runs)} run(s) were made with other code or data than there is now:"]
        for job, staleness in stale_runs[:_MAX_LISTED_STALE_RUNS]:
            lines.append(f"  {job.label}: {staleness}")
        if len(stale_runs) > _MAX_LISTED_STALE_RUNS:
            lines.append(f"  and {len(stale_runs) - _MAX_LISTED_STALE_RUNS} more")
        lines.append("Add --stale rerun to archive them and train again, or --stale keep to use them, marked as stale.")
        raise SeqlabError("\n".join(lines))
    for job, staleness in stale_runs:
        # An unfinished run cannot resume on other data, so it is archived even with --stale keep.
        if stale_policy == "rerun" or (staleness.data and not job.has_result):
            with lock_directory(job.paths.directory.path):
                console.print(f"{job.label} is archived as {job.paths.directory.archive_run()}")

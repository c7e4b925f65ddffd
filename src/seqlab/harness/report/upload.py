"""Upload a study's current runs to W&B, and log one more run with its tables and figures."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seqlab.errors import SeqlabError
from seqlab.harness.report.report import Report, write_report
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.upload import get_online_settings, upload_run
from seqlab.harness.run.wandb_logger import RunLogger, WandbSettings, find_offline_runs
from seqlab.harness.study.records import StudyRecord


def write_and_log_report(study_directory: Path, wandb_settings: WandbSettings) -> None:
    """Write the report of the study in `study_directory`, print its main table, and log its summary to W&B."""
    report = write_report(study_directory)
    report.show()
    _log_summary(report, wandb_settings)


def upload_study(study_directory: Path, overrides: Sequence[str]) -> None:
    """Upload the study's current runs and its summary. `overrides` may change the W&B settings."""
    run_directories = _list_started_runs(StudyRecord.read(study_directory))
    if not run_directories:
        raise SeqlabError(f"No run of {study_directory} has started, so there is nothing to upload.")
    for run_directory in run_directories:
        upload_run(run_directory, overrides)
    settings = replace(get_online_settings(run_directories[0], overrides), name=None, fields={})
    logger = _log_summary(write_report(study_directory), settings)
    logger.check_uploaded()


def _list_started_runs(study: StudyRecord) -> list[RunDirectory]:
    """Return the started runs that study.json lists. That omits archived runs, and those of variants that changed."""
    runs = []
    for variant in study.variants:
        runs += variant.runs
    for tuning_runs in study.tuning_runs.values():
        runs += tuning_runs
    directories_by_name = {}  # Several variants can share a run.
    for run in runs:
        if run.paths and run.directory.provenance_path.exists():
            directories_by_name[run.paths.name] = run.directory
    return list(directories_by_name.values())


def _log_summary(report: Report, settings: WandbSettings) -> RunLogger:
    """Log the finding, notes, tables and figures of `report` as one W&B run, and return its closed logger."""
    study = report.study
    base_name = settings.name if settings.name else study.name
    group = settings.group if settings.group else study.name
    name = f"{base_name} (summary)"
    logger = RunLogger(replace(settings, group=group, name=name), study.directory, study.id)
    logger.start_run(name, "summary", {"question": study.question}, [])
    logger.log_figures([figure.png_path for figure in report.figures])
    tables = {"summary": report.get_summary_rows(), "table": report.get_paper_rows()}
    logger.log_summary({"finding": report.finding, "notes": "\n".join(report.notes)}, tables)
    offline_paths = []
    for run_directory in _list_started_runs(study):
        offline_paths += find_offline_runs(run_directory.path, run_directory.read_provenance()["id"])
    logger.finish_run(succeeded=True, offline_runs=offline_paths)
    return logger

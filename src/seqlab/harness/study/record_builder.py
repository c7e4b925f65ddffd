"""Describe a plan and the current state of its runs: as the record for study.json, and on the terminal."""

from typing import Any

from rich.table import Table
from rich.text import Text

from seqlab.harness.run.code_record import CodeRecord
from seqlab.harness.study.candidates import METADATA_PREFIXES
from seqlab.harness.study.evaluations import ScoringJob, ScoringPlan
from seqlab.harness.study.jobs import Job
from seqlab.harness.study.plan import StudyPlan
from seqlab.harness.study.records import JobFilePaths, RunRecord, StudyRecord, TuningRecord, VariantRecord
from seqlab.harness.study.spec import Grid, format_overrides
from seqlab.harness.study.variants import ResolvedVariant
from seqlab.training.schedule import UNLIMITED_STEPS
from seqlab.utils.config import flatten_config, get_override_keys
from seqlab.utils.console import console, make_stdout_console


def find_differing_settings(plan: StudyPlan) -> list[dict[str, Any]]:
    """For each variant of `plan`, return its values of the settings that differ between variants."""
    all_settings = []
    # A variant that is not trainable has few settings, and the missing ones are not differences.
    trainable_settings = []
    overridden_keys = set()
    all_keys: set[str] = set()
    for variant in plan.variants:
        settings = _get_displayed_settings(variant, plan.spec.tuning_grid)
        all_settings.append(settings)
        if variant.is_trainable:
            trainable_settings.append(settings)
        overridden_keys.update(get_override_keys(variant.overrides))
        all_keys.update(settings)

    def is_difference(key: str) -> bool:
        section = key.partition(".")[0]
        group = "data" if section in ("task", "search") else section
        # If the variants select different options of this key's config group, a different _target_ or a missing key
        # follows from that choice, and is not listed.
        is_implied = key not in overridden_keys and len({settings.get(group) for settings in all_settings}) > 1
        if is_implied and key.endswith("._target_"):
            return False
        if len({repr(settings[key]) for settings in all_settings if key in settings}) > 1:
            return True
        return not is_implied and any(key not in settings for settings in trainable_settings)

    differing_keys = set(filter(is_difference, all_keys))
    differences = []
    for settings in all_settings:
        differences.append({key: value for key, value in settings.items() if key in differing_keys})
    return differences


def _get_displayed_settings(variant: ResolvedVariant, tuning_grid: Grid) -> dict[str, Any]:
    """Return the config group options of `variant`, followed by its settings that are not tuned."""
    experiment = variant.resolved_experiment
    if variant.is_trainable:
        settings = flatten_config(experiment.config)
    else:
        settings = dict(experiment.get_identity())
        for name in experiment.data.path_settings:
            settings[f"data.{name}"] = experiment.config["data"][name]
    displayed = {group: option for group, option in experiment.config["chosen"].items() if option}
    for key, value in settings.items():
        if key in displayed or key in tuning_grid or value == {} or key.startswith(METADATA_PREFIXES):
            continue
        displayed[key] = "by seed" if key in variant.candidates[0].seed_dependent_settings else value
    return displayed


def build_study_record(plan: StudyPlan, scoring_plan: ScoringPlan, study_id: str) -> StudyRecord:
    variant_records = []
    for variant, differences in zip(plan.variants, find_differing_settings(plan), strict=True):
        variant_records.append(
            VariantRecord(
                name=variant.name,
                axes=variant.axis_values,
                differences=differences,
                baseline=variant.baseline_name,
                parameter_count=plan.get_selected_or_first_candidate(variant).parameter_count,
                deterministic=variant.is_deterministic,
                tuning=_build_tuning_record(plan, variant),
                runs=_build_run_records(plan, scoring_plan, variant),
                data_follows_seed=variant.has_seed_dependent_data,
            )
        )
    for system, scoring_jobs in scoring_plan.external_jobs.items():
        variant_records.append(
            VariantRecord(
                name=system,
                axes={},
                differences={},
                baseline=plan.variants[0].baseline_name,
                parameter_count=0,
                deterministic=True,
                tuning=None,
                runs=[
                    RunRecord(
                        seed=0, paths=None, staleness_description=None, scoring_paths=_get_scoring_paths(scoring_jobs)
                    )
                ],
                is_external=True,
            )
        )
    spec = plan.spec
    metrics = plan.metrics
    code_record = CodeRecord([variant.resolved_experiment.requested for variant in plan.variants], plan.directory)
    return StudyRecord(
        plan.directory,
        id=study_id,
        name=spec.name,
        question=spec.question,
        metric=metrics.primary_metric,
        lower_is_better=metrics.lower_is_better_by_metric[metrics.primary_metric],
        validation_metric=metrics.validation_metric,
        command=spec.command,
        commit=code_record.package["commit"],
        uncommitted_changes=code_record.has_uncommitted_changes,
        variants=variant_records,
        table={column: metrics.lower_is_better_by_metric.get(column, True) for column in spec.table_columns},
        names=spec.display_names,
        metric_ranges=metrics.value_ranges,
    )


def _build_tuning_record(plan: StudyPlan, variant: ResolvedVariant) -> TuningRecord | None:
    jobs = plan.get_tuning_jobs(variant)
    if not jobs:
        return None
    selected_candidate = plan.select_candidate(variant)
    return TuningRecord(
        points=[candidate.tuning_point for candidate in variant.candidates],
        scores=plan.read_tuning_scores(variant),
        selected_point=selected_candidate.tuning_point if selected_candidate else None,
        failed_count=sum(job.paths.read_status() == "failed" for job in jobs),
        stale_count=sum(job.find_staleness() is not None for job in jobs),
        steps=plan.spec.tune_steps,
        runs=[job.paths.name for job in jobs],
    )


def _build_run_records(plan: StudyPlan, scoring_plan: ScoringPlan, variant: ResolvedVariant) -> list[RunRecord]:
    jobs = plan.get_seed_jobs(variant)
    if not jobs:  # Tuning is incomplete.
        return [RunRecord(seed, paths=None, staleness_description=None) for seed in plan.get_seeds(variant)]
    records = []
    for job in jobs:
        staleness = job.find_staleness()
        description = str(staleness) if staleness else None
        scoring_paths = _get_scoring_paths(scoring_plan.list_scoring_jobs(variant, job))
        records.append(
            RunRecord(job.seed, job.paths, description, scoring_paths, plan.reuses_other_variant_runs(variant))
        )
    return records


def _get_scoring_paths(scoring_jobs: list[ScoringJob]) -> list[tuple[str, JobFilePaths]]:
    return [(split, job.paths) for split, job in scoring_jobs]


def print_overview(plan: StudyPlan) -> None:
    """Print a description of each data set of `plan`, and the number of runs."""
    experiments_by_data = {}  # Each data set is described only once, because measuring its overlap is slow.
    for variant in plan.variants:
        experiment = variant.resolved_experiment
        experiments_by_data[experiment.data, experiment.config["chosen"]["data"]] = experiment
    for description in dict.fromkeys(experiment.describe_data() for experiment in experiments_by_data.values()):
        console.print(description)
    line = f"study   {plan.directory}: {len(plan.variants)} variant(s), {plan.count_seed_runs()} run(s)"
    tuning_jobs = plan.list_tuning_jobs()
    if tuning_jobs:
        line += f", after {len(tuning_jobs)} for tuning"
    console.print(line)


def print_run_table(plan: StudyPlan) -> None:
    """Print one row for each variant of `plan`, with its differences, its size and the status of its runs."""
    table = Table("variant", "differs in", "parameters", "updates", "runs", box=None, pad_edge=False)
    for variant, differences in zip(plan.variants, find_differing_settings(plan), strict=True):
        run_lines = []
        for candidate, job in zip(variant.candidates, plan.get_tuning_jobs(variant), strict=False):
            run_lines.append(f"tuning {' '.join(candidate.tuning_point.values())}: {_describe_status(job)}")
        seed_jobs = plan.get_seed_jobs(variant)
        if seed_jobs:
            for job in seed_jobs:
                run_lines.append(f"seed {job.seed}: {_describe_status(job)}")
            step_count = seed_jobs[0].step_count
        else:
            for seed in plan.get_seeds(variant):
                run_lines.append(f"seed {seed}: after tuning")
            step_count = variant.resolved_experiment.config["trainer"]["max_steps"]
        table.add_row(
            Text(variant.name),
            Text("\n".join(format_overrides(differences))),
            Text(f"{variant.candidates[0].parameter_count:,}"),
            Text("until max_time" if step_count == UNLIMITED_STEPS else f"{step_count:,}"),
            Text("\n".join(run_lines)),
        )
    run_count = len(plan.list_tuning_jobs()) + plan.count_seed_runs()
    done_count = sum(job.paths.read_status() in ("finished", "diverged") for job in plan.list_jobs())
    stdout_console = make_stdout_console()
    stdout_console.print(table)
    stdout_console.print(f"{run_count} run(s) in {plan.directory}: {done_count} done, {run_count - done_count} to do.")


def _describe_status(job: Job) -> str:
    status = job.paths.read_status()
    staleness = job.find_staleness()
    return f"{status} but stale: {staleness}" if staleness else status

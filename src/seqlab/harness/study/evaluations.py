"""Create the jobs that score a study's finished runs again, and the outputs of external systems. None of them trains.

Each job has a directory under evaluations/ with the layout of a run. Its name is a hash of everything that determines
its result, so the order and the content of the `key` lists below must not change.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from seqlab.data.record import get_data_paths
from seqlab.errors import SeqlabError
from seqlab.harness.run import provenance
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.run.trained import Run, build_eval_experiment
from seqlab.harness.study.jobs import CHANGED_INPUTS_MESSAGE, Job
from seqlab.harness.study.metrics import find_output_metrics_module
from seqlab.harness.study.plan import StudyPlan
from seqlab.harness.study.records import JobFilePaths
from seqlab.harness.study.spec import format_overrides
from seqlab.harness.study.variants import ResolvedVariant
from seqlab.tasks.metrics import References
from seqlab.utils import schema
from seqlab.utils.config import Config, get_override_keys
from seqlab.utils.files import compute_digest, compute_sha256
from seqlab.utils.provenance import source

_MAX_LISTED_CLASSES = 10


class ScoringJob(NamedTuple):
    split: str  # The name of an evaluation, or "test".
    job: Job


@dataclass(frozen=True)
class _TestSet:
    data_hash: str
    input_hashes: list[object]  # Of the files and the code that the evaluation's overrides add.
    references: References | None  # None if the task stores no lines of output.


class ScoringPlan:
    """The scoring jobs of `plan`. The constructor reads every test set and output file, to find errors early."""

    def __init__(self, plan: StudyPlan) -> None:
        self._plan = plan
        self._metrics = plan.metrics
        self._test_sets: dict[tuple[int, tuple[str, ...]], _TestSet] = {}
        self._compute_code_hash = cache(provenance.compute_code_hash)
        for variant in plan.variants:
            for split in plan.spec.evaluations:
                self._get_test_set(variant.resolved_experiment, self._get_overrides(variant, split), split)
        self.external_jobs = {system: self._create_external_jobs(system) for system in plan.spec.external_output_paths}

    def list_jobs(self) -> list[Job]:
        """Return the distinct scoring jobs whose inputs exist now."""
        scoring_jobs = []
        for variant in self._plan.variants:
            for run_job in self._plan.get_seed_jobs(variant):
                scoring_jobs += self.list_scoring_jobs(variant, run_job)
        for system_jobs in self.external_jobs.values():
            scoring_jobs += system_jobs
        return list({job.paths.name: job for _, job in scoring_jobs}.values())

    def list_scoring_jobs(self, variant: ResolvedVariant, run_job: Job) -> list[ScoringJob]:
        """Return the scoring jobs of the finished `run_job`. A metric's job is included once its outputs exist."""
        if run_job.paths.read_status() != "finished":
            return []
        experiment = self._plan.get_experiment(variant, run_job.seed)
        scoring_jobs = []
        for split in ("test", *self._plan.spec.evaluations):
            overrides = self._get_overrides(variant, split)
            label = f"{variant.name}, seed {run_job.seed}, {split}"
            output_job = run_job  # The job that writes the outputs on `split`.
            if split != "test" or overrides:
                output_job = self._create_evaluation_job(run_job, label, experiment, overrides, split)
                scoring_jobs.append(ScoringJob(split, output_job))
            metric_names = self._metrics.list_metrics_to_compute(split, is_external=False)
            if not (metric_names and output_job.has_result):
                continue
            references = self._get_test_set(experiment, overrides, split).references
            if references is None:
                continue
            directory = output_job.paths.directory
            outputs_path = directory.verify_checksum(
                directory.predictions / self._metrics.outputs_module.OUTPUT_FILE_NAME
            )
            if directory.read_result()["data_digests"].get("test") != references.digest:
                continue  # `--stale keep` kept a run whose outputs belong to another test set.
            for name in metric_names:
                metric_job = self._create_metric_job(run_job, label, name, outputs_path, references)
                scoring_jobs.append(ScoringJob(split, metric_job))
        return scoring_jobs

    def _create_external_jobs(self, system: str) -> list[ScoringJob]:
        """Return the jobs that score the output files of `system` on the test sets of the first variant's baseline."""
        variants = self._plan.variants
        baseline = next(variant for variant in variants if variant.name == variants[0].baseline_name)
        template_job = self._plan.create_job(baseline, baseline.candidates[0], seed=0)
        scoring_jobs = []
        for split, file_name in self._plan.spec.external_output_paths[system].items():
            references = self._get_test_set(
                baseline.resolved_experiment, self._get_overrides(baseline, split), split
            ).references
            assert references is not None
            outputs_path = Path(file_name).expanduser()
            _read_outputs(self._metrics.outputs_module, outputs_path, references)  # Only to validate the file.
            for name in self._metrics.list_metrics_to_compute(split, is_external=True):
                metric_job = self._create_metric_job(template_job, f"{system}, {split}", name, outputs_path, references)
                scoring_jobs.append(ScoringJob(split, metric_job))
        return scoring_jobs

    def _get_overrides(self, variant: ResolvedVariant, split: str) -> list[str]:
        """Return the overrides with which a run is evaluated for `variant` on `split`."""
        overrides = self._plan.spec.evaluations.get(split, [])
        if self._plan.reuses_other_variant_runs(variant):
            return [*format_overrides(variant.candidates[0].search_settings), *overrides]
        if variant.is_trainable:
            return overrides
        return [override for override in overrides if not get_override_keys([override])[0].startswith("search.")]

    def _get_test_set(self, experiment: ResolvedExperiment, overrides: list[str], split: str) -> _TestSet:
        cache_key = (id(experiment.data), tuple(overrides))
        if cache_key not in self._test_sets:
            try:
                self._test_sets[cache_key] = self._load_test_set(experiment, overrides)
            except SeqlabError as error:
                raise SeqlabError(f"In the evaluation `{split}`: {error}") from error
        return self._test_sets[cache_key]

    def _load_test_set(self, trained: ResolvedExperiment, overrides: list[str]) -> _TestSet:
        data = trained.data
        input_hashes: list[object] = []
        if overrides:
            experiment, uses_other_data = build_eval_experiment(trained.config, overrides, "test")
            if uses_other_data:
                data = experiment.data
                data.load_split("test", trained.data.metadata(), None)
            elif any(override.startswith("data.") for override in overrides):
                data = experiment.data
                data.load()
            for component_class in experiment.classes.values():
                if component_class not in trained.requested.classes.values():
                    input_hashes.append(source.compute_class_hashes(component_class, normalized=True))
            input_hashes.append(experiment.compute_input_checksums(for_training=False))
            for path in get_data_paths(data):
                if path.is_file():
                    input_hashes.append(compute_sha256(path))
        references = None
        if self._metrics.outputs_module:
            references = self._metrics.outputs_module.load_test_references(data)
        return _TestSet(data.scored_digest("test"), input_hashes, references)

    def _create_evaluation_job(
        self, run_job: Job, label: str, experiment: ResolvedExperiment, overrides: list[str], split: str
    ) -> Job:
        """Return the job that evaluates the run of `run_job` with `overrides`, and stores its outputs."""
        test_set = self._get_test_set(experiment, overrides, split)
        code_hash = self._compute_code_hash(experiment.requested)
        run_id = run_job.paths.directory.read_provenance()["id"]
        key = [run_job.paths.name, run_id, code_hash, overrides, test_set.data_hash, test_set.input_hashes]
        return self._create_job(run_job, label, key, partial(_evaluate_run, run_job.config, code_hash, overrides))

    def _create_metric_job(
        self, template_job: Job, label: str, name: str, outputs_path: Path, references: References
    ) -> Job:
        """Return the job that computes the metric `name` from the file at `outputs_path`."""
        metric_class, settings = self._metrics.output_metrics[name]
        code_hashes: object
        if settings:
            code_hashes = source.compute_class_hashes(metric_class, True)
        else:  # No run records the file of a built-in metric.
            code_hashes = source.compute_file_hashes([Path(inspect.getfile(metric_class))], None, True)
        version = compute_digest([code_hashes, schema.compute_input_checksums(metric_class, settings)])
        key = [compute_sha256(outputs_path), references.digest, references.options, name, settings, version]
        score_function = partial(
            _compute_metric, template_job.config, name, settings, version, outputs_path.absolute(), references
        )
        return self._create_job(template_job, f"{label}, {name}", key, score_function)

    def _create_job(
        self, template_job: Job, label: str, key: object, score_function: Callable[[RunDirectory], None]
    ) -> Job:
        """Return a single-device copy of `template_job` that calls `score_function` in the directory for `key`."""
        study_directory = self._plan.directory
        config = template_job.config
        code_directory = schema.resolve_code_directory(config["code"])
        name = provenance.find_current_name(study_directory / "evaluations", key, code_directory)
        return replace(
            template_job,
            label=label,
            config=config | {"trainer": config["trainer"] | {"devices": 1, "num_nodes": 1}},
            paths=JobFilePaths(study_directory, name, "evaluations"),
            step_count=0,
            score_function=partial(
                provenance.record_scoring, score_function, code_directory, study_directory.absolute()
            ),
        )


def _read_outputs(outputs_module: Any, path: Path, references: References) -> list[str]:
    """Read the file at `path`, and check that it has one valid output for each item of `references`."""
    outputs: list[str] = outputs_module.read_outputs(path)
    item_count = len(references.references)
    while len(outputs) > item_count and not outputs[-1]:
        outputs.pop()
    if len(outputs) != item_count:
        raise SeqlabError(f"{path} has {len(outputs):,} lines, and its test set has {item_count:,} items.")
    if "closed" in references.options:  # The task has a fixed set of classes.
        class_names = references.options["closed"]
        invalid_outputs = set(outputs).difference(class_names)
        if invalid_outputs:
            listed_names = ", ".join(class_names[:_MAX_LISTED_CLASSES])
            raise SeqlabError(f"{path} has the output {min(invalid_outputs)!r}, which is none of {listed_names}.")
    return outputs


def _evaluate_run(config: Config, code_hash: str, overrides: list[str], output_directory: RunDirectory) -> None:
    experiment = Experiment(config)
    if provenance.compute_code_hash(experiment) != code_hash:
        raise SeqlabError(CHANGED_INPUTS_MESSAGE)
    result = Run(config["out"], experiment.code_directory).evaluate(overrides, predictions=output_directory.predictions)
    output_directory.write_result({"audit": {}} | result)


def _compute_metric(
    config: Config,
    name: str,
    settings: dict[str, Any],
    version: str,
    outputs_path: Path,
    references: References,
    output_directory: RunDirectory,
) -> None:
    """Compute the metric `name` and write its result. `settings` is empty for a built-in metric."""
    experiment = Experiment(config)
    outputs_module = find_output_metrics_module(experiment.task_class)
    metric_class: Any
    if settings:
        metric_class = schema.find_class(settings["_target_"], object, experiment.code_directory)
    else:
        metric_class = outputs_module.METRICS[name]
    outputs = _read_outputs(outputs_module, outputs_path, references)
    value, signature, item_statistics = schema.instantiate(metric_class, settings).compute_result(outputs, references)
    if not math.isfinite(value):
        raise SeqlabError(f"The metric {name} returned {value} for {outputs_path}. It must return a finite number.")
    if settings and not signature:
        signature = f"{settings['_target_']}|{compute_digest([settings, version])[:8]}"
    column = f"test/{name}"
    output_directory.write_item_statistics({} if item_statistics is None else {name: item_statistics})
    output_directory.write_result(
        {
            "status": "finished",
            "steps": 0,
            "audit": {},
            "overlap": {},
            "notes": [],
            "metrics": {column: value},
            "signatures": {column: signature} if signature else {},
            "counts": {"test": len(references.references)},
            "data_digests": {"test": references.digest},
        }
    )

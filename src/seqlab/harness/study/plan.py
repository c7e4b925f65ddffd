"""Create the training jobs of a study, and check its variants before any job starts."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from seqlab.errors import SeqlabError, suggest_name
from seqlab.harness.run import preflight
from seqlab.harness.run.experiment import RunNameIndex
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.study.candidates import TUNING_SEED, Candidate, CandidateResolver
from seqlab.harness.study.jobs import Job
from seqlab.harness.study.metrics import StudyMetrics
from seqlab.harness.study.records import JobFilePaths
from seqlab.harness.study.spec import GridPoint, StudySpec, format_overrides, parse_override_values
from seqlab.harness.study.variants import ResolvedVariant, resolve_variants
from seqlab.utils.config import get_override_keys
from seqlab.utils.files import compute_digest

_MAX_SLUG_LENGTH = 40


class StudyPlan:
    """The resolved variants of `spec`, and their jobs in `directory`. Creating a plan writes nothing.

    A variant's seed jobs depend on its tuning results, so the methods read those from `directory` on each call.
    """

    def __init__(self, spec: StudySpec, directory: Path) -> None:
        self.spec = spec
        self.directory = directory
        self._resolver = CandidateResolver(directory)
        self._run_names = RunNameIndex(directory / "runs")
        self.variants = resolve_variants(spec, self._resolver)
        self.metrics = StudyMetrics(spec, self.variants)
        self._tuning_jobs = {variant: self._create_tuning_jobs(variant) for variant in self.variants}
        # Maps a variant that differs from another only in search.* to that variant, whose checkpoints it evaluates.
        self._source_variants: dict[ResolvedVariant, ResolvedVariant] = {}
        self._deduplicate_training_runs()

    @property
    def variants_with_own_runs(self) -> list[ResolvedVariant]:
        return [variant for variant in self.variants if not self.reuses_other_variant_runs(variant)]

    def reuses_other_variant_runs(self, variant: ResolvedVariant) -> bool:
        return variant in self._source_variants

    def has_started(self, variant: ResolvedVariant) -> bool:
        jobs = [*self.get_tuning_jobs(variant), *self.get_seed_jobs(variant)]
        return any(job.paths.directory.provenance_path.exists() for job in jobs)

    def get_seeds(self, variant: ResolvedVariant) -> list[int]:
        return [0] if variant.is_deterministic else self.spec.seeds

    def get_tuning_jobs(self, variant: ResolvedVariant) -> list[Job]:
        """Return one job for each candidate of `variant`, or none if it has a single candidate."""
        return self._tuning_jobs[self._source_variants.get(variant, variant)]

    def get_seed_jobs(self, variant: ResolvedVariant) -> list[Job]:
        """Return one job for each seed of `variant`, or none while its tuning is incomplete."""
        source_variant = self._source_variants.get(variant, variant)
        candidate = self.select_candidate(source_variant)
        if candidate is None:
            return []
        return [self.create_job(source_variant, candidate, seed) for seed in self.get_seeds(source_variant)]

    def list_tuning_jobs(self) -> list[Job]:
        jobs = []
        for variant in self.variants_with_own_runs:
            jobs += self.get_tuning_jobs(variant)
        return jobs

    def list_seed_jobs(self) -> list[Job]:
        """Return the seed jobs of all variants in order of seed, so that an unfinished study compares every variant."""
        jobs = []
        for variant in self.variants_with_own_runs:
            jobs += self.get_seed_jobs(variant)
        return sorted(jobs, key=lambda job: job.seed)

    def list_jobs(self) -> list[Job]:
        return [*self.list_tuning_jobs(), *self.list_seed_jobs()]

    def count_seed_runs(self) -> int:
        """Return the number of seed jobs that the study has once its tuning is complete."""
        return sum(len(self.get_seeds(variant)) for variant in self.variants_with_own_runs)

    def read_tuning_scores(self, variant: ResolvedVariant) -> list[float | None] | None:
        """Return each candidate's validation score, or None while tuning is incomplete. A diverged run scores None."""
        jobs = self.get_tuning_jobs(variant)
        if not all(job.has_result for job in jobs):
            return None
        column = self.metrics.validation_metric
        scores = []
        signatures = set()
        for job in jobs:
            result = job.paths.directory.read_result()
            scores.append(result["metrics"].get(column))
            if result["metrics"]:
                signatures.add(result["signatures"].get(column))
        if len(signatures) > 1:
            raise SeqlabError(f"Values under `tune` change what {column} measures. Set `metric` to another metric.")
        return scores

    def select_candidate(self, variant: ResolvedVariant) -> Candidate | None:
        """Return the candidate of `variant` with the best validation score, or None while tuning is incomplete."""
        scores = self.read_tuning_scores(variant)
        if scores is None:
            return None
        scores_by_index = {index: score for index, score in enumerate(scores) if score is not None}
        task_class = variant.resolved_experiment.requested.task_class
        select_best = min if task_class.lower_is_better(self.metrics.validation_metric) else max
        # If all candidates diverged, the seeds run with the first, so that the report counts the variant as diverged.
        return variant.candidates[select_best(scores_by_index, key=scores_by_index.__getitem__, default=0)]

    def get_selected_or_first_candidate(self, variant: ResolvedVariant) -> Candidate:
        """Return the selected candidate of `variant`, or its first while tuning is incomplete."""
        candidate = self.select_candidate(variant)
        return variant.candidates[0] if candidate is None else candidate

    def get_experiment(self, variant: ResolvedVariant, seed: int) -> ResolvedExperiment:
        return self._resolver.resolve_for_seed(self.get_selected_or_first_candidate(variant), seed).resolved_experiment

    def create_job(self, variant: ResolvedVariant, candidate: Candidate, seed: int, is_tuning: bool = False) -> Job:
        default_seed = candidate.composed_config["seed"]
        candidate = self._resolver.resolve_for_seed(candidate, seed)
        requested = candidate.resolved_experiment.requested
        label = f"{variant.name}, seed {seed}"
        name_suffix = f"seed{seed}"
        if is_tuning:
            label = f"{variant.name}, tuning {' '.join(format_overrides(candidate.tuning_point))}"
            name_suffix = "tune"

        def replace_seed(settings: dict[str, Any], seed: int) -> dict[str, Any]:
            return settings | {"seed": seed} if variant.is_trainable else settings

        def get_run_names(settings: dict[str, Any]) -> list[str]:
            """Return the possible directory names, the current form first. Each hashes `settings` and the variant's
            name.

            So a changed or renamed variant gets new runs, and the old ones are kept.
            """
            names = []
            for settings_hash in requested.compute_name_hashes(replace_seed(settings, default_seed)):
                variant_hash = compute_digest([variant.name, settings_hash])[:8]
                names.append(f"{_make_slug(variant)}-{variant_hash}-{name_suffix}")
            return names

        settings = replace_seed(candidate.run_inputs["settings"], seed)
        run_name = self._run_names.find_name(settings, get_run_names, requested.settings_migration)
        paths = JobFilePaths(self.directory, run_name)
        wandb_config = self._build_wandb_config(
            candidate.composed_config["wandb"], variant, candidate.tuning_point, label
        )
        return Job(
            label=label,
            config=candidate.composed_config
            | {"seed": seed, "out": str(paths.directory.path.absolute()), "wandb": wandb_config},
            paths=paths,
            run_inputs=candidate.run_inputs | {"settings": settings},
            settings_migration=requested.settings_migration,
            step_count=candidate.resolved_experiment.config["trainer"]["max_steps"] if variant.is_trainable else 0,
            is_tuning=is_tuning,
            is_stale_on_speed_change=self.metrics.includes_training_time,
        )

    def _build_wandb_config(
        self, user_config: dict[str, Any], variant: ResolvedVariant, point: GridPoint, label: str
    ) -> dict[str, Any]:
        """Return `user_config` with the study as the group, `label` in the name, and the variant among the fields."""
        axis_values = {}
        for key, value in parse_override_values(format_overrides(variant.axis_values | point)).items():
            axis_values[key.replace(".", "_")] = value
        config = dict(user_config)
        config["name"] = f"{config['name']}: {label}" if config["name"] else label
        config["fields"] = config["fields"] | {"variant": variant.name, "axes": axis_values}
        if not config["group"]:
            config["group"] = self.spec.name
        return config

    def _create_tuning_jobs(self, variant: ResolvedVariant) -> list[Job]:
        if not variant.is_tuned:
            return []
        jobs = []
        for candidate in variant.candidates:
            if self.spec.tune_steps is not None:
                length_overrides = [f"trainer.max_steps={self.spec.tune_steps}", "trainer.max_epochs=null"]
                candidate = self._resolver.resolve_overrides(
                    [*candidate.overrides, *length_overrides], candidate.tuning_point
                )
            jobs.append(self.create_job(variant, candidate, TUNING_SEED, is_tuning=True))
        return jobs

    def _deduplicate_training_runs(self) -> None:
        """Let variants that differ only in their search use the same runs. A variant that has started keeps its runs."""
        variants_by_hash = defaultdict(list)
        for variant in self.variants:
            if variant.is_trainable:
                variants_by_hash[_compute_training_hash(variant)].append(variant)
        for group in variants_by_hash.values():
            if len(group) == 1:
                continue
            variants_with_own_runs = list(filter(self.has_started, group))
            if not variants_with_own_runs:
                variants_with_own_runs = group[:1]
            for variant in group:
                if variant not in variants_with_own_runs:
                    self._source_variants[variant] = variants_with_own_runs[0]


def _make_slug(variant: ResolvedVariant) -> str:
    """Return the readable prefix of the names of the variant's run directories."""
    text = " ".join(variant.axis_values.values())
    if not text:
        text = variant.name
    words = re.findall(r"[a-z0-9]+", text.lower())
    return "-".join(words)[:_MAX_SLUG_LENGTH] if words else "variant"


def _compute_training_hash(variant: ResolvedVariant) -> str:
    """Return a hash of the effective settings of all candidates of `variant`, without the search's."""
    training_settings = []
    for candidate in variant.candidates:
        settings = candidate.effective_settings
        training_settings.append({key: settings[key] for key in settings.keys() - candidate.search_settings.keys()})
    return compute_digest(training_settings)


def check_plan(plan: StudyPlan) -> None:
    """Check the study's `names`, and apply the checks for a new run to each variant that has not started."""
    _check_display_names(plan)
    new_variants = [variant for variant in plan.variants if not plan.has_started(variant)]
    checked_data = set()
    for variant in new_variants:
        for candidate in variant.candidates:
            if candidate.resolved_experiment.data not in checked_data:
                checked_data.add(candidate.resolved_experiment.data)
                preflight.check_data(candidate.resolved_experiment)
        if variant.is_trainable:
            preflight.check_kernels(variant.resolved_experiment)
            preflight.check_network(variant.resolved_experiment)
    _check_overrides_have_effect(plan.variants, new_variants)


def _check_display_names(plan: StudyPlan) -> None:
    spec = plan.spec
    displayed_names = [*(variant.name for variant in plan.variants), *spec.external_output_paths, *spec.table_columns]
    # `spec.variants` also has the duplicates that were merged.
    valid_names = {
        *displayed_names,
        *plan.metrics.lower_is_better_by_metric,
        *(variant.name for variant in spec.variants),
    }
    for name in spec.display_names:
        if name not in valid_names:
            raise SeqlabError(
                f"`names` has {name}, which is not a variant or a column. {suggest_name(name, displayed_names)}"
            )


def _check_overrides_have_effect(variants: list[ResolvedVariant], new_variants: list[ResolvedVariant]) -> None:
    """Raise if a shared override affects no variant, or if a named variant's override does not affect that variant.

    The overrides of a variant that is not in `new_variants` count as effective, so that a started study can continue.
    """
    effective_overrides = set()
    ineffective_overrides: dict[tuple[str, str], Candidate] = {}  # By key and scope, the first candidate to ignore it.
    for variant in variants:
        if not variant.is_trainable:
            continue
        variant_keys = [] if variant.axis_values else get_override_keys(variant.overrides)
        for candidate in variant.candidates:
            unused_keys = set()
            if variant in new_variants:
                unused_keys = preflight.find_unused_overrides(
                    candidate.resolved_experiment, candidate.overrides, candidate.unused_keys
                )
            for key in get_override_keys(candidate.overrides):
                scope = f"the variant `{variant.name}`" if key in variant_keys else "every variant"
                if key in unused_keys:
                    ineffective_overrides.setdefault((key, scope), candidate)
                else:
                    effective_overrides.add((key, scope))
    for (key, scope), candidate in ineffective_overrides.items():
        if (key, scope) not in effective_overrides:
            try:
                preflight.check_override_is_default(key, candidate.overrides)
            except SeqlabError as error:
                raise SeqlabError(f"In {scope}: {error}") from error

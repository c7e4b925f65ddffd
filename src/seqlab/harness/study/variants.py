"""Resolve a study's variants: match their parameter counts, merge duplicates, and add the task's baselines."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from seqlab.errors import SeqlabError
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.run.results import count_parameters
from seqlab.harness.study.candidates import Candidate, CandidateResolver
from seqlab.harness.study.spec import StudySpec, Variant, expand_grid, format_overrides
from seqlab.utils.config import apply_overrides, flatten_config, get_override_keys, parse_overrides
from seqlab.utils.files import compute_digest

_MAX_MATCHED_VALUE = 2**17
_MAX_INVALID_VALUES = 64  # The number of consecutive invalid values that the search for a matching value skips.
_INVALID_PARAMETER_COUNT = 2**63


@dataclass(frozen=True, eq=False)
class ResolvedVariant(Variant):
    candidates: list[Candidate]

    @property
    def resolved_experiment(self) -> ResolvedExperiment:
        """The first candidate's experiment, for the attributes that all candidates share."""
        return self.candidates[0].resolved_experiment

    @property
    def is_trainable(self) -> bool:
        return self.candidates[0].is_trainable

    @property
    def is_tuned(self) -> bool:
        return len(self.candidates) > 1

    @property
    def has_seed_dependent_data(self) -> bool:
        return any(key.startswith("data.") for key in self.candidates[0].seed_dependent_settings)

    @property
    def is_deterministic(self) -> bool:
        return not (self.is_trainable or self.has_seed_dependent_data)


def resolve_variants(spec: StudySpec, resolver: CandidateResolver) -> list[ResolvedVariant]:
    """Return the distinct variants of `spec`, together with the baselines that their task adds to every study."""
    matched_overrides = {}
    if spec.matched_setting:
        matched_overrides = _match_parameter_counts(spec, spec.matched_setting, resolver)
    variants_by_hash: dict[str, ResolvedVariant] = {}
    canonical_names = {}
    for variant in spec.variants:
        overrides = [*_get_overrides(spec, variant), *matched_overrides.get(variant.name, [])]
        resolved = _resolve_variant(variant, overrides, spec, resolver)
        canonical_names[variant.name] = _add_distinct_variant(variants_by_hash, resolved).name
    for settings_hash, resolved in variants_by_hash.items():
        variants_by_hash[settings_hash] = replace(resolved, baseline_name=canonical_names[resolved.baseline_name])

    specified_count = len(variants_by_hash)
    for baseline in _create_reference_variants(spec, list(variants_by_hash.values())):
        overrides = _get_overrides(spec, baseline)
        resolved = _resolve_variant(baseline, overrides, spec, resolver, model_override=baseline.overrides[-1])
        _add_distinct_variant(variants_by_hash, resolved)

    variants = list(variants_by_hash.values())
    if spec.variants[0].axis_values and len(variants) > specified_count:
        # List each added baseline after the variants that it is compared with.
        baseline_names = [variant.baseline_name for variant in variants]
        variants.sort(key=lambda variant: baseline_names.index(variant.baseline_name))
    return variants


def _get_overrides(spec: StudySpec, variant: Variant) -> list[str]:
    return [*spec.base_overrides, *variant.overrides, *spec.cli_overrides]


def _remove_model_overrides(overrides: list[str]) -> list[str]:
    remaining = []
    for override in parse_overrides(overrides):
        if override.key_or_group.partition(".")[0] != "model":
            remaining.append(str(override.input_line))
    return remaining


def _resolve_variant(
    variant: Variant,
    overrides: list[str],
    spec: StudySpec,
    resolver: CandidateResolver,
    model_override: str | None = None,
) -> ResolvedVariant:
    """Resolve `overrides` at each point of the tuning grid. `model_override` replaces all of their model settings."""
    candidates = []
    for point in expand_grid(spec.tuning_grid):
        candidate_overrides = [*overrides, *format_overrides(point)]
        if model_override:
            candidate_overrides = [*_remove_model_overrides(candidate_overrides), model_override]
        try:
            candidates.append(resolver.resolve_overrides(candidate_overrides, point))
        except SeqlabError as error:
            raise SeqlabError(f"In the variant `{variant.name}`: {error}") from error
        if not candidates[0].is_trainable:  # It has nothing to tune.
            return ResolvedVariant(
                variant.name, variant.overrides, _clear_unused_axes(variant), variant.baseline_name, candidates
            )
    if len(_compute_settings_hashes(candidates)) < len(candidates):
        raise SeqlabError(f"Some values under `tune` make no difference to the variant `{variant.name}`. Remove them.")
    if len({candidate.resolved_experiment.data.scored_digest("val") for candidate in candidates}) > 1:
        raise SeqlabError("Values under `tune` change the validation data, so their scores cannot be compared.")
    return ResolvedVariant(variant.name, variant.overrides, variant.axis_values, variant.baseline_name, candidates)


def _clear_unused_axes(variant: Variant) -> dict[str, str]:
    """Return the axes of a variant that is not trainable, with "" for each axis that applies only to training."""
    axes = dict(variant.axis_values)
    for key in get_override_keys(variant.overrides):
        if key in axes and key != "model" and not key.startswith("data"):
            axes[key] = ""
    return axes


def _compute_settings_hashes(candidates: list[Candidate]) -> set[str]:
    return {compute_digest(candidate.effective_settings) for candidate in candidates}


def _add_distinct_variant(variants_by_hash: dict[str, ResolvedVariant], variant: ResolvedVariant) -> ResolvedVariant:
    """Add `variant` and return it, or return the earlier variant that has the same effective settings.

    A variant that is not trainable ignores the training settings, so its duplicates are expected, and it runs once.
    """
    settings_hash = compute_digest(sorted(_compute_settings_hashes(variant.candidates)))
    first_variant = variants_by_hash.setdefault(settings_hash, variant)
    if first_variant is not variant and variant.is_trainable:
        raise SeqlabError(
            f"The variants `{first_variant.name}` and `{variant.name}` resolve to the same settings: "
            "their difference has no effect, or is overridden. Remove one."
        )
    return first_variant


def _create_reference_variants(spec: StudySpec, variants: list[ResolvedVariant]) -> list[Variant]:
    """Return a variant for each model in `Task.baselines` that `variants` lack, once for each test set.

    Its last override is model=NAME.
    """
    variants_by_test_set = defaultdict(list)
    for variant in variants:
        data = variant.resolved_experiment.data
        variants_by_test_set[compute_digest([data.scored_digest("test"), data.get_resolved_settings()])].append(variant)
    specified_names = {variant.name for variant in spec.variants}
    baselines = []
    for group in variants_by_test_set.values():
        template = group[0]
        data_overrides = []
        if len(variants_by_test_set) > 1:
            data_overrides = [override for override in template.overrides if override.startswith("data")]
        present_models = {variant.resolved_experiment.config["chosen"]["model"] for variant in group}
        for model in template.resolved_experiment.requested.task_class.baselines:
            if model in present_models:
                continue
            name = ", ".join([*data_overrides, model])
            if name in specified_names:
                name += " (baseline)"
            axes = template.axis_values | {"model": model} if "model" in template.axis_values else {}
            baselines.append(Variant(name, [*template.overrides, f"model={model}"], axes, template.baseline_name))
    return baselines


def _match_parameter_counts(spec: StudySpec, key: str, resolver: CandidateResolver) -> dict[str, list[str]]:
    """Return, by variant name, the override of `key` that gives the variant its baseline's parameter count."""
    variants_by_name = {variant.name: variant for variant in spec.variants}
    parameter_counts: dict[str, int] = {}
    matched_overrides = {}

    def match_variant(variant: Variant) -> int:
        """Return the parameter count of `variant` after matching. Its baseline is matched first."""
        if variant.name in parameter_counts:
            return parameter_counts[variant.name]
        candidate = resolver.resolve_overrides(_get_overrides(spec, variant), point={})
        parameter_counts[variant.name] = candidate.parameter_count  # This ends the recursion at a baseline.
        if not candidate.is_trainable:
            return candidate.parameter_count
        target_count = match_variant(variants_by_name[variant.baseline_name])
        if target_count in (0, candidate.parameter_count):
            return candidate.parameter_count
        initial_value = flatten_config(candidate.resolved_experiment.config).get(key)
        if type(initial_value) is not int:
            raise SeqlabError(f"`match` needs an integer setting, but `{variant.name}` has {key}={initial_value}.")

        @cache
        def count_parameters_at(value: int) -> int:
            experiment = Experiment(apply_overrides(candidate.resolved_experiment.config, [f"{key}={value}"]))
            return count_parameters(experiment.build_task(candidate.resolved_experiment.data.metadata()))

        value = find_nearest_value(count_parameters_at, initial_value, target_count)
        if value != initial_value:
            matched_overrides[variant.name] = [f"{key}={value}"]
        parameter_counts[variant.name] = count_parameters_at(value)
        return parameter_counts[variant.name]

    for variant in spec.variants:
        match_variant(variant)
    return matched_overrides


class _ModelSize(NamedTuple):
    value: int
    parameter_count: int


def find_nearest_value(count_parameters_at: Callable[[int], int], initial_value: int, target_count: int) -> int:
    """Return the value whose parameter count is nearest to `target_count`, by binary search.

    `count_parameters_at` must increase with its argument. It raises `SeqlabError` for an invalid value, such as a
    width that the number of heads does not divide.
    """

    @cache
    def find_next_valid_size(first_value: int) -> _ModelSize:
        for value in range(first_value, first_value + _MAX_INVALID_VALUES):
            try:
                return _ModelSize(value, count_parameters_at(value))
            except SeqlabError:
                continue
        return _ModelSize(first_value, _INVALID_PARAMETER_COUNT)

    if count_parameters_at(initial_value) == target_count:
        return initial_value
    low = 1
    high = initial_value
    while find_next_valid_size(high).parameter_count < target_count and high < _MAX_MATCHED_VALUE:
        low = high
        high *= 2
    while high - low > 1:
        middle = (low + high) // 2
        if find_next_valid_size(middle).parameter_count < target_count:
            low = middle
        else:
            high = middle
    sizes = map(find_next_valid_size, (initial_value, low, high))
    return min(sizes, key=lambda size: abs(size.parameter_count - target_count)).value

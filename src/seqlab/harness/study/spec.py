"""Expand a study file into named variants, and check that its keys are consistent with each other."""

import itertools
import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from seqlab.errors import SeqlabError, suggest_name
from seqlab.harness.study.study_file import AxesFile, VariantsFile, is_study_file_key, read_study_file
from seqlab.utils.config import get_override_keys, get_package_resource, parse_overrides, quote_value

MAX_RUNS = 5_000
RESULT_FIELDS = ("steps", "best_step", "parameters", "train_seconds", "train_items")
# The columns that results.csv has in addition to one for each axis.
_RESERVED_COLUMNS = ("variant", "seed", "status", "stale", "overlap", "run", *RESULT_FIELDS)
# The settings that a study assigns to each run, and how the user controls them instead.
_RESERVED_SETTINGS = {"seed": "List them under `seeds`, or pass seeds=[0,1,2].", "out": "Use --out."}

Grid = dict[str, list[str]]  # The values of each key, in Hydra's override syntax.
GridPoint = dict[str, str]


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    overrides: list[str]
    axis_values: GridPoint  # The variant's value on each axis, as the user wrote it. Empty for a study without axes.
    baseline_name: str  # The name of the variant that it is compared with.


@dataclass(frozen=True, kw_only=True)
class StudySpec:
    """A study as the user specified it. Nothing in it has been composed or loaded."""

    name: str
    question: str
    command: str  # The command line that reproduces the study.
    base_overrides: list[str]
    cli_overrides: list[str]  # They take precedence over the file.
    variants: list[Variant]
    seeds: list[int]
    tuning_grid: Grid
    tune_steps: str | None  # The number of updates in a tuning run, if it differs from the variant's.
    metric: str | None
    matched_setting: str | None  # The setting that is adjusted to give each variant its baseline's parameter count.
    evaluations: dict[str, list[str]]  # The overrides of each evaluation.
    # For each external system, its output file for `test` or for an evaluation.
    external_output_paths: dict[str, dict[str, str]]
    user_metric_settings: dict[str, dict[str, Any]]  # For each user-defined metric, a `_target_` and its settings.
    table_columns: list[str]
    display_names: dict[str, str]
    slurm: dict[str, Any]


def read_spec(name: str, overrides: Sequence[str]) -> StudySpec:
    """Read the study `name`, which may also be a file or a directory, with the command line's `overrides`."""
    path = _find_study_file(name)
    study_file_overrides = {}
    cli_overrides = {}
    for override in parse_overrides(overrides):
        if is_study_file_key(override.key_or_group):
            study_file_overrides[override.key_or_group] = str(override.input_line).partition("=")[2]
        else:
            cli_overrides[override.key_or_group] = str(override.input_line)
    try:
        _check_variant_override_conflicts(list(study_file_overrides), list(cli_overrides))
        study_file = read_study_file(path, study_file_overrides)
        spec = _build_spec(study_file, path, list(cli_overrides.values()), ["seqlab", "study", name, *overrides])
        tuning_run_count = len(expand_grid(spec.tuning_grid)) if spec.tuning_grid else 0
        _check_run_count(len(spec.variants) * (len(spec.seeds) + tuning_run_count))
        _check_names(spec)
        _check_overrides(spec)
    except (SeqlabError, yaml.YAMLError, RecursionError) as error:
        raise SeqlabError(f"{path}: {error}") from error
    return spec


def expand_grid(grid: Grid) -> list[GridPoint]:
    """Return the Cartesian product of `grid`. An empty grid has one, empty, point."""
    _check_run_count(math.prod(map(len, grid.values())))
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def format_overrides(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def parse_override_values(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the value that Hydra parses for each key in `overrides`."""
    return {override.key_or_group: override.value() for override in parse_overrides(overrides)}


def _find_study_file(name: str) -> Path:
    search_directories = [Path("experiments"), get_package_resource("experiments")]
    candidate_paths = [Path(name), Path(name, "study.yaml")]
    for directory in search_directories:
        candidate_paths.append(directory / name / "study.yaml")
    for path in candidate_paths:
        if path.is_file():
            return path
    study_names = set()
    for directory in search_directories:
        for path in directory.glob("*/study.yaml"):
            study_names.add(path.parent.name)
    raise SeqlabError(f"{name} is neither a study file nor the name of a study. {suggest_name(name, study_names)}")


def _build_spec(
    study_file: AxesFile | VariantsFile, path: Path, cli_overrides: list[str], command: list[str]
) -> StudySpec:
    directory = path.resolve().parent
    base = study_file.base
    if study_file.code is not None:
        # Unlike other paths, `code` is relative to the file, so that a study and its code can be moved together.
        base = [f"code={quote_value(str(directory / study_file.code))}", *base]
    if isinstance(study_file, VariantsFile):
        variants = _build_named_variants(study_file)
    else:
        variants = _build_grid_variants(study_file)
    return StudySpec(
        name=directory.name if path.stem == "study" else path.stem,
        question=study_file.question.strip(),
        command=shlex.join(command),
        base_overrides=base,
        cli_overrides=cli_overrides,
        variants=variants,
        seeds=study_file.seeds,
        tuning_grid=study_file.tune,
        tune_steps=study_file.tune_steps or None,
        metric=study_file.metric or None,
        matched_setting=study_file.match.get("parameters"),
        evaluations=study_file.evaluations,
        external_output_paths=study_file.outputs,
        user_metric_settings={name: parse_override_values(overrides) for name, overrides in study_file.metrics.items()},
        table_columns=study_file.table,
        display_names=study_file.names,
        slurm=study_file.slurm,
    )


def _build_named_variants(study_file: VariantsFile) -> list[Variant]:
    names = list(study_file.variants)
    baselines = study_file.baseline
    if baselines is None:
        baselines = names[0]
    if not isinstance(baselines, dict):
        baselines = dict.fromkeys(names, baselines)
    mentioned_names = [*baselines, *baselines.values()]
    for name in mentioned_names:
        if name not in names:
            raise SeqlabError(f"the baseline {name} is not a variant. {suggest_name(str(name), names)}")
    variants = []
    for name, overrides in study_file.variants.items():
        if name not in mentioned_names:
            raise SeqlabError(f"`baseline` does not specify what {name} is compared with.")
        variants.append(Variant(name, overrides, axis_values={}, baseline_name=baselines.get(name, name)))
    return variants


def _build_grid_variants(study_file: AxesFile) -> list[Variant]:
    grid = {}
    for key, axis in study_file.axes.items():
        if isinstance(axis, dict):
            _check_named_axis(key, list(axis))
        grid[key] = list(axis)
    points = expand_grid(grid)
    baseline_overrides = study_file.baseline
    if baseline_overrides is None:
        baseline_overrides = format_overrides(points[0])
    baseline_point = dict(_find_axis_value(override, grid) for override in baseline_overrides)
    variants = []
    for point in points:
        overrides = []
        for key, value in point.items():
            axis = study_file.axes[key]
            overrides += axis[value] if isinstance(axis, dict) else [f"{key}={value}"]
        # On an axis that the baseline omits, each variant is compared with the one that has the same value.
        baseline = _format_variant_name(point | baseline_point)
        variants.append(Variant(_format_variant_name(point), overrides, point, baseline))
    return variants


def _check_named_axis(axis_name: str, value_names: list[str]) -> None:
    """Check an axis whose values are names, each of which stands for several overrides."""
    are_identifiers = all(re.fullmatch(r"[a-zA-Z]\w*", name) for name in (axis_name, *value_names))
    if axis_name in _RESERVED_COLUMNS or not are_identifiers:
        raise SeqlabError(
            f"axes: name {axis_name} and its values by single words that results.csv does not use already."
        )


def _find_axis_value(override: str, grid: Grid) -> tuple[str, str]:
    """Return the key of `override`, and its value as `grid` spells it: 1e-3 matches 0.001."""
    key = override.partition("=")[0]
    for value in grid.get(key, []):
        if parse_override_values([f"{key}={value}"]) == parse_override_values([override]):
            return key, value
    raise SeqlabError(f"the baseline's {override} is not on the axes.")


def _format_variant_name(point: GridPoint) -> str:
    if not point:
        return "base"
    return ", ".join(format_overrides(point))


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise SeqlabError(f"the study has at least {run_count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")


def _check_variant_override_conflicts(file_keys: list[str], setting_keys: list[str]) -> None:
    """Check that the command line does not set a key both for all variants and with variants.NAME.KEY."""
    for file_key in file_keys:
        for key in (*file_keys, *setting_keys):
            if file_key.startswith("variants.") and file_key.endswith(f".{key}"):
                raise SeqlabError(f"{key} is set for every variant, and would hide {file_key}. Keep one of the two.")


def _check_names(spec: StudySpec) -> None:
    """Check the names of the evaluations, the user-defined metrics and the external systems."""
    for name in (*spec.evaluations, *spec.user_metric_settings):
        if name in ("train", "val", "test") or not re.fullmatch(r"[a-zA-Z][\w-]*", name):
            raise SeqlabError(
                f"name the evaluation or metric `{name}` by a single word, other than train, val and test."
            )
    variant_names = {variant.name for variant in spec.variants}
    test_set_names = ["test", *spec.evaluations]
    for system, paths in spec.external_output_paths.items():
        if system in variant_names:
            raise SeqlabError(f"`{system}` names both a variant and an external system. Rename one.")
        for name in paths:
            if name not in test_set_names:
                raise SeqlabError(
                    f"outputs: {system} names `{name}`, which is not an evaluation. {suggest_name(name, test_set_names)}"
                )


def _check_overrides(spec: StudySpec) -> None:
    """Check that no two parts of `spec` set the same key, and that each key can be set by the part that sets it."""
    varied_keys = set()
    for variant in spec.variants:
        keys = get_override_keys(variant.overrides)
        varied_keys.update(keys)
        if spec.matched_setting in (*keys, *spec.tuning_grid):
            raise SeqlabError(
                f"{spec.matched_setting} is set by `match`, so no variant, axis or tuning grid may set it."
            )
        if variant.axis_values:
            _check_axes_are_disjoint(variant)
    cli_keys = get_override_keys(spec.cli_overrides)
    for key in (*get_override_keys(spec.base_overrides), *cli_keys, *varied_keys, *spec.tuning_grid):
        if key in _RESERVED_SETTINGS:
            raise SeqlabError(f"a study sets `{key}` for each run itself. {_RESERVED_SETTINGS[key]}")
    for key in cli_keys:
        for section, grid_keys in (("tune", spec.tuning_grid), ("axes", spec.variants[0].axis_values)):
            if key in grid_keys:
                raise SeqlabError(f"the study varies {key}. To try other values, pass {section}.{key}=[a,b].")
    _check_tuning(spec, varied_keys)


def _check_axes_are_disjoint(variant: Variant) -> None:
    keys = [override.partition("=")[0] for override in variant.overrides]
    for key in keys:
        if keys.count(key) > 1:
            raise SeqlabError(f"two axes set {key}, so one of them would be mislabelled.")


def _check_tuning(spec: StudySpec, varied_keys: set[str]) -> None:
    """Check the tuning grid, and the `varied_keys` of the variants if a validation metric compares them."""
    keys_compared_on_validation = list(spec.tuning_grid)
    if spec.metric and spec.metric.startswith("val/"):
        keys_compared_on_validation += varied_keys
    for key in keys_compared_on_validation:
        if key.startswith("search."):
            raise SeqlabError(
                f"validation during training is greedy, so it cannot compare values of {key}. "
                f"Compare them with: seqlab evaluate RUN {key}=VALUE --split val"
            )
    if spec.tune_steps and (not spec.tuning_grid or any(key.startswith("trainer.max_") for key in spec.tuning_grid)):
        raise SeqlabError(f"tune_steps={spec.tune_steps} needs a `tune` grid that does not vary the training length.")
    conflicting_keys = sorted(varied_keys.intersection(spec.tuning_grid))
    if conflicting_keys:
        raise SeqlabError(f"{conflicting_keys[0]} is both tuned and set by a variant. Keep one of the two.")


def includes_training_time(metric: str, table_columns: Iterable[str]) -> bool:
    """Return whether train_seconds is a result of the study, so that the conditions of its timing matter."""
    return "train_seconds" in (metric, *table_columns)

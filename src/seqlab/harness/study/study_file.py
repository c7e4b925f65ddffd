"""Parse a study file, apply the command line's changes to it, and validate its structure.

Scalars stay text, so that Hydra parses them exactly as it parses the command line. YAML would read `no` as false,
and 1e-3 as a string.
"""

import re
import reprlib
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Discriminator, Field, Tag, ValidationError

from seqlab.data.text import read_lines
from seqlab.errors import SeqlabError, suggest_name

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 6
_NULL_SPELLINGS = ("", "null", "~")
_REPLACEABLE_KEYS = ("seeds", "metric", "tune_steps", "table")  # The command line may replace their whole value.
_LIST_TAG = "<list>"
_MAP_TAG = "<map>"
_EXPECTATIONS_BY_ERROR_TYPE = {
    "string_type": "must be text. Put it in quotes",
    "dict_type": "must be a map of `key: value` lines",
    "list_type": "needs a list of values, such as [a, b]",
    "too_short": "must not be empty",
}


def _format_value(value: Any) -> str:
    """Return a scalar or a nested list in Hydra's override syntax."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if not isinstance(value, str):
        raise ValueError("takes only text or a list as a setting's value. Put a map in quotes")
    return value


def _normalize_overrides(value: Any) -> list[Any]:
    """Convert a map of settings, or a single line of KEY=VALUE items, to a list of KEY=VALUE items."""
    if isinstance(value, dict):
        return [f"{key}={_format_value(item)}" for key, item in value.items()]
    if isinstance(value, list):
        return value
    if value in _NULL_SPELLINGS:
        return []
    return value.split()


def _check_unique_values(values: list[str]) -> list[str]:
    if len(set(values)) < len(values):
        raise ValueError("lists a value twice")
    return values


def _parse_seeds(value: Any) -> list[int]:
    is_nonempty_list = isinstance(value, list) and len(value) > 0
    if not is_nonempty_list or not all(isinstance(item, str) and item.isdecimal() for item in value):
        raise ValueError("must be a list of non-negative integers, such as [0, 1, 2]")
    seeds = list(map(int, value))
    if len(set(seeds)) < len(seeds):
        raise ValueError("lists a seed twice, which would count one run as two")
    return seeds


def _check_match(match: dict[str, str]) -> dict[str, str]:
    if match and (list(match) != ["parameters"] or not match["parameters"].startswith("model.")):
        raise ValueError("must have the form {parameters: model.SETTING}. For equal time, set trainer.max_time")
    return match


def _get_container_tag(value: Any) -> str:
    """Select the member of a union with a map, so that pydantic reports the errors of that member only."""
    return _MAP_TAG if isinstance(value, dict) else _LIST_TAG


Overrides = Annotated[list[str], BeforeValidator(_normalize_overrides)]
GridValues = Annotated[
    list[Annotated[str, BeforeValidator(_format_value)]], Field(min_length=1), AfterValidator(_check_unique_values)
]
# The values of one setting, or names that each stand for several overrides.
Axis = Annotated[
    Annotated[GridValues, Tag(_LIST_TAG)] | Annotated[dict[str, Overrides], Field(min_length=1), Tag(_MAP_TAG)],
    Discriminator(_get_container_tag),
]


class StudyFile(BaseModel):
    """The keys of every study file. docs/studies.md describes them."""

    question: str = ""
    code: str | None = None
    base: Overrides = []
    seeds: Annotated[list[int], BeforeValidator(_parse_seeds)] = [0, 1, 2]
    tune: dict[str, GridValues] = {}
    tune_steps: str | None = None
    metric: str | None = None
    match: Annotated[dict[str, str], AfterValidator(_check_match)] = {}
    evaluations: dict[str, Overrides] = {}
    outputs: dict[str, dict[str, str]] = {}
    metrics: dict[str, Overrides] = {}
    table: Overrides = []
    names: dict[str, str] = {}
    slurm: dict[str, Any] = {}


class AxesFile(StudyFile):
    """A study whose variants are the Cartesian product of `axes`."""

    axes: dict[str, Axis] = {}
    baseline: Overrides | None = None  # Its values on some or all of the axes.


class VariantsFile(StudyFile):
    """A study that lists its variants by name."""

    variants: Annotated[dict[str, Overrides], Field(min_length=1)]
    baseline: Any = None  # One variant's name, or a map from each variant's name to its baseline's.


_KEYS = {*AxesFile.model_fields, *VariantsFile.model_fields}


def is_study_file_key(key: str) -> bool:
    """Return whether a command-line override of `key` changes the study file, and not a setting of each run."""
    return key.partition(".")[0] in _KEYS and key != "code"


def read_study_file(path: Path, changes: dict[str, str]) -> AxesFile | VariantsFile:
    """Read the file at `path`, and apply `changes`, which maps dotted keys to values from the command line."""
    fields = _read_fields(path)
    for key, text in changes.items():
        _apply_override(fields, key, text)
    if "variants" in fields and "axes" in fields:
        raise SeqlabError("a study takes `axes` or `variants`, not both.")
    try:
        if "variants" in fields:
            return VariantsFile.model_validate(fields)
        return AxesFile.model_validate(fields)
    except ValidationError as error:
        raise SeqlabError(_describe_validation_error(error)) from error


def _describe_validation_error(error: ValidationError) -> str:
    first_error = error.errors()[0]
    location = ": ".join(str(part) for part in first_error["loc"] if part not in (_LIST_TAG, _MAP_TAG))
    expectation = _EXPECTATIONS_BY_ERROR_TYPE.get(first_error["type"], first_error["msg"])
    return f"`{location}` {expectation.removeprefix('Value error, ')}. It is {reprlib.repr(first_error['input'])}."


def _read_fields(path: Path) -> dict[str, Any]:
    """Return the top-level keys of the file at `path` that have a value."""
    size = path.stat().st_size
    if size > _MAX_BYTES:
        raise SeqlabError(f"a study file may have at most {_MAX_BYTES:,} bytes, and this one has {size:,}.")
    document = _require_map(_parse_yaml("\n".join(read_lines(path))), "the file")
    fields = {}
    for key, value in document.items():
        if key not in _KEYS:
            raise SeqlabError(f"a study has no key `{key}`. {suggest_name(key, _KEYS)}")
        if value not in _NULL_SPELLINGS:
            fields[key] = value
    return fields


def _require_map(value: Any, description: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SeqlabError(f"{description} must be a map of `key: value` lines. It is {reprlib.repr(value)}.")
    return value


def _apply_override(fields: dict[str, Any], key: str, text: str) -> None:
    """Apply the command-line override `key=text` to the unvalidated `fields` of a study file."""
    section, _, subkey = key.partition(".")
    if key in _REPLACEABLE_KEYS:
        fields[key] = _parse_yaml(text)
    elif section == "slurm" and subkey:
        *parent_names, option_name = key.split(".")
        options = fields
        for parent_name in parent_names:
            options = _require_map(options.setdefault(parent_name, {}), parent_name)
        options[option_name] = _convert_slurm_value(yaml.compose(text), _parse_yaml(text))
    elif section in ("axes", "tune") and subkey:
        grid = _require_map(fields.setdefault(section, {}), section)
        values = _parse_yaml(text)
        if isinstance(grid.get(subkey), dict):
            values = _select_named_values(key, grid[subkey], values)
        grid[subkey] = values
    elif section == "variants":
        _add_variant_override(_require_map(fields.get(section, {}), section), key, text)
    else:
        raise SeqlabError(f"{key} can be set only in the study file.")


def _select_named_values(key: str, named_values: dict[str, Any], names: Any) -> dict[str, Any]:
    if not isinstance(names, list) or not all(isinstance(name, str) and name in named_values for name in names):
        raise SeqlabError(f"{key}={names} must be a list of some of: {', '.join(named_values)}.")
    return {name: named_values[name] for name in names}


def _add_variant_override(variants: dict[str, Any], key: str, text: str) -> None:
    """Append an override to the variant that `key`, of the form variants.NAME.KEY, names. NAME may contain dots."""
    for name in sorted(variants, key=len, reverse=True):
        prefix = f"variants.{name}."
        if key.startswith(prefix):
            try:
                overrides = _normalize_overrides(variants[name])
            except ValueError as error:
                raise SeqlabError(f"`variants: {name}` {error}.") from error
            variants[name] = [*overrides, f"{key.removeprefix(prefix)}={text}"]
            return
    raise SeqlabError(f"{key} must have the form variants.NAME.KEY, with one of: {', '.join(variants)}.")


def _parse_yaml(text: str) -> Any:
    return _convert_node(yaml.compose(text), visited_ids=set(), depth=0)


def _convert_node(node: yaml.Node | None, visited_ids: set[int], depth: int) -> Any:
    """Convert `node` to dicts, lists and strings. `visited_ids` detects aliases, which could expand exponentially."""
    if node is None:
        return ""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [value_node for _, value_node in node.value]
    is_nested_alias = id(node) in visited_ids and any(isinstance(child, yaml.CollectionNode) for child in children)
    if depth > _MAX_DEPTH or is_nested_alias:
        raise SeqlabError(
            f"line {node.start_mark.line + 1} is nested too deeply. A study file may have {_MAX_DEPTH} levels, "
            "and no alias of a nested list or map."
        )
    visited_ids.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item, visited_ids, depth + 1) for item in node.value]
    fields: dict[str, Any] = {}
    for key_node, value_node in node.value:
        line_number = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise SeqlabError(f"the key on line {line_number} must be text. Put it in quotes.")
        key = key_node.value
        if key in fields:  # YAML would silently keep the last value.
            raise SeqlabError(f"`{key}` is defined a second time on line {line_number}.")
        fields[key] = _convert_node(value_node, visited_ids, depth + 1)
        if depth == 0 and key == "slurm" and isinstance(value_node, yaml.MappingNode):
            fields[key] = _convert_slurm_value(value_node, fields[key])
    return fields


def _convert_slurm_value(node: yaml.Node | None, value: Any) -> Any:
    """Convert the unquoted integers, booleans and nulls in `value`, which `_convert_node` read from `node`.

    All other scalars and all list items stay text. YAML would read 0123 as 83, and 1:30:00 as 5400.
    """
    if isinstance(node, yaml.MappingNode):
        converted = {}
        for key_node, value_node in node.value:
            converted[key_node.value] = _convert_slurm_value(value_node, value[key_node.value])
        return converted
    if not isinstance(node, yaml.ScalarNode) or node.style is not None:
        return value
    if node.tag.endswith((":bool", ":null")) or re.fullmatch(r"0|-?[1-9][0-9]*", value):
        return yaml.safe_load(value)
    return value

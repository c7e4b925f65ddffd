"""Parse KEY=VALUE overrides, and work with configs, which are plain nested dicts."""

import copy
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from seqlab.errors import SeqlabError, suggest_name

Config = dict[str, Any]
GROUPS = ("data", "model", "optim", "recipe")  # Hydra's config groups: the directories of configs/ to choose from.
_PARSER = OverridesParser.create()


# The built-in YAML files


def get_package_resource(name: str) -> Path:
    """Return the path of configs/ or experiments/: inside the package in a wheel, and beside src/ in a checkout."""
    package = Path(__file__).parents[1]
    if (package / name).is_dir():
        return package / name
    return package.parents[1] / name


def compose_with_hydra(overrides: list[str]) -> DictConfig:
    """Return Hydra's unresolved composition of configs/config.yaml and `overrides`, with its `hydra` section."""
    try:
        with hydra.initialize_config_dir(str(get_package_resource("configs")), version_base="1.3"):
            return hydra.compose("config", overrides, return_hydra_config=True)
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        raise SeqlabError(f"There is no {group}={option}. {suggest_name(option, error.options or [])}") from error


def read_data_preset(name: str) -> dict[str, Any]:
    """Return the `data` settings of the built-in file configs/data/`name`.yaml."""
    settings: Any = OmegaConf.to_container(compose_with_hydra([f"data={quote_value(name)}"]).data, resolve=True)
    return settings


# Overrides


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    """Parse the KEY=VALUE strings `overrides`, and keep the last one for each key."""
    if isinstance(overrides, str):
        raise SeqlabError(f"Give the settings as a list, such as {overrides.split()!r}.")
    by_key: dict[str, Override] = {}
    for override in map(_parse_override, overrides):
        if override.is_sweep_override():
            raise SeqlabError(
                f"{override.input_line} gives several values. Write a list as [a,b]; to try each value, "
                "make the setting an axis of a study."
            )
        by_key.pop(override.key_or_group, None)  # Hydra raises an error for a group that is selected twice.
        by_key[override.key_or_group] = override
    return list(by_key.values())


def _parse_override(line: str) -> Override:
    """Parse `line` as it is or, failing that, with its value quoted.

    Hydra requires quotes around a path with accents or brackets, and a shell removes them.
    """
    key, separator, value = line.partition("=")
    candidates = []
    if not _is_unquoted_path(key, value):
        candidates.append(line)
    if value.startswith("[") and value.endswith("]"):
        quoted_items = [quote_value(item.strip()) for item in value[1:-1].split(",")]
        candidates.append(f"{key}=[{','.join(quoted_items)}]")
    elif separator:
        candidates.append(f"{key}={quote_value(value)}")
    for candidate in candidates:
        try:
            return _PARSER.parse_overrides([candidate])[0]
        except (OverrideParseException, HydraException):
            continue
    raise SeqlabError(f"Cannot read {line!r}. Settings have the form KEY=VALUE, such as model.width=128.")


def _is_unquoted_path(key: str, value: str) -> bool:
    """Return whether `value` is a path that Hydra might misread, such as the directory 2024 or the file a,b.txt."""
    if value in ("", "null") or value.startswith(("'", '"')) or "${" in value:
        return False
    return key in ("out", "code", "init") or ("," in value and os.path.exists(value))  # noqa: PTH110


def quote_value(text: str) -> str:
    """Return `text` as a quoted string of Hydra's grammar, which escapes backslashes only before a quote."""
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", text).replace("'", "\\'")
    return f"'{escaped}'"


def get_override_keys(overrides: Sequence[str]) -> list[str]:
    return [override.key_or_group for override in parse_overrides(overrides)]


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """Return a copy of the stored `config` with `overrides` applied, without Hydra, which would evaluate ${...} in it."""
    config = copy.deepcopy(config)
    for override in parse_overrides(overrides):
        *section_names, name = override.key_or_group.split(".")
        adds_search_setting = override.is_add() and section_names == ["search"] and bool(config["search"])
        if override.key_or_group not in flatten_config(config) and not adds_search_setting:
            raise make_unknown_setting_error(override.key_or_group, config)
        section = config
        for section_name in section_names:
            section = section[section_name]
        section[name] = override.value()
    return config


def make_unknown_setting_error(key: str, config: Config, may_add: bool = False) -> SeqlabError:
    """Return the error for a `key` that `config` lacks. With `may_add`, it also explains the syntax +KEY."""
    section = key.partition(".")[0]
    top_level_names = set(GROUPS)
    same_name_keys = []
    same_section_keys = []
    for known_key in flatten_config(config):
        if known_key.startswith("chosen.") or "_target_" in known_key:
            continue
        top_level_names.add(known_key.partition(".")[0])
        if known_key.rpartition(".")[2] == key.rpartition(".")[2]:
            same_name_keys.append(known_key)
        if known_key.startswith(f"{section}."):
            same_section_keys.append(known_key)
    if same_name_keys:
        hint = f"Did you mean {same_name_keys[0]}?"
    elif same_section_keys:
        hint = suggest_name(key, same_section_keys)
    else:
        hint = suggest_name(section, top_level_names)
    if may_add and "." in key:
        hint += f"\nIf your class or Lightning takes it, and no YAML file lists it, write +{key}."
    choice = config["chosen"].get(section)
    if choice:
        return SeqlabError(f"{section}={choice} has no setting {key}. {hint}")
    return SeqlabError(f"There is no setting {key}. {hint}")


# Flat configs


def flatten_config(config: Config, prefix: str = "") -> dict[str, Any]:
    """Return the values of `config` by dotted key, such as model.width. An empty dict is a value."""
    flat_config: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat_config.update(flatten_config(value, f"{prefix}{key}."))
        else:
            flat_config[f"{prefix}{key}"] = value
    return flat_config


def describe_changes(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str] | None = None) -> list[str]:
    """Return "KEY: OLD -> NEW" for each of `keys`, by default all, whose value differs between the two flat dicts."""
    if not keys:
        keys = old | new
    changes = []
    for key in keys:
        if old.get(key) != new.get(key):
            changes.append(f"{key}: {old.get(key)} -> {new.get(key)}")
    return changes

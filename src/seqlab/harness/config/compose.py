"""Compose the requested config with Hydra. The result is a plain dict, so nothing in it is evaluated later."""

import ast
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from seqlab.errors import SeqlabError
from seqlab.utils.config import (
    GROUPS,
    Config,
    compose_with_hydra,
    flatten_config,
    get_override_keys,
    get_package_resource,
    make_unknown_setting_error,
    parse_overrides,
    quote_value,
)
from seqlab.utils.console import console

_WANDB_VARIABLES = ("WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_RUN_GROUP", "WANDB_NAME")


def compose(overrides: Sequence[str]) -> Config:
    """Return configs/config.yaml with `overrides` applied. Its section `chosen` has the choice for each config group."""
    lines = []
    code = None
    for override in parse_overrides(overrides):
        key = override.key_or_group
        if key == "code" and override.value():
            code = Path(str(override.value())).expanduser().resolve()
        if re.match(r"hydra\b(?!\.searchpath)", key):
            raise SeqlabError(
                f"{key} has no effect: seqlab uses Hydra only to compose settings. Set the run directory with out=DIR."
            )
        # An argument of Lightning's Trainer may have the prefix +, whether or not config.yaml lists it.
        lines.append(re.sub(r"^\+(?=trainer\.)", "++", str(override.input_line)))
    search_path = []
    if code and (code / "configs").is_dir():
        search_path.append(f"hydra.searchpath=[{quote_value(f'file://{code / "configs"}')}]")

    try:
        composed = compose_with_hydra(lines + search_path)
        settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        config: Any = OmegaConf.to_container(settings, resolve=True)
    except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
        return _retry_or_raise(error, lines, code)
    choices = {str(group): name for group, name in composed.hydra.runtime.choices.items() if "hydra/" not in group}
    if code:
        _check_no_shadowed_files(choices, code / "configs")
    uninterpolated: Any = OmegaConf.to_container(settings)
    _check_interpolations(flatten_config(uninterpolated), flatten_config(config), get_override_keys(overrides))
    if isinstance(config.get("wandb"), dict) and config["wandb"].get("tags") == []:
        for tag in os.environ.get("WANDB_TAGS", "").split(","):
            if tag.strip():
                config["wandb"]["tags"].append(tag.strip())
    return {"chosen": dict.fromkeys(GROUPS) | choices, **config}


def _retry_or_raise(error: Exception, lines: list[str], code: Path | None) -> Config:
    """Raise Hydra's `error` as a `SeqlabError`, unless it is about a network setting for what may be a baseline.

    A baseline ignores such a setting, and only its class says whether a model is one. So the overrides `lines` are
    composed again with the setting added, and `build_model` decides.
    """
    match = re.match(r"Could not override '([^']+)'", str(error))
    group_lines = [line for line in lines if line.partition("=")[0] in (*GROUPS, "code")]
    if match is None or group_lines == lines:
        raise SeqlabError(f"Cannot compose the settings: {' '.join(str(error).splitlines()[:2])}") from error
    unknown_key = match[1]
    section, _, name = unknown_key.partition(".")
    default_config = compose(group_lines)
    if "width" not in default_config["model"] and section == "model" and name in get_network_setting_names(code):
        return compose([re.sub(rf"^(?={re.escape(unknown_key)}=)", "+", line) for line in lines])
    raise make_unknown_setting_error(unknown_key, default_config, may_add=True) from error


def _check_no_shadowed_files(choices: dict[str, str], user_directory: Path) -> None:
    """Raise an error if a file of `choices` is both built in and in `user_directory`, whose copy Hydra would ignore."""
    builtin_directory = get_package_resource("configs")
    if user_directory == builtin_directory:
        return
    for group, name in choices.items():
        file_name = f"{group}/{name}.yaml"
        if (user_directory / file_name).is_file() and (builtin_directory / file_name).is_file():
            raise SeqlabError(
                f"{user_directory / file_name} would be shadowed by the built-in {file_name}. Give it another name."
            )


def _check_interpolations(
    uninterpolated: dict[str, Any], interpolated: dict[str, Any], override_keys: Collection[str]
) -> None:
    """Warn of each value that comes from the environment. Raise an error if an override refers to an unresolved key."""
    for key, value in uninterpolated.items():
        for variable in re.findall(r"oc\.env:\s*['\"]?(\w+)", str(value)):
            if variable in os.environ and variable not in _WANDB_VARIABLES:
                _warn_once_of_variable(key, variable)
        if key not in override_keys:
            continue
        for other_key in re.findall(r"\$\{([\w.]+)\}", str(value)):
            if interpolated.get(other_key, "") in (None, "auto"):
                raise SeqlabError(f"{key} refers to {other_key}, which has no value yet. Give {other_key} one.")


@cache
def _warn_once_of_variable(key: str, variable: str) -> None:
    console.print(
        f"Note: {key} takes its value from the environment variable {variable}. A run stores that value in its "
        "directory and logs it to W&B. If it is a secret, stop now, and read it from os.environ in your code instead."
    )


# The YAML files


def get_config_directories(code: Path | str | None) -> list[Path]:
    """Return the built-in configs directory, followed by the one in the user's directory `code`."""
    directories = [get_package_resource("configs")]
    if code:
        directories.append(Path(code).expanduser() / "configs")
    return directories


def get_network_setting_names(code: Path | str | None) -> set[str]:
    """Return the names that the YAML file of any model sets."""
    names: set[str] = set()
    for directory in get_config_directories(code):
        for path in directory.glob("model/*.yaml"):
            settings = _read_yaml(path)
            if settings.get("model"):  # A file with `@package _global_`.
                settings = settings["model"]
            names.update(settings)
    return names


def find_config_files(choices: dict[str, str | None], code: Path | None) -> list[Path]:
    """Return the YAML files that `choices`, the section `chosen` of a config, composes."""
    directories = get_config_directories(code)
    queue = ["config"]
    for group, choice in choices.items():
        queue.append(f"{group.partition('@')[0]}/{choice}")
    paths = []
    for name in queue:
        path = _find_config_file(name, directories)
        if path is None or path in paths:
            continue
        paths.append(path)
        for entry in _read_yaml(path).get("defaults", []):
            if isinstance(entry, str):
                queue.append(posixpath.join(posixpath.dirname(name), entry.partition("@")[0]))
    return paths


def _find_config_file(name: str, directories: Iterable[Path]) -> Path | None:
    if ".." in name:  # A stored run is untrusted, so its choices must not lead out of `directories`.
        return None
    for directory in directories:
        path = directory / f"{name.strip('/').removesuffix('.yaml')}.yaml"
        if path.is_file():
            return path
    return None


def _read_yaml(path: Path) -> dict[str, Any]:
    contents = yaml.safe_load(path.read_bytes())
    return contents if contents else {}


# A trial of a W&B sweep. `wandb agent` describes it in the environment, and passes its settings as overrides.


def get_trial_id() -> str | None:
    """Return the W&B run id of the trial that this process runs, or None outside a sweep."""
    if not os.environ.get("WANDB_SWEEP_ID"):
        return None
    return os.environ.get("WANDB_RUN_ID")


def add_trial_overrides(overrides: Sequence[str]) -> list[str]:
    """In a sweep, extend `overrides` so that the trial logs online and has a separate run directory.

    Two trials with equal settings would otherwise share one directory.
    """
    trial_id = get_trial_id()
    if not trial_id:
        return list(overrides)
    lines = [_convert_agent_override(line) for line in overrides]
    sweep_directory = Path("runs", f"sweep-{os.environ['WANDB_SWEEP_ID']}")
    for override in parse_overrides(lines):
        if override.key_or_group == "out" and override.value():
            sweep_directory = Path(str(override.value()))
    if "WANDB_MODE" not in os.environ:
        lines.insert(0, "wandb.mode=online")
    return [*lines, f"out={quote_value(str(sweep_directory / trial_id))}"]


def _convert_agent_override(override: str) -> str:
    """Return `override` in Hydra's syntax. The agent writes None, lists and dicts as Python literals."""
    key, _, text = override.partition("=")
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return override
    if value is None or isinstance(value, list | dict):
        return f"{key}={_format_value(value)}"
    return override


def _format_value(value: object) -> str:
    """Return `value` in Hydra's override syntax."""
    if value is None:
        return "null"
    if isinstance(value, str):
        return quote_value(value)
    if isinstance(value, list):
        return "[" + ",".join(_format_value(item) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    return str(value)

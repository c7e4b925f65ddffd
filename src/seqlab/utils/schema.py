"""Signatures are the schema: validate settings against the constructor that takes them, and checksum the files they name."""

import importlib
import inspect
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from seqlab.bounds import NotInput
from seqlab.errors import SeqlabError, UnknownSettingError, suggest_name
from seqlab.utils.files import compute_digest, compute_directory_checksums, compute_sha256
from seqlab.utils.provenance.code_directory import user_code

_VALIDATION_HINTS = {
    "trainer.max_time": " Write it as DD:HH:MM:SS.",
    "trainer.val_check_interval": " It counts updates.",
}
_MOVED_CLASS_HINT = "If a stored run names it and it has moved, map it under `targets` in configs/migrations.yaml."


class Parameter(NamedTuple):
    """A constructor's parameter. A required one has the default `inspect.Parameter.empty`."""

    type_hint: Any
    default: Any


# Classes


def resolve_code_directory(code: str | None) -> Path | None:
    """Return the absolute path of the setting `code`, or None if it is not set."""
    if not code:
        return None
    directory = Path(code).expanduser().resolve()
    if not directory.is_dir():
        raise SeqlabError(f"code={code} is not a directory.")
    return directory


def find_class[T](target: object, base: type[T], code: Path | None, installed: bool = False) -> type[T]:
    """Import the concrete subclass of `base` that `target` names, from seqlab, `__main__` or the directory `code`.

    A config may come from another person's run directory, so no other module is imported. `installed` also allows
    any installed library, and is only for settings that are never read from a stored run.
    """
    module_name, _, class_name = str(target).rpartition(".")
    _prepare_import(str(target), code, installed)
    try:
        cls = getattr(importlib.import_module(module_name), class_name, None)
    except ModuleNotFoundError as error:
        raise SeqlabError(f"Cannot import {target}: {error}. {_MOVED_CLASS_HINT}") from error
    if cls is None:
        hint = "Define it in this notebook or script first." if module_name == "__main__" else _MOVED_CLASS_HINT
        raise SeqlabError(f"{module_name} has no class {class_name}. {hint}")
    if not (inspect.isclass(cls) and issubclass(cls, base)):
        raise SeqlabError(f"{target} must be a subclass of {base.__module__}.{base.__name__}.")
    abstract_methods = sorted(getattr(cls, "__abstractmethods__", ()))
    if abstract_methods:
        raise SeqlabError(f"{target} must define the method(s) {', '.join(abstract_methods)}.")
    return cls


def _prepare_import(target: str, code: Path | None, installed: bool) -> None:
    """Raise an error unless `find_class` may import the module of `target`, and put `code` on the import path."""
    module_name = target.rpartition(".")[0]
    package = module_name.partition(".")[0]
    is_always_trusted = package in ("seqlab", "__main__")
    is_user_defined = False
    if code and package and not is_always_trusted:
        is_user_defined = PathFinder.find_spec(package, [str(code)]) is not None
    if code and package == code.name and not is_user_defined:
        raise SeqlabError(
            f"A _target_ is relative to the code directory: write {target.partition('.')[2]}, not {target}."
        )
    if not (is_user_defined or is_always_trusted or (installed and package and find_spec(package))):
        raise SeqlabError(
            f"{target} is not part of seqlab. If you trust it, name the directory that contains it: "
            "code=DIR when training, --code DIR when using a run."
        )
    user_code.activate(code)
    if is_user_defined:
        user_code.check_module_name(module_name)


# Settings


@cache
def get_parameters(cls: type) -> dict[str, Parameter]:
    """Return the constructor's parameters by name. One that takes `**settings` also has those of its parent class."""
    parameters: dict[str, Parameter] = {}
    for ancestor in cls.__mro__:
        constructor = vars(ancestor).get("__init__")
        if constructor is None:
            continue
        type_hints = get_type_hints(constructor, include_extras=True)
        _self, *declared = inspect.signature(constructor).parameters.values()
        takes_keywords = False
        for parameter in declared:
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_keywords = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                parameters.setdefault(parameter.name, Parameter(type_hints.get(parameter.name, Any), parameter.default))
        if not takes_keywords:
            break
    if is_dataclass(cls):
        for field in fields(cls):
            if field.default_factory is not MISSING and field.name in parameters:
                parameters[field.name] = parameters[field.name]._replace(default=field.default_factory())
    return parameters


def get_defaults(cls: type) -> dict[str, Any]:
    """Return the constructor's defaults as JSON values. A run stored before a setting existed gets its default."""
    defaults = {}
    for name, parameter in get_parameters(cls).items():
        if parameter.default is not inspect.Parameter.empty:
            defaults[name] = _get_adapter(cls, name).dump_python(parameter.default, mode="json", warnings=False)
    return defaults


def validate_settings(cls: type, settings: Any, section: str, supplied: Collection[str] = ()) -> dict[str, Any]:
    """Return `settings` as JSON values, with the defaults of `cls` added.

    `section` is the prefix of the keys in error messages. The parameters in `supplied` come from the program, and
    are not settings.
    """
    if not isinstance(settings, dict):
        raise SeqlabError(f"{section} is a group of settings, and cannot be {settings!r}.")
    prefix = f"{section}." if section else ""
    expected_names = [name for name in get_parameters(cls) if name not in supplied]
    for name in settings:
        if name in expected_names:
            continue
        if is_dataclass(cls) and name in get_type_hints(cls) and "__init__" not in vars(cls):
            raise SeqlabError(f"{prefix}{name} becomes a setting once {cls.__name__} has a @dataclass line of its own.")
        raise UnknownSettingError(f"There is no setting {prefix}{name}. {suggest_name(name, expected_names)}")
    values = get_defaults(cls) | settings
    validated = {}
    for name in expected_names:
        key = f"{prefix}{name}"
        if name not in values:
            raise SeqlabError(
                f"{key} needs a value. Give +{key}=VALUE, or put it in the YAML file. For runs that were stored before "
                f"it existed, also give it a default in {cls.__name__}: the value that keeps their behaviour."
            )
        validated[name] = _validate_value(cls, name, values[name], key)
    return validated


def validate_section[T](
    base: type[T], settings: Any, section: str, code: Path | None, supplied: Collection[str] = ()
) -> tuple[type[T], dict[str, Any]]:
    """Return the subclass of `base` that the `_target_` of `settings` names, and the settings validated against it."""
    if not (isinstance(settings, dict) and "_target_" in settings):
        message = f"{section} must be a group of settings with a _target_."
        if section == "data":
            message += " The first line of a file under configs/data/ must be `# @package _global_`."
        raise SeqlabError(message)
    arguments = dict(settings)
    target = arguments.pop("_target_")
    cls = find_class(target, base, code)
    return cls, {"_target_": target, **validate_settings(cls, arguments, section, supplied)}


def instantiate[T](cls: type[T], settings: dict[str, Any], **supplied: Any) -> T:
    """Call `cls` with the validated `settings`, and with those `supplied` arguments that its constructor takes."""
    arguments = {name: _parse_value(cls, name, value) for name, value in settings.items() if name != "_target_"}
    supplied = {name: value for name, value in supplied.items() if name in get_parameters(cls)}  # type: ignore[arg-type]
    return cls(**arguments, **supplied)


@cache
def _get_adapter(cls: type, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_parameters(cls)[name].type_hint)


def _parse_value(cls: type, name: str, value: Any) -> Any:
    """Convert the JSON value `value` to the type of the parameter `name`."""
    if get_parameters(cls)[name].type_hint is Any:
        return value
    # In JSON mode, strict validation accepts an integer for a float, but not "1" or true for 1.
    return _get_adapter(cls, name).validate_json(json.dumps(value, allow_nan=False), strict=True)


def _validate_value(cls: type, name: str, value: Any, key: str) -> Any:
    """Return the normalised JSON form of `value` for the parameter `name`. An error names the setting as `key`."""
    try:
        parsed = _parse_value(cls, name, value)
    except ValidationError as error:
        expected = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in error.errors())
        hint = _VALIDATION_HINTS.get(key, "")
        raise SeqlabError(f"{key}={value!r} is not valid: expected {', or '.join(expected)}.{hint}") from error
    except (TypeError, ValueError) as error:
        raise SeqlabError(f"{key}={value!r} is not valid: expected a finite, plain value.") from error
    if parsed is value:
        return value
    return _get_adapter(cls, name).dump_python(parsed, mode="json")


# The files that settings name, such as a teacher's run. They affect a result just as the data does.


def compute_input_checksums(cls: type, settings: dict[str, Any], bare_directories: bool = True) -> dict[str, str]:
    """Return a checksum for each of the `settings` of `cls` that names existing files or directories.

    Without `bare_directories`, a value names a directory only if it contains a slash.
    """
    checksums = {}
    for name, parameter in get_parameters(cls).items():
        paths = _find_input_paths(parameter.type_hint, settings.get(name), bare_directories)
        if paths:
            checksums[name] = compute_digest([_compute_path_checksum(path) for path in paths])
    return checksums


def find_named_paths(cls: type, settings: dict[str, Any], bare_directories: bool) -> list[Path]:
    """Return the paths that `compute_input_checksums` reads, and those that the `NotInput` settings of `cls` name."""
    paths = []
    for name, parameter in get_parameters(cls).items():
        if NotInput not in (parameter.type_hint, *get_args(parameter.type_hint)):
            paths += _find_input_paths(parameter.type_hint, settings.get(name), bare_directories)
            continue
        for text in iterate_strings(settings.get(name)):
            path = Path(os.path.expanduser(text))  # noqa: PTH111
            if not _contains_working_directory(path):
                paths.append(path)
    return paths


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string and path in `value`, which may be nested in lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_strings(item)


def _find_input_paths(type_hint: Any, value: Any, bare_directories: bool) -> list[Path]:
    """Return the existing files and directories that `value` names, except the working directory and its parents."""
    if _is_never_input(type_hint):
        return []
    paths = []
    for text in iterate_strings(value):
        # Unlike the methods of Path, the functions of os.path accept a string of any length.
        name = os.path.expanduser(text)  # noqa: PTH111
        is_directory = (bare_directories or "/" in text) and os.path.isdir(name)  # noqa: PTH112
        if os.path.isfile(name) or (is_directory and not _contains_working_directory(Path(name))):  # noqa: PTH113
            paths.append(Path(name))
    return paths


def _is_never_input(type_hint: Any) -> bool:
    return get_origin(type_hint) is Literal or type_hint == NotInput or any(map(_is_never_input, get_args(type_hint)))


def _contains_working_directory(path: Path) -> bool:
    return Path.cwd().is_relative_to(path.resolve())


def _compute_path_checksum(path: Path) -> str:
    if path.is_file():
        return compute_sha256(path)
    best_checkpoint = path / "checkpoints" / "best.ckpt"
    if best_checkpoint.is_file():  # Only a run's weights count, because its directory may gain logs and figures.
        return compute_sha256(best_checkpoint)
    return compute_digest(compute_directory_checksums(path))

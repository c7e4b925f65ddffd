"""Describe a class that a notebook or a script defines, and that therefore has no module file to checksum."""

__lazy_modules__ = ["pandas"]

import dis
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch

from seqlab.utils.files import compute_digest
from seqlab.utils.provenance.locations import classify_file


class _SourceText(str):
    """A function's source code. It is only for display, because the hash of its bytecode follows it."""


def get_source(classes: Iterable[type], normalized: bool = False) -> str:
    """Return a text that describes `classes` and the user's functions, classes and values that they refer to.

    Any edit changes the text. `normalized` omits the source code, so that comments and formatting do not change it.
    """
    visited: dict[int, Any] = {}
    lines = []
    for cls in classes:
        for line in _describe_recursively(cls.__name__, cls, visited):
            if not (normalized and isinstance(line, _SourceText)):
                lines.append(line)
    return "\n".join(lines)


def find_modules(classes: Iterable[type]) -> set[str]:
    """Return the modules that define `classes`, their bases, and the globals that a notebook's class refers to."""
    visited: dict[int, Any] = {}
    module_names: set[str] = set()
    for cls in classes:
        module_names.update(ancestor.__module__ for ancestor in cls.__mro__)
        if cls.__module__ == "__main__":
            _describe_recursively(cls.__name__, cls, visited)
    for value in visited.values():
        if isinstance(value, ModuleType):
            module_names.add(value.__name__)
        else:
            module_names.add(str(getattr(value, "__module__", "")))
    return module_names


def is_user_defined(value: Any) -> bool:
    """Whether the module, class, function or instance `value` comes from the user's code, and not from a library."""
    if isinstance(value, FunctionType):
        module_name = value.__globals__.get("__name__")
    else:
        module_name = getattr(value, "__module__", "")
    if module_name == "__main__":
        return True
    module = value if isinstance(value, ModuleType) else sys.modules.get(str(module_name))
    filename = getattr(module, "__file__", None) or ""
    return filename.endswith(".py") and classify_file(filename) == "user"


def _describe_recursively(name: str, value: Any, visited: dict[int, Any]) -> list[str]:
    """Return the lines for `value` and for all that it refers to, except for the objects in `visited`."""
    if isinstance(value, str | bytes | int | float | None | Path):
        return [f"{name} = {value!r}"]
    if id(value) in visited:
        return []
    visited[id(value)] = value  # The reference keeps its id from being reused.
    lines = list(_describe_value(name, value))
    prefix = "" if isinstance(value, FunctionType) else f"{name}."
    for child_name, child in _get_children(value).items():
        lines += _describe_recursively(prefix + child_name, child, visited)
    return lines


def _describe_value(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield f"{name} = an array with the checksum {compute_digest(value.tolist())}"
    elif isinstance(value, pd.DataFrame | pd.Series | pd.Index):  # Their repr omits rows.
        yield f"{name} = a table with the checksum {compute_digest(pd.DataFrame(value).to_csv())}"
    elif isinstance(value, torch.nn.Module) and not is_user_defined(value):
        weights = {key: tensor.tolist() for key, tensor in value.state_dict().items()}
        yield f"{name} = a module with the checksum {compute_digest([repr(value), weights])}"
    elif isinstance(value, ModuleType) and is_user_defined(value):
        yield Path(str(value.__file__)).read_text("utf-8")
    elif isinstance(value, FunctionType) and is_user_defined(value):
        with suppress(OSError):  # The interactive interpreter keeps no source.
            yield _SourceText(inspect.getsource(value.__code__))
        # The bytecode is hashed, because a script's file may have been edited after it started.
        instructions = list(map(repr, _iterate_instructions(value.__code__)))
        yield f"# {name}: {compute_digest(instructions)}"
    else:
        definition = value if hasattr(value, "__name__") else type(value)
        line = f"{name}: {getattr(definition, '__module__', '')} {definition.__name__}"
        if definition is not value and not _get_children(value):
            # A library's object, such as parsed arguments, is compared by its repr. That may contain a secret.
            line += " " + compute_digest(re.sub(r" at 0x\w+", "", repr(value)))
        yield line


def _get_children(value: Any) -> dict[str, Any]:
    """Return the objects that `value` contains or refers to, by name. A library's object has none."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {repr(key): item for key, item in value.items()}
    if isinstance(value, classmethod | staticmethod | property | cached_property | partial):
        return {name: getattr(value, name, None) for name in ("__func__", "fget", "func", "args", "keywords")}
    if hasattr(value, "__wrapped__") and not is_user_defined(value):
        return {"wrapped": value.__wrapped__}
    if isinstance(value, ModuleType) or not is_user_defined(value):
        return {}
    if isinstance(value, FunctionType):
        return _get_function_children(value)
    children = {}
    for name, attribute in getattr(value, "__dict__", {}).items():
        if not _is_generated(name, attribute):
            children[name] = attribute
    children["bases"] = list(value.__bases__) if isinstance(value, type) else [type(value)]
    return children


def _get_function_children(function: FunctionType) -> dict[str, Any]:
    """Return the globals, closure variables and default arguments of `function`, and the function that it wraps."""
    children = {}
    for operation, name in _iterate_instructions(function.__code__):
        if operation == "LOAD_GLOBAL" and name in function.__globals__:
            children[name] = eval(name, function.__globals__)  # Unlike a dictionary lookup, it resolves a lazy import.
    children |= inspect.getclosurevars(function).nonlocals
    if function.__defaults__ is not None or function.__kwdefaults__ is not None:
        children["defaults"] = [function.__defaults__, function.__kwdefaults__]
    if hasattr(function, "__wrapped__"):
        children["wrapped"] = function.__wrapped__
    return children


def _is_generated(name: str, attribute: Any) -> bool:
    """Whether Python or `dataclass` added this attribute to a class."""
    if name in ("_abc_impl", "__annotate_func__"):
        return True
    has_source = isinstance(attribute, FunctionType) and inspect.unwrap(attribute).__code__.co_filename != "<string>"
    return name.startswith("__") and not has_source


def _iterate_instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the name and the argument of each instruction of `code` and of its nested functions."""
    yield "arguments", inspect.getargs(code)
    yield "handlers", code.co_exceptiontable
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _iterate_instructions(instruction.argval)
        elif isinstance(instruction.argval, frozenset):  # Its order depends on the hash seed.
            yield instruction.opname, sorted(map(repr, instruction.argval))
        elif instruction.opname != "NOP":
            yield instruction.opname, instruction.argval

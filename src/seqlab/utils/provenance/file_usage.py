"""Observe which files outside the installed libraries this process imports and opens.

`sys.modules` alone cannot say which modules a run uses: it also holds what a notebook or an earlier run imported, and
a repeated import raises no audit event. So each executed import is observed, together with the code that executed it.
A file used at import time is a dependency of the importing module. Any other file goes to the active `Recording`s.

`import seqlab` installs the hooks, so this module imports no third-party library. The hooks also run for every
import and `open` of a library, so they dismiss those by string comparisons alone.
"""

import ast
import builtins
import dis
import importlib.util
import os
import stat
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from seqlab.utils.provenance.locations import (
    PACKAGE,
    classify_file,
    get_code_path,
    is_library_file,
    is_presentation_code,
    normalize_path,
)

_MAX_CONFIG_BYTES = 100_000
_CONFIG_SUFFIXES = (".toml", ".yaml", ".yml", ".json", ".ini", ".cfg", ".conf")
_AUDIT_EVENTS = frozenset(["open", "exec", "os.rename"])
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
# These packages read source files, compiled kernels and credentials for their own purposes, whoever calls them.
_TOOL_PACKAGES = (
    "linecache.",
    "netrc.",
    "importlib.metadata.",
    "torch._dynamo.",
    "torch._inductor.",
    "triton.",
    "wandb.",
)
_MODEL_PACKAGES = ("seqlab.models.", "seqlab.layers.")  # In a fork, these hold the user's code.


@dataclass(frozen=True)
class FileVersion:
    """A file as it was when this process loaded it."""

    path: Path
    modified_ns: int
    size: int
    content: bytes | None = field(repr=False, compare=False)  # Only for Python source and small configuration files.


class Recording:
    """The files that were used while `activate` was in effect."""

    def __init__(self) -> None:
        self.started_ns = time.time_ns()
        self.files: set[FileVersion] = set()
        self.written_paths: set[Path] = set()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Record within this context. Recordings may be nested, and each of them gets every file."""
        entry = (self, set(_iterate_frames(sys._getframe())))
        _active_recordings.append(entry)
        try:
            yield
        finally:
            _active_recordings.remove(entry)


_active_recordings: list[tuple[Recording, set[FrameType]]] = []  # Each with the frames that enclose its context.
_module_versions: dict[Path, FileVersion] = {}
_module_namespaces: dict[Path, dict[str, Any]] = {}
_import_time_dependencies: dict[Path, set[FileVersion]] = defaultdict(set)
_memoized_dependencies: dict[Path, set[FileVersion]] = defaultdict(set)
_preloaded_paths: set[Path] = set()  # The user's modules that were imported before `install_hooks`.
_thread_state = threading.local()
import_roots: dict[Path, Path] = {}  # For each imported file, the entry of sys.path that contains it.
import_checks: list[Callable[[Path, str], None]] = []  # Called with the user's file and the name that it imports.


@cache  # Reloading the package calls it again.
def install_hooks() -> None:
    """Start observing imports and opened files, for the rest of this process."""
    for module in list(sys.modules.values()):
        version = get_module_version(module)
        if version is not None and not version.path.is_relative_to(PACKAGE):
            _preloaded_paths.add(version.path)
    original_import = builtins.__import__
    # `importlib.import_module` bypasses `__import__`, and callers may already hold a reference to it. So the function
    # that it delegates to is wrapped.
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    original_import_module = bootstrap._gcd_import

    def observe_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer = globals.get("__file__") if isinstance(globals, dict) else None
        if isinstance(importer, str):
            author = classify_file(importer)
            # A library's import statement names a library. Native code such as pickle, which may import any module on
            # its caller's behalf, passes a list.
            if author == "library" and type(fromlist) is not list:
                return original_import(name, globals, locals, fromlist, level)
            if author == "user" and level == 0:
                for check in import_checks:
                    check(get_code_path(importer), name)
        module = original_import(name, globals, locals, fromlist, level)
        if _may_be_tracked(module):
            module_name = module.__name__ if fromlist or level else name  # `import a.b` returns the package `a`.
            _record_import(module_name, fromlist or (), sys._getframe().f_back)
        return module

    def observe_import_module(name: str, package: str | None = None, level: int = 0) -> Any:
        module = original_import_module(name, package, level)
        if _may_be_tracked(module):
            _record_import(_get_namespace(module)["__name__"], (), sys._getframe().f_back)
        return module

    builtins.__import__ = observe_import
    bootstrap._gcd_import = observe_import_module
    sys.addaudithook(_observe_audit_event)


@contextmanager
def suspend_recording() -> Iterator[None]:
    """Ignore the files that this thread opens within the context."""
    was_suspended = getattr(_thread_state, "is_suspended", False)
    _thread_state.is_suspended = True
    try:
        yield
    finally:
        _thread_state.is_suspended = was_suspended


def read_version(path: Path) -> FileVersion | None:
    """Return the current version of `path`, or None if it is not a readable regular file."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        content = None
        if path.suffix == ".py" or (path.suffix in _CONFIG_SUFFIXES and status.st_size <= _MAX_CONFIG_BYTES):
            with suspend_recording():
                content = path.read_bytes()
    except (OSError, ValueError):
        return None
    return FileVersion(path, status.st_mtime_ns, status.st_size, content)


def get_module_version(module: object) -> FileVersion | None:
    """Return the version of the file that `module` was loaded from, or None for a library and for `__main__`."""
    namespace = _get_namespace(module)
    filename = namespace.get("__file__")
    if not isinstance(filename, str) or classify_file(filename) == "library" or _is_main(namespace):
        return None
    path = get_code_path(filename)
    if path not in _module_versions:
        version = read_version(path)
        if version is None:
            return None
        _module_versions[path] = version
    if path not in import_roots:
        depth = str(namespace.get("__name__")).count(".")
        if path.name == "__init__.py":
            depth += 1
        import_roots[path] = path.parents[min(depth, len(path.parents) - 1)]
    _module_namespaces[path] = namespace
    return _module_versions[path]


def get_module_versions(module_name: str, fromlist: Iterable[str] = ()) -> list[FileVersion]:
    """Return the versions of the loaded module `module_name`, its parent packages and its submodules in `fromlist`."""
    if "*" in fromlist:
        fromlist = _get_namespace(sys.modules.get(module_name)).get("__all__", ())
    names = [f"{module_name}.{attribute}" for attribute in fromlist]
    while module_name:
        names.append(module_name)
        module_name = module_name.rpartition(".")[0]
    versions = []
    for name in names:
        version = get_module_version(sys.modules.get(name))
        if version is not None:
            versions.append(version)
    return versions


def add_to_recordings(version: FileVersion) -> None:
    """Count `version` as used by each active recording, as when a cached result replaces reading it."""
    for recording, _ in _active_recordings:
        recording.files.add(version)


def collect_dependencies(roots: Iterable[FileVersion], include_memoized: bool) -> set[FileVersion]:
    """Return `roots` and the files that they used at import time, transitively, without following presentation code.

    `include_memoized` adds the files that a process loads only once, for whichever run needs them first: those of
    resolved lazy imports, and those used by functions that may keep a result in their module.
    """
    pending = list(roots)
    versions = set()
    while pending:
        version = pending.pop()
        if version in versions or is_presentation_code(version.path):
            continue
        versions.add(version)
        pending.extend(_import_time_dependencies.get(version.path, ()))
        if include_memoized:
            pending.extend(_memoized_dependencies.get(version.path, ()))
        if version.path in _preloaded_paths or (include_memoized and b"lazy" in (version.content or b"")):
            pending.extend(_find_bound_imports(version))
    return versions


def _find_bound_imports(version: FileVersion) -> list[FileVersion]:
    """Return the modules of those import statements in `version` that have bound a name in its globals.

    The hooks miss an import that ran before they were installed. They also miss a lazy import after its first use, and
    `lazy from module import name` altogether if `module` is already loaded.
    """
    namespace = _module_namespaces.get(version.path, {})
    versions = []
    for statement in _parse_imports(version):
        for alias in statement.names:
            bound_name = alias.asname or alias.name.partition(".")[0]
            is_bound = bound_name in namespace and type(namespace[bound_name]).__name__ != "lazy_import"
            if not is_bound and bound_name != "*":
                continue
            if isinstance(statement, ast.Import):
                versions += get_module_versions(alias.name)
                continue
            with suppress(ImportError):  # A relative import outside a package.
                relative_name = "." * statement.level + (statement.module or "")
                module_name = importlib.util.resolve_name(relative_name, namespace.get("__package__"))
                versions += get_module_versions(module_name, [alias.name])
    return versions


@cache
def _parse_imports(version: FileVersion) -> list[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(version.content or b"")
    except (SyntaxError, ValueError):  # A preloaded module's file may have been edited since.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def _get_namespace(module: object) -> dict[str, Any]:
    """Return the globals of `module` without an attribute lookup, which would load a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def _is_main(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") in ("__main__", "__mp_main__")


def _may_be_tracked(module: object) -> bool:
    namespace = module.__dict__ if type(module) is ModuleType else _get_namespace(module)
    filename = namespace.get("__file__")
    if isinstance(filename, str):
        return classify_file(filename) != "library"
    return "__path__" in namespace  # A namespace package has no file, but its submodules do.


def _iterate_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _record_import(module_name: str, fromlist: Iterable[str], frame: FrameType | None) -> None:
    """Record the files of an import statement that `frame` has executed."""
    versions = get_module_versions(module_name, fromlist)
    if not versions:
        return
    module_path, function_frames = _split_stack(frame)
    for version in versions:
        _record_dependency(version, module_path, function_frames)
    if module_path is not None:
        return
    for recording, enclosing_frames in _active_recordings:
        callers = set(function_frames) - enclosing_frames
        if not any(map(_is_presentation_frame, callers)):
            recording.files.update(versions)


def _is_presentation_frame(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return classify_file(filename) == "seqlab" and is_presentation_code(get_code_path(filename))


def _observe_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _AUDIT_EVENTS or getattr(_thread_state, "is_suspended", False):
        return
    if event == "exec":
        code = arguments[0]
        if isinstance(code, CodeType) and code.co_name == "<module>" and classify_file(code.co_filename) != "library":
            _record_execution(normalize_path(code.co_filename), sys._getframe().f_back)
        return
    file = arguments[1] if event == "os.rename" else arguments[0]
    if isinstance(file, int):  # A file descriptor.
        return
    try:
        filename = os.fsdecode(file)
        if filename.endswith(".pyc") or is_library_file(filename):
            return
        path = normalize_path(filename)
    except (OSError, ValueError):  # The call that raised the event reports its own error.
        return
    if event == "os.rename" or arguments[2] & _WRITE_FLAGS:
        _record_write(path)
    elif not is_library_file(str(path)):
        _record_read(path, sys._getframe().f_back)


def _record_write(path: Path) -> None:
    """Mark `path` as an output of the active recordings, even if it was read before."""
    for recording, _ in _active_recordings:
        recording.written_paths.add(path)
        for versions in list(_memoized_dependencies.values()):
            versions -= {version for version in versions if version.path == path}


def _record_execution(path: Path, frame: FrameType | None) -> None:
    """Store the version of a Python file that is about to be executed, by an import, a reload or `runpy`."""
    version = read_version(path)
    if version is None:
        return
    _module_versions[path] = version
    _import_time_dependencies.pop(path, None)
    _memoized_dependencies.pop(path, None)
    _preloaded_paths.discard(path)
    _record_read(path, frame)


def _record_read(path: Path, frame: FrameType | None) -> None:
    """Record `path` if the user's code is among the callers. seqlab checksums the files that it reads for itself."""
    module_path, function_frames = _split_stack(frame)
    user_frames: set[FrameType] = set()
    for caller in function_frames:
        package_prefix = f"{caller.f_globals.get('__name__')}."
        if not user_frames and package_prefix.startswith(_TOOL_PACKAGES):
            return
        if package_prefix.endswith(".file_usage.") and caller.f_code.co_name == read_version.__name__:
            return  # The hooks of a renamed copy of this package, in the same process, are reading the file.
        is_user_code = _is_main(caller.f_globals) or classify_file(caller.f_code.co_filename) == "user"
        if is_user_code or package_prefix.startswith(_MODEL_PACKAGES):
            user_frames.add(caller)
    is_user_module = module_path is not None and classify_file(str(module_path)) == "user"
    if not user_frames and not is_user_module:
        return
    version = read_version(path)
    if version is None:
        return
    _record_dependency(version, module_path, function_frames)
    for recording, enclosing_frames in _active_recordings:
        if module_path is None and user_frames - enclosing_frames:
            recording.files.add(version)


def _split_stack(frame: FrameType | None) -> tuple[Path | None, list[FrameType]]:
    """Return the file of the innermost module that is being imported, if any, and the frames that it has called."""
    function_frames: list[FrameType] = []
    for caller in _iterate_frames(frame):
        code = caller.f_code
        if code.co_name == "<module>" and code.co_filename == caller.f_globals.get("__file__"):
            # A module that trains while it is being imported encloses the recording, like a script.
            is_enclosing = any(caller in enclosing_frames for _, enclosing_frames in _active_recordings)
            if not is_enclosing and not _is_main(caller.f_globals):
                return get_code_path(code.co_filename), function_frames
        function_frames.append(caller)
    return None, function_frames


def _record_dependency(version: FileVersion, module_path: Path | None, function_frames: list[FrameType]) -> None:
    """Attribute `version` to the module that is being imported, and to those whose functions may memoize it."""
    if module_path is not None:
        _import_time_dependencies[module_path].add(version)
    for frame in function_frames:
        filename = frame.f_code.co_filename
        if classify_file(filename) == "seqlab":
            break
        if classify_file(filename) == "user" and _may_memoize(frame):
            _memoized_dependencies[get_code_path(filename)].add(version)


def _may_memoize(frame: FrameType) -> bool:
    """Whether the function of `frame` can keep a result in its module, so that a later run would not repeat its work."""
    code = frame.f_code
    if hasattr(type(frame.f_globals.get(code.co_name)), "cache_info") or code.co_varnames[:1] == ("cls",):
        return True
    if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
        return True
    return any(isinstance(frame.f_globals.get(name), dict | list | set) for name in code.co_names)

"""Name and checksum the files that a run used, and compare such a record with today's files."""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from seqlab.errors import SeqlabError
from seqlab.utils.files import compute_digest, compute_sha256
from seqlab.utils.provenance import file_usage, notebook
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.provenance.file_usage import FileVersion, Recording
from seqlab.utils.provenance.locations import PACKAGE, can_change_results

SourceRecord = dict[str, Any]  # The `source` of provenance.json. See `make_source_record`.
_CREDENTIAL_NAMES = re.compile(r"secret|credential|passw|(?<![a-z])(auth|token|keys?|apikey)(?![a-z])", re.IGNORECASE)
_UNKNOWN_CHECKSUM = "modified during the run"


@dataclass(frozen=True)
class SourceFile:
    """A file that a run used. `name` is its relative path in RUN/code, and stays the same when the project moves."""

    name: str
    path: Path
    checksum: str
    ast_hash: str  # Comments, docstrings and formatting do not affect it. For other files than Python's, the checksum.
    origin: dict[str, Any] | None  # For a file outside seqlab and the `code` directory, how to find it again.
    content: bytes | None = field(repr=False)  # None if the file must not be copied.


def collect_import_time_files(module_names: Iterable[str], code: Path | None) -> list[SourceFile]:
    """Return the loaded modules `module_names`, and what they imported and opened while they were imported."""
    versions = file_usage.collect_dependencies(get_root_versions(module_names), include_memoized=False)
    return _describe_files(versions, code, None)


def collect_recorded_files(
    recording: Recording, module_names: Iterable[str], code: Path | None, excluded_paths: Collection[Path]
) -> list[SourceFile]:
    """Return the files of `recording` and of `module_names`, without outputs and inputs below `excluded_paths`."""
    roots = [*recording.files, *get_root_versions(module_names)]
    excluded = {path.expanduser().resolve() for path in excluded_paths}
    versions = set()
    for version in file_usage.collect_dependencies(roots, include_memoized=True):
        if version.path not in file_usage.import_roots:
            resolved = version.path.resolve()
            # Native code, such as `torch.save`, writes without an audit event.
            is_new_data = version.content is None and version.modified_ns > recording.started_ns
            is_output = is_new_data or version.path in recording.written_paths or not resolved.exists()
            if is_output or excluded.intersection([resolved, *resolved.parents]):
                continue
        versions.add(version)
    return _describe_files(versions, code, recording.started_ns)


def get_root_versions(module_names: Iterable[str]) -> list[FileVersion]:
    """Return the versions of the loaded modules `module_names` and of their parent packages."""
    versions = []
    for name in module_names:
        versions += file_usage.get_module_versions(name)
    return versions


def _describe_files(versions: set[FileVersion], code: Path | None, started_ns: int | None) -> list[SourceFile]:
    """Return a `SourceFile` for each of `versions` that can change a result and is not private."""
    roots = {file_usage.import_roots[version.path] for version in versions if version.path in file_usage.import_roots}
    files: dict[str, SourceFile] = {}
    for version in sorted(versions, key=lambda version: (version.path, version.modified_ns)):
        path = version.path
        is_module = path in file_usage.import_roots
        if not can_change_results(path) or (not is_module and _is_private(path, code)):
            continue
        _check_not_edited(version, started_ns)
        name, origin = _locate_file(path, code, roots)
        checksum, ast_hash = _compute_hashes(version)
        content = version.content
        if not is_module and _CREDENTIAL_NAMES.search(path.name):
            content = None
        files.setdefault(name, SourceFile(name, path, checksum, ast_hash, origin, content))
    return list(files.values())


def _check_not_edited(loaded: FileVersion, started_ns: int | None) -> None:
    """Raise an error if the file changed after it was loaded, unless it changed after the time `started_ns`."""
    current = file_usage.read_version(loaded.path)
    if current is None or (started_ns is not None and current.modified_ns >= started_ns):
        return
    is_edited = current != loaded if loaded.content is None else current.content != loaded.content
    if is_edited:
        raise SeqlabError(f"{loaded.path} was edited after this program loaded it. Start the program again.")


def _count_common_parts(first: Path, second: Path) -> int:
    """Return how many leading parts two absolute paths share: 1 for the root alone, and 0 on different drives."""
    return sum(first.is_relative_to(directory) for directory in (second, *second.parents))


def _is_private(path: Path, code: Path | None) -> bool:
    """Whether `path` is hidden or W&B's, as credentials, a user's settings and caches are."""
    for base in (code or Path.cwd(), Path.cwd()):
        parts = path.parts[_count_common_parts(path, base) :]
        if not any(part.startswith(".") or part == "wandb" for part in parts):
            return False
    return True


def _locate_file(path: Path, code: Path | None, import_roots: set[Path]) -> tuple[str, dict[str, Any] | None]:
    """Return the `name` and the `origin` of a `SourceFile`."""
    if path.is_relative_to(PACKAGE):
        return path.relative_to(PACKAGE.parent).as_posix(), None
    if code and path.is_relative_to(code):
        return path.relative_to(code).as_posix(), None
    base = code or Path.cwd()
    location = path
    if _count_common_parts(path, base) > 1:
        location = Path(os.path.relpath(path, base))
    is_module = path in file_usage.import_roots
    origin = {"path": location.as_posix(), "is_module": is_module}
    # In the copy, a module is importable by its name, and a file beside it is still beside it.
    roots = [file_usage.import_roots[path]] if is_module else [*sorted(import_roots, reverse=True), Path.cwd()]
    for root in roots:
        if path.is_relative_to(root) and not (code and (code / path.relative_to(root)).exists()):
            return path.relative_to(root).as_posix(), origin
    parts = [part for part in location.parts if part not in ("..", location.anchor)]
    return "/".join(["external", *parts]), origin


def _compute_hashes(version: FileVersion) -> tuple[str, str]:
    """Return the checksum and the AST hash of `version`."""
    if version.content is not None:
        return _hash_content(version.content, version.path)
    if file_usage.read_version(version.path) != version:
        return _UNKNOWN_CHECKSUM, _UNKNOWN_CHECKSUM
    checksum = _hash_large_file(version)
    return checksum, checksum


@cache
def _hash_large_file(version: FileVersion) -> str:
    with file_usage.suspend_recording():
        return compute_sha256(version.path)


@cache
def _hash_content(content: bytes, path: Path) -> tuple[str, str]:
    checksum = hashlib.sha256(content).hexdigest()
    may_read_itself = not path.is_relative_to(PACKAGE) and re.search(rb"__doc__|getdoc|getsource", content)
    if path.suffix != ".py" or may_read_itself:
        return checksum, checksum
    try:
        tree = ast.parse(content, path)
    except (SyntaxError, ValueError):  # A recorded file may since have been edited into any state.
        return checksum, checksum
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return checksum, compute_digest(ast.unparse(tree))


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def make_source_record(files: Iterable[SourceFile], earlier: SourceRecord | None = None) -> SourceRecord:
    """Return the stored form of `files`. The entries of `earlier` take precedence."""
    record: SourceRecord = {"files": {}, "meanings": {}, "origins": {}}
    for file in files:
        record["files"][file.name] = file.checksum
        record["meanings"][file.name] = file.ast_hash
        if file.origin:
            record["origins"][file.name] = file.origin
    for part, entries in record.items():
        record[part] = dict(sorted((entries | (earlier or {}).get(part, {})).items()))
    return {"digest": compute_digest(record["files"]), **record}


def _find_recorded_file(record: SourceRecord, name: str, code: Path | None) -> FileVersion | None:
    """Return the current version of the file that `record` lists as `name`, or None if it no longer exists."""
    base = code or Path.cwd()
    origin = record.get("origins", {}).get(name)
    if origin is None and name.startswith(f"{PACKAGE.name}/"):
        candidates = [PACKAGE.parent / name]
    elif origin is None:
        candidates = [base / name]
    elif origin["is_module"]:
        candidates = [base / name, *(Path(entry, name) for entry in sys.path), base / origin["path"]]
    else:
        candidates = [base / origin["path"], base / name]
    for candidate in candidates:
        version = file_usage.read_version(Path(os.path.abspath(candidate)))  # noqa: PTH100
        if version is not None:
            return version
    return None


def find_changed_files(
    record: SourceRecord, code: Path | None, loaded: SourceRecord | None = None, include_missing: bool = True
) -> list[str]:
    """Return the names in `record` whose files differ today. `loaded` has the hashes of files that are already known."""
    kind = "meanings" if "meanings" in record else "files"  # Format 1 has only the checksums of whole files.
    changed = []
    for name, expected in record[kind].items():
        if name in record.get("unused", []):  # Format 2 listed optional parts that the run left off.
            continue
        actual = loaded[kind].get(name) if loaded else None
        if actual is None:
            version = _find_recorded_file(record, name, code)
            if version is not None:
                checksum, ast_hash = _compute_hashes(version)
                actual = ast_hash if kind == "meanings" else checksum
        if actual != expected and (include_missing or actual is not None):
            changed.append(name)
    return changed


def replay_record(record: SourceRecord, code: Path | None) -> None:
    """Add the files of `record` to the active recordings, because a cached result that depends on them is in use."""
    for name in record["files"]:
        version = _find_recorded_file(record, name, code)
        if version is not None:
            if record["origins"].get(name, {}).get("is_module"):
                file_usage.import_roots.setdefault(version.path, version.path.parents[name.count("/")])
            file_usage.add_to_recordings(version)


def compute_file_hashes(paths: Iterable[Path], code: Path | None, normalized: bool = False) -> dict[str, str]:
    """Return the checksums, or with `normalized` the AST hashes, of the Python files `paths` by their names."""
    versions = {version for version in map(file_usage.read_version, paths) if version is not None}
    return _get_hashes(_describe_files(versions, code, None), normalized)


def compute_class_hashes(cls: type, normalized: bool = False) -> list[object]:
    """Return checksums of the code that defines `cls`. What its methods import or open needs a `Recording`."""
    files = collect_import_time_files(notebook.find_modules([cls]), user_code.directory)
    hashes = _get_hashes(files, normalized)
    if cls.__module__ == "__main__":
        return [notebook.get_source([cls]), hashes]
    return [hashes]


def _get_hashes(files: list[SourceFile], normalized: bool) -> dict[str, str]:
    record = make_source_record(files)
    return dict(record["meanings" if normalized else "files"])

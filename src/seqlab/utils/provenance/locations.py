"""Classify a file by its location: as a library's, seqlab's or the user's, and by whether it can change a result.

`import seqlab` imports this module, so it imports only the standard library.
"""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parents[2]
_PACKAGE_PREFIX = f"{PACKAGE}{os.sep}"
_UNRESOLVED_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"
_SYSTEM_DIRECTORIES = ["/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share", f"{sys.base_prefix}/share"]


def can_change_results(path: Path) -> bool:
    """Whether an edit to `path` makes a run that loaded it stale. Of the harness, only harness/trainer does."""
    if path.is_relative_to(PACKAGE / "harness"):
        return path.is_relative_to(PACKAGE / "harness" / "trainer")
    return not is_presentation_code(path)


@cache
def is_presentation_code(path: Path) -> bool:
    """Whether `path` is in `seqlab.inspection`, or is a task's integration.py or visualization.py.

    Neither these files nor those that only they import can change a result.
    """
    if path.is_relative_to(PACKAGE / "tasks"):
        return path.stem in ("integration", "visualization")
    return path.is_relative_to(PACKAGE / "inspection")


@cache
def classify_file(filename: str) -> Literal["library", "seqlab", "user"]:
    """Return who wrote the code with this `__file__` or `co_filename`."""
    if is_library_file(filename):
        return "library"
    path = get_code_path(filename)
    if path.is_relative_to(PACKAGE):
        return "seqlab"
    return "library" if is_library_file(str(path)) else "user"


def is_library_file(filename: str) -> bool:
    """Whether the spelling of `filename` alone shows that it belongs to a library or to the system.

    It is called for every file that the process opens, so it compares strings only.
    """
    if filename.startswith((_PACKAGE_PREFIX, _UNRESOLVED_PACKAGE_PREFIX)) or f"{os.sep}..{os.sep}" in filename:
        return False
    if filename.startswith(_LIBRARY_PREFIXES):
        return True
    return f"{os.sep}site-packages{os.sep}" in filename or f"{os.sep}dist-packages{os.sep}" in filename


def normalize_path(filename: str) -> Path:
    """Make `filename` absolute. A symbolic link keeps its name, so a linked package stays inside its `code` directory."""
    path = Path(filename).absolute()
    if ".." in path.parts or str(path).startswith(_UNRESOLVED_PACKAGE_PREFIX):
        return path.resolve()
    return path


get_code_path = cache(normalize_path)  # An import inside `forward` is observed at every step.


def _find_library_prefixes() -> tuple[str, ...]:
    prefixes = ["<"]  # Frozen or generated code.
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    for directory in map(Path, directories + _SYSTEM_DIRECTORIES):
        prefixes += [f"{directory}{os.sep}", f"{directory.resolve()}{os.sep}"]
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if entry:
            prefixes += _find_installed_prefixes(Path(entry).absolute())
    return tuple(prefixes)


def _find_installed_prefixes(directory: Path) -> list[str]:
    """Return the packages and modules that `pip install --target` put into `directory`, which may hold other code too."""
    names = set()
    for record_path in directory.glob("*.dist-info/RECORD"):
        for line in record_path.read_text("utf-8").splitlines():
            name, slash, _ = line.partition(",")[0].partition("/")
            names.add(name + os.sep if slash else name)
    return [f"{directory}{os.sep}{name}" for name in sorted(names) if name and not name.startswith("..")]


_LIBRARY_PREFIXES = _find_library_prefixes()

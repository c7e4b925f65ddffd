"""Import modules from the user's `code` directory."""

import os
import sys
from pathlib import Path
from types import ModuleType

from seqlab.errors import SeqlabError
from seqlab.utils.provenance import file_usage
from seqlab.utils.provenance.locations import PACKAGE


class _UserCode:
    """The active `code` directory.

    Python keeps one module for each name, and two directories may each have a `helpers.py`. So only the active
    directory's modules are in `sys.modules`.
    """

    def __init__(self) -> None:
        self.directory: Path | None = None
        self._inactive_modules: dict[Path, dict[str, ModuleType]] = {}
        self._was_added_to_path = False

    def activate(self, directory: Path | None) -> None:
        """Put `directory` first on `sys.path`, and swap its modules for those of the previous one. None does nothing."""
        if directory is None or (directory == self.directory and sys.path[0] == str(directory)):
            return
        if self.directory is not None:
            self._inactive_modules[self.directory] = _remove_modules(self.directory)
            if self._was_added_to_path and str(self.directory) in sys.path:
                sys.path.remove(str(self.directory))
        self.directory = directory
        self._was_added_to_path = str(directory) not in sys.path
        other_entries = [entry for entry in sys.path if entry != str(directory)]
        sys.path[:] = [str(directory), *other_entries]
        for name, module in self._inactive_modules.pop(directory, {}).items():
            sys.modules.setdefault(name, module)

    def check_module_name(self, module_name: str) -> None:
        """Raise an error if importing `module_name` would return a loaded module instead of the directory's file."""
        package = module_name.partition(".")[0]
        if self.directory is None or package == PACKAGE.name or package not in sys.modules:
            return
        for path in (self.directory / package / "__init__.py", self.directory / f"{package}.py"):
            if path.is_file():
                if Path(_get_module_filename(package)).resolve() != path.resolve():
                    raise SeqlabError(f"This program already has another module named {package}. Rename {path}.")
                return

    def check_import(self, importer: Path, module_name: str) -> None:
        """Apply `check_module_name` to an import that the file `importer` executes, if it is in the directory."""
        if self.directory is not None and importer.is_relative_to(self.directory):
            self.check_module_name(module_name)


user_code = _UserCode()
file_usage.import_checks.append(user_code.check_import)


def _remove_modules(directory: Path) -> dict[str, ModuleType]:
    """Remove the top-level modules and packages of `directory` from `sys.modules`, and return them by name.

    Other modules below `directory` stay, because it may also contain the virtual environment.
    """
    packages = set()
    for name in list(sys.modules):
        package = name.partition(".")[0]
        stem = f"{directory}{os.sep}{package}"
        if package != PACKAGE.name and _get_module_filename(name).startswith((stem + os.sep, stem + ".")):
            packages.add(package)
    modules = {}
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            modules[name] = sys.modules.pop(name)
    return modules


def _get_module_filename(module_name: str) -> str:
    namespace = getattr(sys.modules[module_name], "__dict__", {})  # Reading `__file__` would load a lazy module.
    return str(namespace.get("__file__") or "")

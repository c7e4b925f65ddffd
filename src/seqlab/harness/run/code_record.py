"""Record the code behind a run. Only the files that it used are stored, because any other might contain a secret."""

import json
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from seqlab.data.work_cache import get_cache_directories
from seqlab.harness.config.compose import find_config_files
from seqlab.harness.run import distributed
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.training import collectives
from seqlab.utils.config import get_package_resource
from seqlab.utils.files import find_unused_path, open_atomic, read_json, write_json
from seqlab.utils.provenance import source
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.provenance.file_usage import collect_dependencies, suspend_recording
from seqlab.utils.provenance.locations import PACKAGE
from seqlab.utils.provenance.source import SourceFile

GitState = dict[str, str | None]  # The "commit", and the uncommitted changes as "diff".


def collect_used_files(experiment: Experiment, output_directory: Path) -> list[SourceFile]:
    """Return the files that `experiment` has used so far, except outputs, caches and the inputs that settings name."""
    with suspend_recording():
        excluded_paths = [
            *get_cache_directories(),
            get_package_resource("configs"),
            output_directory,
            *experiment.named_paths,
        ]
        user_code.activate(experiment.code_directory)
        module_names = experiment.root_modules
        return source.collect_recorded_files(
            experiment.recording, module_names, experiment.code_directory, excluded_paths
        )


class CodeRecord:
    """The git state of the files that `experiments` have used so far, and their contents for a copy.

    `package` is the state of seqlab's files, and `user_states` that of the user's files, by `code` directory.
    """

    def __init__(self, experiments: Iterable[Experiment], output_directory: Path) -> None:
        self.files: list[SourceFile] = []
        self._package_paths: set[Path] = set()
        self._user_paths: dict[Path, set[Path]] = defaultdict(set)
        self._user_configs: dict[str, bytes] = {}  # By their names in the copy.
        for experiment in experiments:
            self._add_experiment(experiment, output_directory)
        installed_state = _read_installed_state()
        self.package = _read_git_state(PACKAGE, self._package_paths) if installed_state is None else installed_state
        self.user_states = {
            directory: _read_git_state(directory, paths) for directory, paths in self._user_paths.items()
        }
        self._is_package_unversioned = installed_state is None and not self.package["commit"]

    def _add_experiment(self, experiment: Experiment, output_directory: Path) -> None:
        code = experiment.code_directory
        builtin_configs = get_package_resource("configs")
        files = collect_used_files(experiment, output_directory)
        self.files += files
        paths = [file.path for file in files if file.content is not None]
        for path in find_config_files(experiment.config["chosen"], code):
            paths.append(path)
            if code and not path.is_relative_to(builtin_configs):
                self._user_configs[path.relative_to(code).as_posix()] = path.read_bytes()
        for path in paths:
            if path.is_relative_to(PACKAGE) or path.is_relative_to(builtin_configs):
                self._package_paths.add(path)
            elif code:
                self._user_paths[code].add(path)
        # `files` omits most of the harness, which makes no run stale. Restoring the run's code needs it too.
        for version in collect_dependencies(source.get_root_versions(experiment.root_modules), include_memoized=False):
            if version.path.is_relative_to(PACKAGE / "harness") and version.path.exists():
                self._package_paths.add(version.path)

    @property
    def has_uncommitted_changes(self) -> bool:
        if self.package["diff"]:
            return True
        return any(state["diff"] or not state["commit"] for state in self.user_states.values())

    def copy_to(self, directory: Path) -> None:
        """Copy the user's files to `directory`, and seqlab's too if neither git nor pip can restore them."""
        contents = dict(self._user_configs)
        if self._is_package_unversioned:
            for path in self._package_paths:
                contents[path.relative_to(PACKAGE.parents[1]).as_posix()] = path.read_bytes()
        _update_copy(directory, contents | _get_user_contents(self.files))


class SourceRecorder(Callback):
    """Adds the files that any rank has used since the start to the run's provenance.json and its copy of the code."""

    def __init__(self, experiment: Experiment, run: RunDirectory) -> None:
        self.experiment = experiment
        self.run = run
        self._sent_names: set[str] = set()

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        self.update_record()  # Before the checkpoint is written, so that no saved weights depend on an unlisted file.

    def update_record(self) -> None:
        """Gather the newly used files from all ranks, and write them on rank 0. Every rank must call this."""
        used_files = collect_used_files(self.experiment, self.run.path)
        local_files = [file for file in used_files if file.name not in self._sent_names]
        self._sent_names.update(file.name for file in local_files)
        files = []
        for rank_files in collectives.all_gather(local_files):
            files += rank_files
        if files and distributed.is_global_zero():
            with suspend_recording():
                self._write_files(files)

    def _write_files(self, files: list[SourceFile]) -> None:
        record = read_json(self.run.provenance_path)
        current_start = record["restarts"][-1] if record["restarts"] else record
        new_files = [file for file in files if file.name not in current_start["source"]["files"]]
        if new_files:
            _update_copy(self.run.code, _get_user_contents(new_files))
            current_start["source"] = source.make_source_record(new_files, current_start["source"])
            write_json(self.run.provenance_path, record)


def _get_user_contents(files: list[SourceFile]) -> dict[str, bytes]:
    """Return the contents of the `files` outside seqlab that may be copied, by name."""
    contents = {}
    for file in files:
        if file.content is not None and not file.path.is_relative_to(PACKAGE):
            contents[file.name] = file.content
    return contents


def _update_copy(directory: Path, contents: dict[str, bytes]) -> None:
    """Write `contents` below `directory`, after copying it to DIRECTORY.earlierN if a file would be overwritten.

    Other files stay, because an earlier start of the run used them.
    """
    outdated_names = []
    for name, content in contents.items():
        if not (directory / name).is_file() or (directory / name).read_bytes() != content:
            outdated_names.append(name)
    if any((directory / name).is_file() for name in outdated_names):
        shutil.copytree(directory, find_unused_path(directory, "earlier"))
    for name in outdated_names:
        with open_atomic(directory / name) as file:
            file.write(contents[name])


def _read_installed_state() -> GitState | None:
    """Return the commit that pip recorded for seqlab's git URL, or None if this copy of seqlab is not installed."""
    for distribution in distributions(name=PACKAGE.name, path=[str(PACKAGE.parent)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return {"commit": origin.get("vcs_info", {}).get("commit_id"), "diff": None}
    return None


def _read_git_state(directory: Path, used_paths: set[Path]) -> GitState:
    """Return the commit of the repository that tracks `directory`, and the uncommitted changes to `used_paths`."""
    # An installed copy may lie, untracked, inside some other repository.
    is_tracked = shutil.which("git") and _run_git(directory, "ls-files")
    commit = _run_git(directory, "rev-parse", "--verify", "HEAD").strip() if is_tracked else ""
    if not commit:
        return {"commit": None, "diff": None}
    root = Path(_run_git(directory, "rev-parse", "--show-toplevel").strip())
    # git rejects a path outside the repository, and takes an empty list for all files.
    paths = sorted(str(path.resolve()) for path in used_paths if path.resolve().is_relative_to(root))
    if not paths:
        return {"commit": commit, "diff": ""}
    diff = _run_git(root, "diff", "HEAD", "--", *paths)
    for untracked_name in _run_git(root, "ls-files", "-z", "--others", "--", *paths).split("\0"):
        if untracked_name:
            diff += _run_git(root, "diff", "--no-index", "--", "/dev/null", untracked_name)
    return {"commit": commit, "diff": diff}


def _run_git(directory: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(directory), *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace").stdout

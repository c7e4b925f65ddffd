"""A cache of derived data that runs share.

Each entry is built once under a lock, and lists the files that its build imported and opened. If one of those changes,
a new entry is built beside it, because a running job may still read the old one. A corrupt entry is rebuilt.
"""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pooch
from filelock import FileLock

from seqlab.utils.files import compute_digest, compute_directory_checksums
from seqlab.utils.provenance import source
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.provenance.file_usage import Recording, suspend_recording


def get_cache_directory() -> Path:
    """Return the directory of derived data. It is separate from the downloads, which may be read-only."""
    return Path(os.environ.get("SEQLAB_CACHE") or pooch.os_cache("seqlab") / "work").expanduser()


def get_cache_directories() -> list[Path]:
    """Return the directories of derived data and of downloads. Their files have checksums of their own."""
    directories = [get_cache_directory(), Path(pooch.os_cache("seqlab"))]
    if os.environ.get("SEQLAB_DATA"):
        directories.append(Path(os.environ["SEQLAB_DATA"]))
    return directories


def get_or_build_cache_entry(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Return the directory that `build` fills. `key` must cover the settings, the data and the code that is loaded."""
    prefix = get_cache_directory() / kind / compute_digest(key)[:20]
    entry = _find_entry(prefix)
    if entry is None:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            entry = _find_entry(prefix) or _build_entry(prefix, build)  # Another process may have built it meanwhile.
    return entry


def _find_entry(prefix: Path) -> Path | None:
    """Return the uncorrupted entry under `prefix` whose source files are unchanged, and count those files as used."""
    for manifest_path in sorted(prefix.parent.glob(f"{prefix.name}-*.json")):
        entry = manifest_path.with_suffix("")
        with suspend_recording(), suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads(manifest_path.read_bytes())
            is_current = not source.find_changed_files(manifest["source"], user_code.directory)
            if is_current and manifest["checksums"] == compute_directory_checksums(entry):
                source.replay_record(manifest["source"], user_code.directory)
                return entry
    return None


def _build_entry(prefix: Path, build: Callable[[Path], object]) -> Path:
    staging_directory = prefix.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    recording = Recording()
    with recording.activate():
        build(staging_directory)
    files = source.collect_recorded_files(recording, [], user_code.directory, get_cache_directories())
    record = source.make_source_record(files)
    entry = prefix.with_name(f"{prefix.name}-{compute_digest([record['meanings'], record['origins']])[:12]}")
    manifest_path = entry.with_suffix(".json")
    manifest_path.unlink(missing_ok=True)
    shutil.rmtree(entry, ignore_errors=True)
    staging_directory.rename(entry)
    manifest_path.write_text(json.dumps({"source": record, "checksums": compute_directory_checksums(entry)}))
    return entry

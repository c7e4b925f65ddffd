"""Write files atomically and safely, read them back with checks, and compute their checksums."""

import hashlib
import json
import os
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from seqlab.errors import SeqlabError

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 3  # The version of the files that a run or a study stores. harness/config/migrations.py converts earlier ones.
# Text that a spreadsheet would run as a formula. A signed number is not one.
_SPREADSHEET_FORMULA = re.compile(r"(?![+-][\d.]+\Z)(\s*[=+\-@]|[\t\r])")


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def open_output(path: Path | None) -> AbstractContextManager[IO[bytes]]:
    """Open a command's output: standard output if `path` is None, a pipe or device directly, and a file atomically."""
    if path is None:
        return nullcontext(sys.stdout.buffer)
    if path.exists() and not path.is_file():
        return path.open("wb")
    return open_atomic(path.resolve())


def find_unused_path(path: Path, suffix: str) -> Path:
    """Return the first of PATH.SUFFIX1, PATH.SUFFIX2 and so on that does not exist."""
    number = 1
    while True:
        candidate = path.with_name(f"{path.name}.{suffix}{number}")
        if not candidate.exists():
            return candidate
        number += 1


def write_text(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, record: dict[str, Any]) -> None:
    """Write `record` to `path` atomically, with FORMAT under the key "format"."""
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return check_format(json.loads(path.read_bytes()), path)
    except ValueError as error:
        raise make_corrupt_file_error(path, error) from error


def format_csv(frame: "pd.DataFrame") -> str:
    """Return `frame` as CSV that is safe to open in a spreadsheet: a formula in a cell or header gets a leading '."""
    text_columns = {name: frame[name].map(_escape_formula) for name in frame.select_dtypes(["object", "string"])}
    escaped_frame = frame.assign(**text_columns).rename(columns=_escape_formula)
    return escaped_frame.to_csv(index=False, lineterminator="\n")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _SPREADSHEET_FORMULA.match(cell):
        return f"'{cell}"
    return cell


def make_corrupt_file_error(path: Path, cause: object) -> SeqlabError:
    return SeqlabError(f"{path} is corrupt ({cause}). Restore it from a backup.")


def check_format(record: Any, path: Path) -> dict[str, Any]:
    """Return `record`, which was read from `path`, if this version can read its format. Otherwise raise an error."""
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int) or version < 1:
        raise SeqlabError(
            f"{path} has format={version!r}, but a positive integer is expected. "
            "The file is corrupt, or seqlab did not write it."
        )
    if version > FORMAT:
        raise SeqlabError(
            f"{path} has format {version}, from a later version. This one reads formats up to {FORMAT}: upgrade seqlab."
        )
    return record


def check_archive(path: Path) -> None:
    """Verify the checksums inside a checkpoint or .npz file. Both are zip archives, and torch does not check them."""
    try:
        with zipfile.ZipFile(path) as archive:
            corrupt_member = archive.testzip()
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise make_corrupt_file_error(path, error) from error
    if corrupt_member:
        raise make_corrupt_file_error(path, f"{corrupt_member} fails its checksum")


def check_no_external_symlinks(directory: Path) -> None:
    """Raise an error if a symbolic link below `directory` points outside it.

    In a run from an untrusted source, such a link could expose any file to reading or writing.
    """
    resolved_directory = directory.resolve()
    for parent, subdirectory_names, file_names in os.walk(directory):
        for name in (*subdirectory_names, *file_names):
            path = Path(parent, name)
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(resolved_directory):
                raise SeqlabError(
                    f"{path} is a link that leads out of {directory}. Replace it with a copy, or delete it."
                )
        if "wandb" in subdirectory_names:
            subdirectory_names.remove("wandb")  # W&B links to its log outside the run, and writes only new files.


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_directory_checksums(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file below `directory`, by its relative path."""
    checksums = {}
    for path in sorted(directory.rglob("*")):
        if path.is_file():
            checksums[path.relative_to(directory).as_posix()] = compute_sha256(path)
    return checksums


def compute_digest(value: object) -> str:
    """Return the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def check_output_is_not_input(input_path: Path | None, output_path: Path | None) -> None:
    """Raise an error if both paths are the same existing file, because writing `output_path` would destroy it."""
    if input_path is None or output_path is None:
        return
    if input_path.exists() and output_path.exists() and output_path.samefile(input_path):
        raise SeqlabError(f"The output could overwrite {output_path}, which is an input. Choose another output path.")


@contextmanager
def stage_output_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, then move its files into `output_directory`.

    An existing file is replaced only if it has the same content, or if .delivered.json lists it as earlier output.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    manifest_path = output_directory / ".delivered.json"
    earlier_checksums = read_json(manifest_path)["files"] if manifest_path.exists() else {}
    with tempfile.TemporaryDirectory(prefix=".", dir=output_directory) as staging_directory:
        yield Path(staging_directory)
        checksums = compute_directory_checksums(Path(staging_directory))
        for name, checksum in checksums.items():
            path = output_directory / name
            is_replaceable = path.is_file() and compute_sha256(path) in (checksum, earlier_checksums.get(name))
            if path.exists() and not is_replaceable:
                raise SeqlabError(
                    f"{path} is not on record as seqlab's output, and would be overwritten. "
                    "Choose another output directory, or delete the file."
                )
        for name in checksums:
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            Path(staging_directory, name).replace(output_directory / name)
    write_json(manifest_path, {"files": earlier_checksums | checksums})

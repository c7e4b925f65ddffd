"""The schemas of a run's stored files, by their keys on disk. Reading validates a file and returns it as a dict.

A field without a default is one that every format has. Unknown keys are allowed, because a task may add its own.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, TypeAdapter, ValidationError

from seqlab.utils.files import make_corrupt_file_error

Record = dict[str, Any]
_MAX_ID_LENGTH = 64


def _validate_id(value: str) -> str:
    if len(value) > _MAX_ID_LENGTH or not value.replace("_", "").isalnum():
        raise ValueError(f"expected at most {_MAX_ID_LENGTH} letters, digits and underscores, but got {value!r}")
    return value


RecordId = Annotated[str, AfterValidator(_validate_id)]  # W&B uses it in a directory name, so it must not be a path.


class StoredConfig(BaseModel):
    """config.yaml. `Experiment` validates the settings inside each section."""

    chosen: Record
    seed: Any
    data: Any
    model: Any
    task: Any
    optim: Any
    trainer: Record
    wandb: Any


class StoredResult(BaseModel):
    """result.json. `results.build_result` lists the keys that only describe the run."""

    status: str  # "finished", "diverged" or "debug".
    steps: int
    metrics: dict[str, float]  # By "SPLIT/NAME", as are the signatures.
    signatures: dict[str, str]
    counts: dict[str, int]  # The number of scored items by split.
    data_digests: dict[str, str]
    audit: Record
    overlap: dict[str, dict[str, int | None]] = {}  # By scored split, then by the data that it overlaps.
    notes: list[str] = []


class StoredSource(BaseModel):
    """The files that one start of a run used, by their names in RUN/code."""

    files: dict[str, str]  # Their checksums.
    meanings: dict[str, str] = {}  # Their AST hashes.
    origins: dict[str, Record] = {}  # See `SourceFile.origin`.


class StoredStart(BaseModel):
    """The code and the environment at one start of a run."""

    source: StoredSource
    commit: str | None = None
    diff: str | None = None
    own_code: Record | None = None  # The commit and the diff of the user's `code` directory.
    versions: Record
    hardware: Record
    trainer: Record  # The settings that may change at a restart.


class StoredRestart(StoredStart):
    step: int
    changed: list[str]  # How it differs from the previous start.


class StoredProvenance(StoredStart):
    """provenance.json: the first start, what the result depends on, and each later start."""

    id: RecordId
    settings: Record  # The identity of the requested config.
    data: dict[str, str]  # The checksums of the data files, by role.
    inputs: dict[str, str] = {}  # The checksums of the files that other settings name, by key.
    reader_settings: Record = {}
    restarts: list[StoredRestart]


def validate_record[T](schema: type[T], record: Record, path: Path, context: Any = None) -> T:
    """Return `record` as an instance of `schema`, or raise an error that names the file `path` and the invalid key."""
    try:
        return TypeAdapter(schema).validate_python(record, context=context)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise make_corrupt_file_error(path, f"{location}: {first_error['msg']}") from error

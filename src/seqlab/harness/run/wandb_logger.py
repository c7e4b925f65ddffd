"""The Lightning logger of a run. It mirrors the local files to Weights & Biases, whose failure never stops training."""

import logging
import os
import re
import secrets
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger

from seqlab.errors import SeqlabError
from seqlab.harness.config.compose import get_trial_id
from seqlab.harness.processes import set_environment_variable
from seqlab.training.lightning_internals import make_dummy_experiment
from seqlab.utils.console import console
from seqlab.utils.files import find_unused_path, write_text

_FINISH_TIMEOUT_SECONDS = 60  # For the uploads at the end of a run, unless WANDB_FINISH_TIMEOUT is set.
_MAX_SYNC_DIRECTORIES = 30  # In the printed `wandb sync` command.
_REJECTED_KEY_PATTERN = r"(?i)\b40[13]\b|unauthori[sz]ed|not logged in|invalid"
_DELETED_RUN_MESSAGE = "previously created and deleted"


def _disable_error_reporting() -> None:
    """Call this before wandb is imported. It may otherwise send error reports even in offline mode."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def import_wandb() -> ModuleType:
    """Import wandb on first use, because that takes a second."""
    _disable_error_reporting()
    import wandb

    return wandb


@dataclass(frozen=True)
class WandbSettings:
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    group: str | None
    name: str | None
    tags: list[str]
    fields: dict[str, Any]
    log_model: bool

    def validate_access(self) -> None:
        """Check the names and the login before training. `wandb.init` would fail on a name, or prompt for a key."""
        if self.mode != "disabled":
            wandb = import_wandb()
            try:
                wandb.Settings(project=self.project, run_tags=self.tags)
            except (wandb.Error, ValueError) as error:
                reason = error.errors()[0]["msg"] if hasattr(error, "errors") else error
                raise SeqlabError(
                    f"W&B rejects wandb.project={self.project} or wandb.tags={self.tags}: {reason}"
                ) from error
        if self.mode == "online":
            _check_login()


def _check_login() -> None:
    wandb = import_wandb()
    from wandb.sdk.lib.wbauth import authenticate_session

    # A new `wandb.Settings()` would ignore `wandb login --host`, and name the public cloud.
    host = wandb.setup().settings.base_url
    remedy = "Run `wandb login`, set WANDB_API_KEY, or use wandb.mode=offline."
    try:
        login = authenticate_session(host=host, source="seqlab", prompt=False)
    except wandb.Error as error:
        raise SeqlabError(f"The login for {host} is not valid: {error}\n{remedy}") from error
    if login is None:
        raise SeqlabError(f"You are not logged in to {host}.\n{remedy}")
    try:
        login.verify()
    except wandb.Error as error:
        # An unreachable server says nothing about the key, and must not prevent training.
        if re.search(_REJECTED_KEY_PATTERN, str(error).replace(host, "")):
            raise SeqlabError(f"{host} does not accept your W&B key. {error}\n{remedy}") from error


class RunLogger(WandbLogger):
    """Buffers what is logged during an update. `MetricsFileWriter` makes one row of it, so that each step occurs once."""

    def __init__(self, settings: WandbSettings, directory: Path, run_id: str) -> None:
        _disable_error_reporting()  # The methods of `WandbLogger` import wandb themselves.
        super().__init__(save_dir=directory.absolute(), id=run_id, project=settings.project)
        self.settings = settings
        self.run_directory = directory.absolute()
        self.run_id = run_id
        self.run: Any = None  # The W&B run, unless W&B is disabled or has failed.
        self.error: Exception | None = None  # Why W&B failed, if it did.
        self._wandb_id = run_id  # It differs from `run_id` once the run has been deleted on the server.
        self._disabled_run: Any = None
        self._is_past_uploaded_steps = False
        self._scalars: dict[str, float] = {}
        self._media: dict[str, Any] = {}

    @property
    def experiment(self) -> Any:
        if self.run is None:
            return make_dummy_experiment()
        return self.run

    def log_hyperparams(self, params: Any) -> None:
        """`start_run` has logged the whole config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            is_scalar = isinstance(value, Real) or getattr(value, "shape", None) == ()
            if is_scalar and name not in ("epoch", "step"):
                self._scalars[name] = float(value)
            elif not is_scalar and self.run is not None:
                self._media[name] = value

    def pop_scalars(self) -> dict[str, float]:
        scalars = self._scalars
        self._scalars = {}
        return scalars

    def log_row(self, row: dict[str, float]) -> None:
        """Send `row`, with the images and tables that were logged since the previous one."""
        media = self._media
        self._media = {}
        if self.run is None:
            return
        with self.suppress_errors():
            # A resumed online run may have the row already. In any other run, W&B's step is ahead only if the user has
            # called `experiment.log`. That is harmless, because the curves are plotted against the row's "step".
            if not self._is_past_uploaded_steps and row["step"] < self.run.step:
                return
            self.run.log(media | row, step=max(int(row["step"]), self.run.step), commit=True)
            if self.run.step == row["step"] + 1:
                self._is_past_uploaded_steps = True

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Report an exception in the body instead of raising it, and disable W&B for the rest of the run."""
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug("W&B failed", exc_info=True)
            command = _format_upload_command(self.run_directory)
            console.print(f"W&B failed ({error}). The local files are complete. To upload them: {command}")
            failed_run = self.run
            self.run = None
            self.error = error
            with suppress(Exception):  # Release the id, or this process could not upload the run later.
                if failed_run is not None:
                    failed_run.finish(exit_code=1)
                else:
                    import_wandb().setup().assert_service().inform_finish(self._wandb_id)
            self._start_disabled_run()

    def _start_disabled_run(self) -> None:
        """Make `wandb.log` in user code a no-op. It raises if there is no global run."""
        with suppress(Exception):
            wandb = import_wandb()
            if wandb.run is None and wandb.setup().most_recent_active_run is None:
                self._disabled_run = wandb.init(mode="disabled", settings=wandb.Settings(silent=True))

    def _use_local_staging_directory(self) -> AbstractContextManager[None]:
        """Make W&B copy an artifact's files below the run's directory. Its default is below the user's home."""
        return set_environment_variable("WANDB_DATA_DIR", str(self.run_directory / "wandb"))

    def start_run(self, name: str, job_type: str, config: dict[str, Any], earlier_rows: list[dict[str, float]]) -> None:
        """Start or resume the W&B run, and log those of `earlier_rows` that it lacks."""
        if self.settings.mode == "disabled":
            if "wandb" in sys.modules:  # Otherwise no user module has imported it, and the import takes a second.
                self._start_disabled_run()
            return
        with self.suppress_errors():
            wandb = import_wandb()
            # An offline run cannot be appended to. It is written again with the earlier rows, so that one
            # directory holds each step once. The old one is kept for any images that the user logged.
            for superseded in find_offline_runs(self.run_directory, self.run_id):
                superseded.rename(find_unused_path(superseded.with_name("superseded"), "run"))
            id_path = self.run_directory / "wandb" / "replacement_id"
            if self.settings.mode == "online" and id_path.exists():
                self._wandb_id = id_path.read_text()
            try:
                self.run = self._init_run(name, job_type, config)
            except wandb.Error as error:
                if _DELETED_RUN_MESSAGE not in str(error):
                    raise
                self._wandb_id = f"{self.run_id}-{secrets.token_hex(2)}"
                write_text(id_path, self._wandb_id)
                console.print(f"The run was deleted in W&B, which reserves its id. The new id is {self._wandb_id}.")
                self.run = self._init_run(name, job_type, config)
            self.run.define_metric("*", step_metric="step")
            self._is_past_uploaded_steps = not self.run.resumed
        for row in earlier_rows:
            self.log_row(row)

    def _init_run(self, name: str, job_type: str, config: dict[str, Any]) -> Any:
        """Start and return the W&B run. It becomes `wandb.run`, unless the caller has an active run already."""
        wandb = import_wandb()
        settings = self.settings
        identity = {"id": self._wandb_id, "project": settings.project, "entity": settings.entity}
        if get_trial_id() == self._wandb_id:  # The sweep's agent has set these in the environment.
            identity = {}
        reinit = "default"
        if wandb.setup().most_recent_active_run is not None:
            reinit = "create_new"
        finish_timeout = wandb.setup().settings.finish_timeout
        if not finish_timeout:
            finish_timeout = _FINISH_TIMEOUT_SECONDS
        if settings.name:
            name = settings.name
        return wandb.init(
            **identity,
            dir=self.run_directory,
            mode=settings.mode,
            group=settings.group,
            name=name,
            job_type=job_type,
            tags=settings.tags,
            config={**config, **settings.fields},
            resume="allow" if settings.mode == "online" else None,
            reinit=reinit,
            settings=wandb.Settings(
                silent=True,
                console="off",
                save_code=False,
                disable_git=True,
                finish_timeout=finish_timeout,
                finish_timeout_raises=True,
            ),
        )

    def log_result(self, result: dict[str, Any], samples: list[dict[str, Any]], model_files: list[Path]) -> None:
        """Put `result` and `samples` in the summary, and log `model_files` as an artifact if `log_model` is set."""
        if self.settings.log_model and all(path.exists() for path in model_files):
            self._log_model_artifact(model_files)
        summary = {name: result[name] for name in ("status", "steps", "best_step", "parameters", "train_seconds")}
        summary |= result["metrics"]
        for split, counts in result["overlap"].items():
            for other_split, count in counts.items():
                summary[f"overlap/{split}_in_{other_split}"] = count
        summary |= _group_notes(result)
        self.log_summary(summary, {"samples": samples})

    def log_summary(self, values: dict[str, Any], tables: dict[str, list[dict[str, Any]]]) -> None:
        """Add `values` to the summary, and each list of rows in `tables` as a table unless it is empty."""
        if self.run is None:
            return
        with self.suppress_errors(), self._use_local_staging_directory():
            for name, rows in tables.items():
                if rows:
                    data = [list(row.values()) for row in rows]
                    self.run.summary[name] = import_wandb().Table(columns=list(rows[0]), data=data)
            self.run.summary.update(values)

    def add_image(self, name: str, path: Path) -> None:
        """Buffer the image, which is sent with the next row."""
        if self.run is None:
            return
        with self.suppress_errors():
            self._media[name] = import_wandb().Image(str(path))

    def log_figures(self, paths: list[Path]) -> None:
        """Log each image immediately, as figures/STEM."""
        if self.run is None:
            return
        with self.suppress_errors():
            self.run.log({f"figures/{path.stem}": import_wandb().Image(str(path)) for path in paths})

    def _log_model_artifact(self, paths: list[Path]) -> None:
        if self.run is None:
            return
        with self.suppress_errors(), self._use_local_staging_directory():
            artifact = import_wandb().Artifact(f"model-{self.run_id}", type="model")
            for path in paths:
                name = path.absolute().relative_to(self.run_directory).as_posix()
                artifact.add_file(str(path), name=name, skip_cache=True)
            self.run.log_artifact(artifact)

    def finish_run(self, succeeded: bool, offline_runs: Sequence[Path] = ()) -> None:
        """Finish the W&B run. The printed `wandb sync` command also lists `offline_runs`, such as those of a study."""
        if self.run is not None:
            with self.suppress_errors():
                self._finish_run(succeeded, offline_runs)
        if self._disabled_run is not None:
            self._disabled_run.finish()
            self._disabled_run = None

    def _finish_run(self, succeeded: bool, offline_runs: Sequence[Path]) -> None:
        run = self.run
        self.run = None
        directories = [Path(run.dir).parent, *offline_runs]
        run.finish(exit_code=0 if succeeded else 1)
        if self.settings.mode == "online":
            console.print(f"W&B: {run.url}")
            return
        console.print(f"To upload to W&B: {_format_upload_command(self.run_directory)}")
        if len(directories) <= _MAX_SYNC_DIRECTORIES:
            sync_command = shlex.join(["wandb", "sync", *map(str, directories)])
            console.print(f"Or, as long as the directory is not moved: {sync_command}")

    def check_uploaded(self) -> None:
        """Raise `SeqlabError` with the cause if W&B has failed."""
        if self.error is None:
            return
        message = f"{self.run_directory} is not fully uploaded: {self.error}"
        if isinstance(self.error, TimeoutError):
            message += " WANDB_FINISH_TIMEOUT sets the timeout in seconds."
        raise SeqlabError(message) from self.error


def _group_notes(result: dict[str, Any]) -> dict[str, str]:
    """Return the summary entries for the notes of `result`, with one note on each line.

    `notes` has all of them. `SPLIT/notes` sorts beside that split's scores, and has its notes and the whole run's.
    """
    entries = {}
    if result["notes"]:
        entries["notes"] = "\n".join(result["notes"])
    for split in result["counts"]:
        split_notes = []
        for note in result["notes"]:
            if note.startswith(f"{split}: ") or not note.startswith(("val: ", "test: ")):
                split_notes.append(note.removeprefix(f"{split}: "))
        if split_notes:
            entries[f"{split}/notes"] = "\n".join(split_notes)
    return entries


def _format_upload_command(directory: Path) -> str:
    return shlex.join(["seqlab", "upload", str(directory)])


def find_offline_runs(directory: Path, run_id: str) -> list[Path]:
    paths = directory.absolute().glob(f"wandb/offline-run-*-{run_id}")
    return [path for path in paths if not path.is_symlink()]

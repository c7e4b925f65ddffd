"""Upload a stored run to W&B from its local files, whatever its W&B mode was and wherever its directory is now."""

import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from seqlab.errors import SeqlabError
from seqlab.harness.run.directory import RunDirectory, lock_directory
from seqlab.harness.run.wandb_logger import RunLogger, WandbSettings
from seqlab.utils import schema
from seqlab.utils.config import apply_overrides, get_override_keys
from seqlab.utils.files import check_no_external_symlinks


def get_online_settings(run: RunDirectory, overrides: Sequence[str]) -> WandbSettings:
    """Return the stored `wandb` settings of `run` with `overrides` applied, in online mode."""
    for key in get_override_keys(overrides):
        if not key.startswith("wandb.") or key == "wandb.mode":
            raise SeqlabError(f"{key} has no effect on an upload. It takes settings such as wandb.project=NAME.")
    settings = apply_overrides(run.read_config(None), overrides)["wandb"]
    settings = schema.validate_settings(WandbSettings, settings, "wandb")
    return replace(schema.instantiate(WandbSettings, settings), mode="online")


def upload_run(run: RunDirectory, overrides: Sequence[str]) -> None:
    """Upload a run under its stored id, so that the server adds only the steps that it lacks."""
    settings = get_online_settings(run, overrides)
    settings.validate_access()
    check_no_external_symlinks(run.path)
    with lock_directory(run.path):
        result = run.read_result() if run.result_path.exists() else None
        rows = run.read_history()
        checkpoint = run.read_checkpoint(run.last_checkpoint_path) if run.last_checkpoint_path.exists() else {}
        if result is None:  # The rows after the checkpoint are written again when the run resumes.
            rows = [row for row in rows if row["step"] <= checkpoint.get("global_step", 0)]
        logger = RunLogger(settings, run.path, run.read_provenance()["id"])
        logger.start_run(run.path.resolve().name, _get_job_type(result), run.read_config(None), [])
        for row in rows:
            for image_path in run.figures.glob(f"*[a-z]{int(row['step'])}.png"):
                logger.add_image(f"val/{image_path.stem.rstrip(string.digits)}", image_path)
            logger.log_row(row)
        if result is not None:
            samples = checkpoint.get("callbacks", {}).get("History", {}).get("samples", [])
            logger.log_result(result, samples, [run.verify_checksum(run.best_checkpoint_path), run.config_path])
        logger.finish_run(succeeded=result is not None)
    logger.check_uploaded()


def _get_job_type(result: dict[str, Any] | None) -> str:
    if result is None:
        return "train"
    if result["status"] == "debug":
        return "debug"
    if result["status"] == "finished" and "test" not in result["counts"]:
        return "tune"
    return "train"

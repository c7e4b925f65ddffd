"""Train from a run's stored config, to reproduce the run or to extend it."""

import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from seqlab.errors import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.config.migrations import Renames
from seqlab.harness.run import provenance
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.records import Record
from seqlab.harness.run.resume import StalePolicy
from seqlab.harness.run.train import train
from seqlab.harness.trainer.settings import RESULT_AFFECTING_ARGUMENTS, split_arguments
from seqlab.utils.config import Config, apply_overrides, describe_changes, flatten_config
from seqlab.utils.console import escape_control_characters
from seqlab.utils.files import check_no_external_symlinks


def extend_run(
    run: RunDirectory,
    steps: int,
    overrides: Sequence[str],
    output_directory: Path | str | None,
    code: Path | str | None,
    stale: StalePolicy,
) -> RunDirectory:
    """Continue the finished `run` to a total of `steps` updates, in `output_directory` or else in RUN.toSTEPS."""
    result = run.read_result()
    if not output_directory:
        output_directory = _get_sibling_path(run, f"to{steps}")
    config = _read_training_config(run, output_directory, code, overrides)
    if Path(config["out"]).resolve().is_relative_to(run.path.resolve()):
        raise SeqlabError(
            f"An extension needs a separate directory, but {config['out']} is in {run.path}. Change --out."
        )
    if not Experiment(config).model.is_trainable:
        raise SeqlabError(f"{run.path} contains a baseline, which takes no updates.")
    if result["status"] == "diverged":
        raise SeqlabError(f"{run.path} diverged at update {result['steps']}, and would do so again. Train a new run.")
    if run.read_checkpoint(run.last_checkpoint_path)["stopped_early"]:
        raise SeqlabError(
            f"{run.path} was stopped by trainer.patience, trainer.max_time or a callback at update {result['steps']}, "
            "and would stop again. Train a new run."
        )
    if steps <= result["steps"]:
        raise SeqlabError(f"{run.path} already has {result['steps']} updates, and --steps={steps} is the new total.")
    changes = _describe_identity_changes(run.read_config(code), config)
    if changes:
        raise SeqlabError(f"An extension keeps the run's settings, but these differ: {', '.join(changes)}.")
    extended_at = [*config["trainer"]["extended_at"], result["steps"]]
    config["trainer"] |= {"extended_at": extended_at, "max_steps": steps, "max_epochs": None}
    return train(config, stale, original=run, is_extension=True)


@dataclass
class Comparison:
    """How a run differs from its reproduction, which is in the directory `copy`."""

    copy: Path
    identical: bool
    outcome: list[str]  # The differences of the results and the weights.
    causes: dict[str, list[str]]  # The differences of settings, code, data, versions, hardware and trainer.

    def __str__(self) -> str:
        lines = ["Not identical."]
        if self.identical:
            lines = ["Identical: the same weights, bit for bit, and the same scores."]
        for difference in self.outcome:
            lines.append(f"  {difference}")
        for kind, differences in self.causes.items():
            lines.append(f"{kind}: {', '.join(differences) if differences else 'the same'}")
        lines.append(f"The new run is {self.copy}")
        return "\n".join(lines)


def reproduce_run(run: RunDirectory, overrides: Sequence[str], code: Path | str | None) -> Comparison:
    """Train `run` again in RUN.reproducedN, and compare the two runs."""
    result = run.read_result()
    # A finished reproduction says nothing about the current machine, so each call trains a new one.
    number = 1
    while RunDirectory(_get_sibling_path(run, f"reproduced{number}")).result_path.exists():
        number += 1
    config = _read_training_config(run, _get_sibling_path(run, f"reproduced{number}"), code, overrides)
    test = "test" in result["counts"] or result["status"] == "diverged"
    reproduction = train(config, "rerun", test=test, original=run)
    experiment = Experiment(reproduction.read_config(code))

    differences = describe_changes(
        _summarize_result(result, result["metrics"]), _summarize_result(reproduction.read_result(), result["metrics"])
    )
    if result["status"] == "finished":
        for path, reproduced_path in [
            (run.last_checkpoint_path, reproduction.last_checkpoint_path),
            (run.best_checkpoint_path, reproduction.best_checkpoint_path),
        ]:
            expected = _read_weights(run, path)
            if not _are_weights_equal(expected, _read_weights(reproduction, reproduced_path), experiment.renames):
                differences.append(f"the weights in {path.name}")
    causes = {"settings": _describe_identity_changes(run.read_config(code), reproduction.read_config(code))}
    causes |= _compare_provenance(run.read_provenance(), reproduction.read_provenance(), experiment)
    return Comparison(reproduction.path, not differences, differences, causes)


def _summarize_result(result: Record, metric_names: Iterable[str]) -> Record:
    """Return the values to compare. A later version may have further metrics, and may sum a score in another order."""
    summary = {"status": result["status"], "steps": result["steps"]}
    for name, value in result["metrics"].items():
        if name in metric_names:
            summary[name] = f"{value:.12g}"
    return summary


def _read_weights(run: RunDirectory, path: Path) -> dict[str, torch.Tensor]:
    if not path.exists():  # A model without updates has no last.ckpt.
        return {}
    return run.read_checkpoint(path)["state_dict"]


def _are_weights_equal(old: dict[str, torch.Tensor], new: dict[str, torch.Tensor], renames: Renames) -> bool:
    old = renames.migrate_state_dict(old, new)
    return old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in old)


def _compare_provenance(old: Record, new: Record, experiment: Experiment) -> dict[str, list[str]]:
    """Return how the code, the data and the environment of any start of `old` differ from those of `new`."""
    staleness = provenance.Staleness.from_provenance(
        old, new | {"code_directory": experiment.code_directory}, experiment.settings_migration
    )
    differences = {"code": staleness.code, "data": staleness.data}
    for key in provenance.ENVIRONMENT_KEYS:
        changes = set()
        for start in (old, *old["restarts"]):
            changes.update(describe_changes(start[key], new[key], start[key]))
        differences[key] = sorted(changes)
    return differences


def _read_training_config(
    run: RunDirectory, output_directory: Path | str, code: Path | str | None, overrides: Sequence[str]
) -> Config:
    """Return the stored config of `run` with `overrides`, for training in `output_directory`.

    The caller, and not the run's author, decides where logs go and which code runs. So W&B, the loggers and the
    callbacks come from `overrides` alone, and Lightning's other arguments are kept only if they affect the result.
    """
    check_no_external_symlinks(run.path)
    if run.read_result()["status"] == "debug":
        raise SeqlabError(f"{run.path} is a debugging run, which can be neither extended nor reproduced.")
    config: Config = run.read_config(code) | {"out": str(output_directory)}
    plugin_overrides = []
    other_overrides = []
    for override in overrides:
        if override.lstrip("+").startswith(("callbacks.", "loggers.")):
            plugin_overrides.append(override)
        else:
            other_overrides.append(override)
    caller_config = compose(plugin_overrides)
    _check_same_callbacks(config.get("callbacks", {}), caller_config["callbacks"])
    for section in ("wandb", "callbacks", "loggers"):
        config[section] = caller_config[section]

    trainer, lightning_arguments = split_arguments(config["trainer"])
    for name in RESULT_AFFECTING_ARGUMENTS:
        if name in lightning_arguments:
            trainer[name] = lightning_arguments[name]
    if trainer["accelerator"] == "cuda" and not torch.cuda.device_count():
        trainer |= {"accelerator": "cpu", "threads": None}
    return apply_overrides(config | {"trainer": trainer}, other_overrides)


def _check_same_callbacks(stored_callbacks: Config, caller_callbacks: Config) -> None:
    if caller_callbacks == stored_callbacks:
        return
    required_overrides = []
    for key, value in flatten_config({"callbacks": stored_callbacks}).items():
        if value != {}:
            required_overrides.append(f"+{key}={json.dumps(value)}")
    command_line = escape_control_characters(shlex.join(required_overrides)) if required_overrides else "none"
    raise SeqlabError(
        "Training again needs the run's callbacks, and a stored run's callbacks are built only if you name them. "
        f"If you trust them, give exactly these: {command_line}"
    )


def _describe_identity_changes(old: Config, new: Config) -> list[str]:
    return describe_changes(Experiment(old).get_identity(), Experiment(new).get_identity())


def _get_sibling_path(run: RunDirectory, suffix: str) -> Path:
    path = run.path.resolve()
    return path.with_name(f"{path.name}.{suffix}")

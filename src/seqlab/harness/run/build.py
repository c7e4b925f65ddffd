"""`seqlab.build`: a task and its DataModule, for a Trainer that the user creates."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from seqlab.data.base import Data
from seqlab.errors import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run import preflight
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.pretrained import describe_pretrained_weights
from seqlab.harness.run.resolution import resolve_experiment
from seqlab.tasks.base import Task
from seqlab.utils import hardware
from seqlab.utils.config import Config, describe_changes, flatten_config, get_override_keys
from seqlab.utils.console import console

_TRAINER_SECTIONS = ("trainer", "callbacks", "loggers")


def build(overrides: Sequence[str]) -> tuple[Task, Data]:
    """Return the task and the loaded data for `overrides`. A baseline is returned fitted."""
    override_keys = get_override_keys(overrides)
    for key in override_keys:
        if key.partition(".")[0] in (*_TRAINER_SECTIONS, "wandb", "out") or key == "data.default_steps":
            raise SeqlabError(f"{key} would have no effect, because `build` makes no Trainer. Set it on your Trainer.")
    if "seed" not in override_keys and "PL_GLOBAL_SEED" in os.environ:  # The user has called `seed_everything`.
        overrides = [*overrides, f"seed={os.environ['PL_GLOBAL_SEED']}"]
    config = compose(overrides)
    ignored_changes = describe_changes(_get_trainer_settings(compose([])), _get_trainer_settings(config))
    if ignored_changes:
        console.print(
            f"Note: the selected configs also set up a Trainer, and yours is not affected: {', '.join(ignored_changes)}."
        )

    experiment = Experiment(config)
    resolved = resolve_experiment(experiment)
    preflight.check_run(resolved, overrides)
    # The default warmup follows from the length of the run, which only the user's Trainer knows.
    task = replace(resolved, config=resolved.config | {"optim": experiment.config["optim"]}).build_task()
    task.start_from_data(resolved.data)
    for note in [*resolved.get_overlap_notes(), *resolved.get_input_run_notes()]:
        console.print(f"Note: {note}")
    init_record = resolved.load_pretrained_weights(task)
    if init_record is not None:
        console.print(describe_pretrained_weights(init_record))
    if not task.is_trainable:
        task.fit_closed_form(resolved.data)
    hardware.disable_malloc_trim()
    return task, resolved.data


def _get_trainer_settings(config: Config) -> dict[str, Any]:
    return flatten_config({section: config[section] for section in _TRAINER_SECTIONS})

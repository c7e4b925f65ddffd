"""The callbacks and loggers that a config adds to the Trainer."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import Logger

from seqlab.errors import SeqlabError, suggest_name
from seqlab.harness.run.wandb_logger import RunLogger
from seqlab.tasks.base import Task
from seqlab.utils import schema
from seqlab.utils.config import Config
from seqlab.utils.provenance import notebook

_BASE_CLASSES: dict[str, Any] = {"callbacks": Callback, "loggers": Logger}
_AVERAGING_REMEDY = "Use trainer.average_decay, which tests the weights that it validates."
_UNSUPPORTED_CALLBACKS = {
    WeightAveraging: _AVERAGING_REMEDY,
    StochasticWeightAveraging: _AVERAGING_REMEDY,
    GradientAccumulationScheduler: "Use trainer.accumulate_grad_batches, which cannot change during a run.",
}


def build_plugins(section: str, config: Config, code_directory: Path | None, run_directory: Path) -> list[Any]:
    """Build the objects of `section`, which is "callbacks" or "loggers".

    They may be of any installed class, so `config` must come from the user, and never from a stored run.
    """
    plugins = []
    for name, settings in config[section].items():
        key = f"{section}.{name}"
        if not (isinstance(settings, dict) and "_target_" in settings):
            raise SeqlabError(f"{key} needs a class: +{key}._target_=CLASS")
        plugin_class = _find_plugin_class(section, settings["_target_"], code_directory)
        plugins.append(_instantiate_plugin(plugin_class, key, settings, run_directory / section / name))
    return plugins


def _find_plugin_class(section: str, target: str, code_directory: Path | None) -> type:
    plugin_class: type = schema.find_class(target, _BASE_CLASSES[section], code_directory, installed=True)
    for unsupported_class, remedy in _UNSUPPORTED_CALLBACKS.items():
        if issubclass(plugin_class, unsupported_class):
            raise SeqlabError(f"`seqlab train` cannot use {plugin_class.__name__}. {remedy}")
    if section == "callbacks" and notebook.is_user_defined(plugin_class):
        schema.find_class(target, Callback, code_directory)  # This raises unless the run can record the class's code.
    return plugin_class


def _instantiate_plugin(plugin_class: type, key: str, settings: dict[str, Any], output_directory: Path) -> Any:
    parameters = inspect.signature(plugin_class).parameters
    arguments: dict[str, Any] = {}
    for name in ("save_dir", "dirpath"):
        if name in parameters:
            arguments[name] = str(output_directory)
    arguments |= settings
    del arguments["_target_"]
    try:
        return plugin_class(**arguments)
    except Exception as error:
        message = f"Cannot build {key}: {error}"
        for name in arguments:
            if name not in parameters and name in str(error):
                message += f" {suggest_name(name, parameters)}"
                break
        raise SeqlabError(message) from error


def create_task_wandb_callbacks(task: Task, logger: RunLogger) -> list[Callback]:
    """Call `create_wandb_callbacks` of the nearest package under tasks/ that defines a base class of `task`."""
    if logger.settings.mode == "disabled":
        return []
    tasks_package, _, _ = Task.__module__.rpartition(".")
    for base_class in type(task).__mro__:
        package, _, _ = base_class.__module__.rpartition(".")
        if package.startswith(f"{tasks_package}.") and find_spec(f"{package}.integration"):
            integration = import_module(f"{package}.integration")
            if hasattr(integration, "create_wandb_callbacks"):
                return integration.create_wandb_callbacks(task, logger)
    return []

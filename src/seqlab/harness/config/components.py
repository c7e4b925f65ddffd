"""Validate the `data`, `model`, `task`, `optim` and `search` settings, and build the objects that they describe."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from seqlab.data.base import Data
from seqlab.errors import SeqlabError
from seqlab.harness.config.compose import get_network_setting_names
from seqlab.harness.config.migrations import Renames
from seqlab.models.base import Model
from seqlab.search import BeamSearch
from seqlab.tasks.base import Task
from seqlab.training.lightning_internals import set_hyperparameters
from seqlab.training.optimization import Optimization
from seqlab.utils import schema
from seqlab.utils.config import Config
from seqlab.utils.provenance.code_directory import user_code

_HYPERPARAMETER_SECTIONS = ("chosen", "seed", "data", "model", "task", "optim", "search")


@dataclass(frozen=True)
class Components:
    """The classes and the validated settings from which a DataModule and a task are built."""

    config: Config
    code: Path | None
    classes: dict[str, Any]  # By section of `config`.
    model: Model
    task_class: type[Task]  # The variant of `classes["task"]` for `model`.
    search: BeamSearch | None
    requested_paths: dict[str, Any]  # The data's path settings as the user wrote them. In `config` they are absolute.

    def build_data(self, pretrained_metadata: Callable[[], dict[str, Any]], reader_settings: dict[str, Any]) -> Data:
        """Return a new DataModule, which has read nothing.

        `pretrained_metadata` returns the metadata of the run that `init` names. `reader_settings` are the attribute
        values that keep a stored run's columns and split.
        """
        data: Data = schema.instantiate(self.classes["data"], self.config["data"])
        data.attach(
            training_seed=self.config["seed"], pretrained_metadata=pretrained_metadata, reader_settings=reader_settings
        )
        return data

    def build_optimization(self) -> Optimization:
        extended_at = self.config.get("trainer", {}).get("extended_at", [])  # Hyperparameters have no `trainer`.
        return schema.instantiate(self.classes["optim"], self.config["optim"], extended_at=extended_at)

    def build_task(self, data: Data, metadata: dict[str, Any]) -> Task:
        """Return a new task, with weights initialised from `seed`. `metadata` comes from loaded data or a checkpoint."""
        user_code.activate(self.code)
        parameters = schema.get_parameters(self.task_class)
        settings = {name: value for name, value in self.config["task"].items() if name in parameters}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config["seed"])
            task = schema.instantiate(self.task_class, settings, model=self.model, search=self.search, **metadata)

        # If the constructor called `save_hyperparameters`, keep only its settings: the other arguments are objects.
        hyperparameters = {name: settings[name] for name in task.hparams if name in settings}
        for section in _HYPERPARAMETER_SECTIONS:
            hyperparameters[section] = copy.deepcopy(self.config[section])
        set_hyperparameters(task, hyperparameters)
        task.attach(
            optimization=self.build_optimization(),
            data=data,
            metadata=metadata,
            model=self.model,
            migrate_config=_migrate_hyperparameters,
        )
        return task


def validate_components(config: Config, code: Path | None) -> Components:
    """Validate the sections of `config` that describe components, and add their defaults. It reads no data."""
    config = dict(config)
    classes: dict[str, Any] = {}

    def validate_section(section: str, base: type, supplied: Sequence[str] = ()) -> None:
        classes[section], config[section] = schema.validate_section(base, config[section], section, code, supplied)

    validate_section("data", Data)
    requested_paths = {name: config["data"][name] for name in classes["data"].path_settings}
    config["data"] |= make_paths_absolute(requested_paths)

    model, config["model"] = build_model(config, code)
    classes["model"] = type(model)

    validate_section("task", Task, ["model", "search", *classes["data"].metadata_keys])
    if not isinstance(model, classes["task"].models):
        choices = config["chosen"]
        raise SeqlabError(f"model={choices['model']} is not made for the task of data={choices['data']}.")
    task_class = classes["task"].select_class_for_model(model)
    config["task"] |= task_class.get_resolved_settings(model, config["task"])

    validate_section("optim", Optimization, ["extended_at"])

    search = None
    if config["search"] is not None:
        if isinstance(config["search"], dict) and "_target_" in config["search"]:
            validate_section("search", BeamSearch)
        else:
            classes["search"] = BeamSearch
            config["search"] = schema.validate_settings(BeamSearch, config["search"], "search")
        search = schema.instantiate(classes["search"], config["search"])
    return Components(config, code, classes, model, task_class, search, requested_paths)


def build_model(config: Config, code: Path | None) -> tuple[Model, dict[str, Any]]:
    """Return the model of `config` and its validated settings.

    A baseline ignores the settings of networks, because a study or a recipe may give them to all of its models.
    """
    settings = config["model"]
    if isinstance(settings, dict) and "_target_" in settings:
        model_class: Any = schema.find_class(settings["_target_"], Model, code)
        unknown_names = settings.keys() - {"_target_", *schema.get_parameters(model_class)}
        if unknown_names and not model_class.is_trainable:
            settings = dict(settings)
            for name in unknown_names & get_network_setting_names(code):
                del settings[name]
    cls, validated_settings = schema.validate_section(Model, settings, "model", code)
    return schema.instantiate(cls, validated_settings), validated_settings


def load_task(cls: type[Any], path: Path, strict: bool, code: Path | str | None, settings: dict[str, Any]) -> Any:
    """Build an instance of the task class `cls` from the checkpoint `path`, with the task settings `settings` replaced.

    Like a stored run, the checkpoint may name only the classes of seqlab, of `__main__` and of the directory `code`.
    """
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    if not {"hyper_parameters", "metadata"} <= checkpoint.keys():
        raise SeqlabError(f"{path} does not hold its settings. If it is a run's, use `seqlab.load(RUN).task`.")
    code_directory = schema.resolve_code_directory(str(code)) if code else user_code.directory
    renames = Renames.read(code_directory)
    config = renames.migrate_config(checkpoint["hyper_parameters"])
    if not issubclass(validate_components(config, code_directory).task_class, cls):
        config["task"]["_target_"] = f"{cls.__module__}.{cls.__name__}"
    config["task"] |= settings
    components = validate_components(config, code_directory)
    task = components.build_task(
        components.build_data(pretrained_metadata=dict, reader_settings={}), checkpoint["metadata"]
    )
    task.on_load_checkpoint(checkpoint)
    task.load_state_dict(renames.migrate_state_dict(checkpoint["state_dict"], task.state_dict()), strict)
    return task


def make_paths_absolute(paths: Any) -> Any:
    """Return `paths`, which is a path, None, or a list or dict of those, with every path as an absolute string."""
    if isinstance(paths, dict):
        return {name: make_paths_absolute(path) for name, path in paths.items()}
    if isinstance(paths, list):
        return [make_paths_absolute(path) for path in paths]
    if not paths:
        return paths
    return str(Path(paths).expanduser().absolute())


def _migrate_hyperparameters(hyperparameters: Mapping[str, Any]) -> Config:
    """Apply configs/migrations.yaml to a checkpoint's `hyperparameters`. It is no closure, so that a task can be pickled."""
    return Renames.read(user_code.directory).migrate_config(dict(hyperparameters))

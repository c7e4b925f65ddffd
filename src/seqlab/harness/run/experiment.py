"""The requested config of a run, validated. It is the first of two stages, and resolution.py has the second.

    experiment = Experiment(compose(overrides))                              # Validates, and reads no data.
    resolved = resolve_experiment(experiment, resolve_hardware(experiment))  # Loads the data, and fills in the nulls.
    task = resolved.build_task()

Neither config changes after it is made. The requested one identifies the run, and the run stores the resolved one.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from annotated_types import Lt
from lightning import Callback

from seqlab.bounds import Whole
from seqlab.data.base import Data
from seqlab.data.record import compute_auxiliary_checksums, get_data_paths
from seqlab.errors import SeqlabError
from seqlab.harness.config.components import Components, make_paths_absolute, validate_components
from seqlab.harness.config.migrations import Renames, SettingsMigration
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.pretrained import Pretrained
from seqlab.harness.run.wandb_logger import WandbSettings
from seqlab.harness.trainer.settings import (
    RESULT_AFFECTING_ARGUMENTS,
    RUNTIME_SETTINGS,
    TrainerSettings,
    split_arguments,
)
from seqlab.tasks.base import Task
from seqlab.utils import hardware, schema
from seqlab.utils.config import Config, flatten_config
from seqlab.utils.files import compute_digest
from seqlab.utils.provenance import notebook
from seqlab.utils.provenance.file_usage import Recording

Identity = dict[str, Any]  # The settings that determine a run's result, by dotted key.

_TASK_SECTIONS = ("model", "task", "optim", "search")


@dataclass
class _TopLevelSchema:
    # Hydra's `runtime.choices`: the selected option of each config group, such as {"model": "transformer"}.
    chosen: dict[str, str | None]
    seed: Annotated[Whole, Lt(2**32)]
    out: str | None
    code: str | None
    init: str | None
    data: Any
    model: Any
    task: Any
    optim: Any
    trainer: Any
    wandb: Any
    search: Any = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    loggers: dict[str, Any] = field(default_factory=dict)


class Experiment:
    """A requested config, with every setting validated. Constructing one reads no data and imports no plugin."""

    def __init__(self, config: Config) -> None:
        if "data" not in config:
            raise SeqlabError("Choose the data with data=NAME. The files under configs/data/ are the choices.")
        config = schema.validate_settings(_TopLevelSchema, copy.deepcopy(config), "")
        self.code_directory = schema.resolve_code_directory(config["code"])
        self.renames = Renames.read(self.code_directory)
        self.recording = Recording()  # The files that this experiment imports and opens.
        self.reader_settings: dict[str, Any] = {}
        with self.recording.activate():
            self.components = validate_components(config, self.code_directory)
            self.model = self.components.model
            self.pretrained = None
            if config["init"] and self.model.is_trainable:
                self.pretrained = Pretrained(config["init"], self.renames)
            self.data = build_data(self.components, self.pretrained, self.reader_settings)
            data_settings = self.components.config["data"] | self.data.get_canonical_settings()
        self.task_class = self.components.task_class
        self.search = self.components.search
        self.classes = self.components.classes | {"wandb": WandbSettings, "trainer": TrainerSettings}

        self.config: Config = self.components.config | {
            "init": make_paths_absolute(config["init"]) if self.pretrained else config["init"],
            "data": data_settings,
            "wandb": schema.validate_settings(WandbSettings, config["wandb"], "wandb"),
            "trainer": _validate_trainer(config["trainer"], self.task_class),
        }
        self.renames.check_old_names(self.config)
        self.wandb = schema.instantiate(WandbSettings, self.config["wandb"])
        self.trainer_settings = TrainerSettings.from_config(self.config["trainer"])

    def with_data(self, data: Data) -> Self:
        """Return a copy that uses `data`, which has the same settings, so that experiments can share loaded data."""
        clone = copy.copy(self)
        clone.data = data
        return clone

    def with_reader_settings(self, reader_settings: dict[str, Any]) -> Self:
        """Return the experiment whose data has the attribute values `reader_settings`, which keep a stored run's split."""
        if reader_settings == self.reader_settings:
            return self
        clone = self.with_data(build_data(self.components, self.pretrained, reader_settings))
        clone.reader_settings = reader_settings
        return clone

    def build_task(self, metadata: dict[str, Any]) -> Task:
        """Return a new task for the `metadata` of a checkpoint, without loading the data."""
        return replace(self.components, config=self.config).build_task(self.data, metadata)

    # The identity and the run directory

    def get_identity(self) -> Identity:
        return compute_identity(self, self.config)

    @cached_property
    def settings_migration(self) -> SettingsMigration:
        """The function from a stored run's identity to the identity that the same run would have now."""
        defaults = {}
        for section, cls in self.classes.items():
            defaults.update(flatten_config(schema.get_defaults(cls), f"{section}."))
        return SettingsMigration(self.renames, {key: defaults[key] for key in self.get_identity() if key in defaults})

    def compute_name_hashes(self, identity: Identity) -> list[str]:
        """Return the hashes that a directory name may have for a run with `identity` and this experiment's paths.

        The first names a new run. The second omits the paths that are at their default, and so names a run from before
        those settings existed. Both use the paths as the user wrote them, so that the project can be moved.
        """
        paths = dict(self.components.requested_paths)
        if self.pretrained:
            paths["init"] = self.components.config["init"]
        defaults = schema.get_defaults(type(self.data))
        non_default_paths = [path for name, path in paths.items() if (name, path) not in defaults.items()]
        return [compute_digest([identity, list(paths.values())])[:8], compute_digest([identity, non_default_paths])[:8]]

    def get_run_directory(self) -> Path:
        """Return `out`, or else a name under runs/. It has no timestamp, so that every rank and restart gets the same."""
        if self.config["out"]:
            directory = Path(self.config["out"]).expanduser()
        else:
            index = RunNameIndex(Path("runs"))
            name = index.find_name(self.get_identity(), self._get_run_names, self.settings_migration)
            directory = index.directory / name
        if not self.trainer_settings.debugging_settings:
            return directory
        if not directory.name:  # As in out=.
            directory = directory.resolve()
        return Path(f"{directory}.debug")

    def _get_run_names(self, identity: Identity) -> list[str]:
        choices = self.config["chosen"]
        parts = [choices["data"], choices["model"], choices["recipe"], f"seed{self.config['seed']}"]
        prefix = "-".join(filter(None, parts))
        return [f"{prefix}-{name_hash}" for name_hash in self.compute_name_hashes(identity)]

    # The code

    @cached_property
    def callback_classes(self) -> dict[str, type[Callback]]:
        """The classes of the callbacks, by name. A library's callback is omitted, because it is not imported here."""
        classes = {}
        for name, settings in self.config["callbacks"].items():
            with suppress(SeqlabError, KeyError, TypeError):
                classes[name] = schema.find_class(settings["_target_"], Callback, self.code_directory)
        return classes

    @cached_property
    def root_modules(self) -> set[str]:
        """The names of the training loop's module and of the modules that define the experiment's classes."""
        classes = [*self.classes.values(), *self.callback_classes.values()]
        module_names = {target.rpartition(".")[0] for target in self._get_targets()}
        return {import_module("seqlab.harness.run.train").__name__, *module_names, *notebook.find_modules(classes)}

    def get_notebook_source(self, normalized: bool = False) -> str:
        """Return the source of the experiment's classes that the running notebook or script defines."""
        classes = []
        for target in self._get_targets():
            if target.startswith("__main__."):
                classes.append(schema.find_class(target, object, None))
        return notebook.get_source(classes, normalized)

    def _get_targets(self) -> list[str]:
        targets = []
        for section in [*self.config.values(), *self.config["callbacks"].values()]:
            if isinstance(section, dict) and "_target_" in section:
                targets.append(str(section["_target_"]))
        return targets

    # The input files

    def compute_data_checksums(self) -> dict[str, str]:
        """Return the checksums of the data files and of the weights of `init`, by role."""
        checksums = dict(self.data.checksums())
        if self.pretrained:
            checksums["init"] = self.pretrained.compute_checksum()
        return checksums

    def compute_input_checksums(self, for_training: bool = True) -> dict[str, str]:
        """Return the checksums of the files that other settings name, by key. `for_training` adds data and callbacks."""
        by_section = {}
        for section in _TASK_SECTIONS:
            if section in self.classes:
                by_section[section] = schema.compute_input_checksums(self.classes[section], self.config[section])
        if for_training:
            by_section["data"] = compute_auxiliary_checksums(self.data)
            for name, cls in self.callback_classes.items():
                settings = self.config["callbacks"][name]
                by_section[f"callbacks.{name}"] = schema.compute_input_checksums(cls, settings, bare_directories=False)
        checksums = {}
        for section, section_checksums in by_section.items():
            checksums.update(flatten_config(section_checksums, f"{section}."))
        return checksums

    @cached_property
    def named_paths(self) -> list[Path]:
        """The paths that settings name. Each is either checksummed as an input, or declared `NotInput`."""
        paths = list(get_data_paths(self.data))
        if self.pretrained:
            paths.append(Path(self.config["init"]))
        for section in (*_TASK_SECTIONS, "data"):
            if section in self.classes:
                cls = self.classes[section]
                paths += schema.find_named_paths(cls, self.config[section], bare_directories=section != "data")
        for name, cls in self.callback_classes.items():
            paths += schema.find_named_paths(cls, self.config["callbacks"][name], bare_directories=False)
        return paths


def build_data(components: Components, pretrained: Pretrained | None, reader_settings: dict[str, Any]) -> Data:
    """Return a new, unloaded DataModule, which takes its tokeniser from `pretrained` if there is one."""
    return components.build_data(pretrained.get_metadata if pretrained else dict, reader_settings)


def _validate_trainer(section: Any, task_class: type[Task]) -> dict[str, Any]:
    """Return the validated `trainer` section, with a single spelling for its accelerator, devices and precision."""
    lightning_arguments: dict[str, Any] = {}
    if isinstance(section, dict):
        section, lightning_arguments = split_arguments(section)
    settings = schema.validate_settings(TrainerSettings, section, "trainer", supplied=["extra_arguments"])
    if settings["accelerator"] == "auto":
        settings["accelerator"] = hardware.select_accelerator()
    elif settings["accelerator"] == "gpu":
        settings["accelerator"] = "cuda"
    is_cuda = settings["accelerator"] == "cuda"
    if settings["devices"] in ("auto", -1):
        settings["devices"] = max(torch.cuda.device_count(), 1) if is_cuda else 1
    if isinstance(settings["devices"], list) and not is_cuda:
        raise SeqlabError(f"trainer.devices={settings['devices']} lists GPUs. On a CPU, give the number of processes.")
    if settings["precision"] == 32:
        settings["precision"] = "32-true"
    settings["monitor"] = _select_monitor(settings["monitor"], task_class)
    return settings | lightning_arguments


def _select_monitor(monitor: str | None, task_class: type[Task]) -> str:
    """Return `monitor`, which must be a validation metric of `task_class`, or by default its first metric."""
    metrics = task_class.metrics
    if not (isinstance(metrics, Mapping) and "loss" in metrics and set(metrics.values()) <= {"higher", "lower"}):
        raise SeqlabError(
            f'{task_class.__name__}.metrics must map "loss", and each other name, to "higher" or "lower".'
        )
    valid_names = [f"val/{name}" for name in metrics]
    if not monitor:
        return valid_names[0]
    if monitor not in valid_names:
        raise SeqlabError(f"trainer.monitor={monitor} must be one of {', '.join(valid_names)}.")
    return monitor


def compute_identity(experiment: Experiment, config: Config) -> Identity:
    """Return the settings in `config` that determine the result. Data files count by checksum, so paths are omitted."""
    trainer = experiment.trainer_settings
    runtime_names = {*RUNTIME_SETTINGS, *trainer.extra_arguments} - {
        *RESULT_AFFECTING_ARGUMENTS,
        *trainer.debugging_settings,
    }
    excluded_keys = {"out", "code", "init", "callbacks", "loggers"}
    excluded_keys.update(f"trainer.{name}" for name in runtime_names)
    for name in experiment.data.path_settings:
        excluded_keys.update(flatten_config({name: config["data"][name]}, "data."))
    identity = {}
    for key, value in flatten_config(config).items():
        if key in excluded_keys or key.startswith(("chosen.", "wandb.", "loggers.")):
            continue
        if experiment.model.is_trainable or key.startswith(("data.", "model.")):
            identity[key] = value
    if experiment.model.is_trainable:
        batches_per_update = trainer.world_size * trainer.accumulate_grad_batches
        identity["trainer.devices * trainer.num_nodes * trainer.accumulate_grad_batches"] = batches_per_update
    return identity


class RunNameIndex:
    """The runs in `directory` whose names contain a hash of their identity."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._identities: dict[str, Identity | None] = {}

    def find_name(
        self, identity: Identity, get_names: Callable[[Identity], list[str]], migration: SettingsMigration
    ) -> str:
        """Return the name for `identity`, or that of a stored run whose identity `migration` converts to it.

        `get_names` returns the names that a run with an identity may have, the one for a new run first.
        """
        name = get_names(identity)[0]
        if (self.directory / name).exists():
            return name
        for stored_name in self._names_by_stem[_remove_hash(name)]:
            stored_identity = self._read_identity(stored_name)
            if stored_identity and migration(stored_identity) == identity and stored_name in get_names(stored_identity):
                return stored_name
        return name

    @cached_property
    def _names_by_stem(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for path in sorted(self.directory.glob("*")):
            names[_remove_hash(path.name)].append(path.name)
        return names

    def _read_identity(self, name: str) -> Identity | None:
        if name not in self._identities:
            self._identities[name] = None
            with suppress(SeqlabError, OSError):  # An unrelated, corrupt run must not block this one.
                self._identities[name] = RunDirectory(self.directory / name).read_provenance()["settings"]
        return self._identities[name]


def _remove_hash(name: str) -> str:
    return re.sub(r"-[0-9a-f]{8}\b", "", name)

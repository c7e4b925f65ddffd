"""The checks before a new run starts. A stored run is not checked again, so that it can always resume."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning import Trainer

from seqlab.data.overlap import check_val_differs_from_test
from seqlab.data.stream import TrainingBatches
from seqlab.errors import SeqlabError
from seqlab.fast import graphs
from seqlab.harness.checks.kernels import compare_kernels
from seqlab.harness.checks.results import ContractViolation
from seqlab.harness.config.compose import compose
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.trainer.settings import suppress_lightning_messages
from seqlab.layers.kernels import Kernel
from seqlab.layers.stack import Block
from seqlab.tasks.base import Task
from seqlab.training.lightning_internals import get_schedulers
from seqlab.training.optimization import Muon, Optimization
from seqlab.training.schedule import Schedule
from seqlab.utils import schema
from seqlab.utils.config import flatten_config, get_override_keys, parse_overrides
from seqlab.utils.console import console

_LENGTH_KEYS = {"trainer.max_steps", "trainer.max_epochs"}


def check_run(resolved: ResolvedExperiment, cli_overrides: Sequence[str] | None) -> None:
    """Run all checks. `cli_overrides` is None, and nothing is checked, for a stored config or a study's checked one."""
    if cli_overrides is None:
        return
    check_data(resolved)
    if resolved.trainer_settings.extra_arguments:  # Only Lightning can validate these.
        resolved.trainer_settings.build_trainer([])
    if not resolved.requested.model.is_trainable:
        _report_ignored_overrides(resolved, cli_overrides)
        return
    check_network(resolved)
    check_kernels(resolved)
    for key in sorted(find_unused_overrides(resolved, cli_overrides, find_unused_settings(resolved))):
        check_override_is_default(key, cli_overrides)


def check_data(resolved: ResolvedExperiment) -> None:
    check_val_differs_from_test(resolved.data)
    resolved.data.validate_for_training()


def check_network(resolved: ResolvedExperiment) -> None:
    """Check that the network applies its settings, and that the search can generate the data's references."""
    experiment = resolved.requested
    if experiment.search is not None:
        experiment.task_class.check_search(experiment.search, resolved.data)
    experiment.model.check_network(resolved.build_task)


def check_kernels(resolved: ResolvedExperiment) -> None:
    """Raise an error if the `forward` of a user's attention kernel takes the fast path, and so bypasses its `weights`."""
    kernel_classes: list[type[Kernel]] = [Kernel]  # type: ignore[type-abstract]
    for cls in kernel_classes:
        kernel_classes += cls.__subclasses__()
    if not any(map(_may_bypass_weights, kernel_classes)):  # The usual case, which needs no task.
        return
    task = resolved.build_task().eval()
    kernels = []
    for module in task.modules():
        if isinstance(module, Kernel) and _may_bypass_weights(type(module)):
            kernels.append(module)
    if not kernels:
        return
    data = resolved.data
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            compare_kernels(kernels, lambda: task.loss(data.collate(TrainingBatches(data, 0).get_example_indices(0))))
    except ContractViolation as violation:
        raise SeqlabError(str(violation)) from violation


def _may_bypass_weights(cls: type[Kernel]) -> bool:
    has_builtin_weights = cls.weights.__module__.startswith("seqlab.layers.")
    return not (cls.uses_reference_path or cls.forward is Kernel.forward or has_builtin_weights)


# Overrides that would have no effect


def _report_ignored_overrides(resolved: ResolvedExperiment, cli_overrides: Sequence[str]) -> None:
    """Print the `cli_overrides` that a baseline ignores. They are no error, so that one command suits any model."""
    network_prefixes = ["init", "model.", "task.", "optim.", "search."]
    network_prefixes += [f"data.{name}" for name in resolved.data.model_inputs]
    baseline_keys = flatten_config(dict.fromkeys(resolved.config["model"]), "model.")
    ignored_keys = []
    for key in get_override_keys(cli_overrides):
        if key.startswith(tuple(network_prefixes)) and key not in baseline_keys:
            ignored_keys.append(key)
    if ignored_keys:
        console.print(f"Note: this model has no network, and ignores {', '.join(ignored_keys)}.")


def find_unused_overrides(
    resolved: ResolvedExperiment, cli_overrides: Sequence[str], unused_keys: set[str]
) -> set[str]:
    """Return the keys of `cli_overrides` that have no effect. `unused_keys` is the result of `find_unused_settings`."""
    override_keys = set(get_override_keys(cli_overrides))
    unused_keys = unused_keys - {f"data.{name}" for name in resolved.data.deciding_settings}
    # The shorter of the two lengths applies. That is intended if the user gave both, but not if a recipe gave one.
    requested = resolved.requested.trainer_settings
    if requested.max_steps and requested.max_epochs and not override_keys >= _LENGTH_KEYS:
        is_limited_by_steps = requested.max_steps == resolved.trainer_settings.max_steps
        unused_keys.add("trainer.max_epochs" if is_limited_by_steps else "trainer.max_steps")
    return override_keys & unused_keys


def check_override_is_default(key: str, cli_overrides: Sequence[str]) -> None:
    """Raise an error if `cli_overrides` give the unused setting `key` another value than it would have anyway."""
    other_overrides = []
    for override in parse_overrides(cli_overrides):
        if override.key_or_group != key:
            other_overrides.append(str(override.input_line))
    value = flatten_config(compose(cli_overrides)).get(key)
    if value == flatten_config(compose(other_overrides)).get(key):
        return
    message = f"{key}={value} would have no effect with the other settings. Remove it."
    if key in _LENGTH_KEYS:
        (other_key,) = _LENGTH_KEYS - {key}
        message += f" {other_key} ends the run sooner, unless you set it to null."
    raise SeqlabError(message)


def find_unused_settings(resolved: ResolvedExperiment) -> set[str]:
    """Return the keys that have no effect: those that their classes declare as unused, and those that no code reads."""
    experiment = resolved.requested
    task, unread_model_names = _build_traced_task(resolved)
    unused_optim_names = {*resolved.build_optimization().unused_settings, *_find_unread_optim_names(task, resolved)}
    unused_keys = set(experiment.task_class.unused_settings(experiment.model, resolved.config["task"]))
    unused_names = {"model": unread_model_names, "optim": unused_optim_names, "data": resolved.data.unused_settings()}
    for section, names in unused_names.items():
        for name in names:
            unused_keys.add(f"{section}.{name}")

    requested_settings = flatten_config(experiment.config)
    trainer = experiment.trainer_settings
    if "search" not in schema.get_parameters(experiment.task_class):
        unused_keys.update(["search", *flatten_config({"search": experiment.config["search"]})])
    if requested_settings["optim.warmup"] is not None:
        unused_keys.add("optim.warmup_share")
    if trainer.uses_cuda_graphs and not graphs.can_capture(torch.device(trainer.accelerator)):
        unused_keys.add("trainer.cuda_graphs")
    if not trainer.gradient_clip_val:
        unused_keys.add("trainer.gradient_clip_algorithm")
    if trainer.max_steps or trainer.max_epochs or trainer.max_time:
        unused_keys.add("data.default_steps")
    pretrained = experiment.pretrained
    has_vocab_size = "data.vocab_size" in requested_settings
    if pretrained and has_vocab_size and pretrained.overrides_vocab_size(requested_settings["data.vocab_size"]):
        unused_keys.add("data.vocab_size")
    if not any(isinstance(module, Block) for module in task.modules()):
        unused_keys.update(["trainer.compile", "trainer.activation_checkpointing"])
    return unused_keys


def _build_traced_task(resolved: ResolvedExperiment) -> tuple[Task, set[str]]:
    """Return a new task, and the names of the model settings that building it did not read."""
    settings = resolved.config["model"]
    model, read_names = _instantiate_traced(type(resolved.requested.model), settings)
    task = replace(resolved.components, model=model).build_task(resolved.data, resolved.data.metadata())
    model_reference = weakref.ref(model)
    del model
    if model_reference() is not None:  # The network keeps the settings object, and may read any setting later.
        return task, set()
    return task, _get_unread_names(settings, read_names)


def _find_unread_optim_names(task: Task, resolved: ResolvedExperiment) -> set[str]:
    """Return the `optim` settings that a user's `configure_optimizers` or `Optimization` does not read. It alters `task`."""
    optimization_class = resolved.requested.classes["optim"]
    if type(task).configure_optimizers is Task.configure_optimizers and optimization_class in (Optimization, Muon):
        return set()
    settings = resolved.config["optim"]
    task.optimization, read_names = _instantiate_traced(optimization_class, settings, extended_at=[])
    max_steps = resolved.trainer_settings.schedule_lengths[-1]
    with suppress_lightning_messages():
        task.trainer = Trainer(accelerator="cpu", max_steps=max_steps, max_epochs=-1, logger=False)
    try:
        schedulers = get_schedulers(task.configure_optimizers())
    except (RuntimeError, AttributeError, TypeError):  # It needs a Trainer that is running.
        return set()
    optimizer_reads_lr = "lr" in read_names  # The schedule reads it too, but only to scale the rate of each group.
    if not schedulers or any(isinstance(scheduler, Schedule) for scheduler in schedulers):
        read_names.update(["warmup_share", "decay_share"])  # `unused_settings` declares whether these two are used.
        task.optimization.rate(max_steps, max_steps)
    unread_names = _get_unread_names(settings, read_names)
    if not optimizer_reads_lr:
        unread_names.add("lr")
    return unread_names


def _instantiate_traced(cls: type, settings: dict[str, Any], **supplied: Any) -> tuple[Any, set[str]]:
    """Return an instance of `cls`, and a set to which it adds the name of each attribute that is read."""
    read_names: set[str] = set()

    def get_attribute(self: Any, name: str) -> Any:
        read_names.add(name)
        return object.__getattribute__(self, name)

    traced_class = type(cls.__name__, (cls,), {"__getattribute__": get_attribute, "__module__": cls.__module__})
    return schema.instantiate(traced_class, settings, **supplied), read_names


def _get_unread_names(settings: dict[str, Any], read_names: set[str]) -> set[str]:
    if "__dict__" in read_names:  # `vars` reads all of them.
        return set()
    return settings.keys() - read_names - {"_target_"}

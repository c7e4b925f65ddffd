"""A replica of a task for CUDA graph capture, and a snapshot that detects changes which a replay would miss."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqlab.fast.graphs import NotCapturable

_SCALAR_TYPES = (bool, int, float, str, type(None))
_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_STORES = ("_buffers", "_parameters", "_modules")
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"training"} | {"_flat_weights", "_flat_weight_refs"}
_TRAINER_ATTRIBUTES = ("_trainer", "trainer", "global_step", "current_epoch", "log", "log_dict", "logger", "optimizers")


class ModuleReplica:
    """A deep copy of `task` that shares the storage of every tensor.

    Its parameters are new autograd leaves, so they carry none of DDP's hooks.
    """

    def __init__(self, task: Any) -> None:
        self.original = task
        self.original_parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self.buffers = _collect_buffers(task)
        memo: dict[int, Any] = {}
        for buffer in self.buffers:
            memo[id(buffer)] = buffer
        for parameter in task.parameters():
            memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
        self.parameters = [memo[id(parameter)] for parameter in self.original_parameters]
        self.module: Any = copy.deepcopy(task, memo)
        self.accessed_names = _track_attribute_access(self.module)

    @contextmanager
    def preserve_buffers_and_rng(self) -> Iterator[None]:
        """Restore the module buffers and the torch RNG state on exit, so that an extra pass does not affect training."""
        saved_values = [buffer.detach().clone() for buffer in self.buffers]
        device = self.original_parameters[0].device
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            for buffer, value in zip(self.buffers, saved_values, strict=True):
                buffer.data.copy_(value)


def _collect_buffers(task: nn.Module) -> list[Tensor]:
    """Return the registered buffers of all submodules, and the tensors in their plain attributes."""
    buffers = []
    for module in task.modules():
        for value in (*module._buffers.values(), *vars(module).values()):
            if isinstance(value, Tensor):
                buffers.append(value)
    return buffers


def _track_attribute_access(task: nn.Module) -> set[str]:
    """Return a set that receives the name of each attribute that is read from `task`. Reading Trainer state raises."""
    accessed_names: set[str] = set()

    def get_attribute(instance: Any, name: str) -> Any:
        if name in _TRAINER_ATTRIBUTES:
            raise NotCapturable(f"the loss uses `self.{name.lstrip('_')}`")
        accessed_names.add(name)
        return object.__getattribute__(instance, name)

    task.__class__ = type(type(task).__name__, (type(task),), {"__getattribute__": get_attribute})
    return accessed_names


class AttributeSnapshot:
    """The Python state that a capture freezes: the attributes of the modules that a loss uses, and weight addresses.

    `accessed_names` are the attributes of `task` that its loss reads.
    """

    def __init__(self, task: nn.Module, accessed_names: set[str]) -> None:
        self.values: list[tuple[dict[str, Any], str, Any]] = []  # The store, the name and the value of each attribute.
        self.collections: list[tuple[str, Any, list[object]]] = []  # The name, the list or dict, and its contents.
        self.attribute_counts: list[tuple[dict[str, Any], int]] = []
        self.hooks: list[dict[int, Any]] = []
        self._record_module(task, accessed_names - {"forward"})  # Lightning's DDP rebinds `forward`.
        for name, child in task._modules.items():
            if child and name in accessed_names:
                for module in child.modules():
                    self._record_module(module, None)
                    self.attribute_counts.append((vars(module), len(vars(module))))
        self.parameters = list(task.parameters())
        self.parameter_states = self._get_parameter_states()

    def _record_module(self, module: nn.Module, names: set[str] | None) -> None:
        """Record the attributes of `module` that are in `names`, or all but torch's internal ones if it is None."""
        for store in (vars(module), module._buffers, module._parameters, module._modules):
            for name in store.keys() - _TORCH_ATTRIBUTES if names is None else names:
                self.values.append((store, name, store.get(name)))
        for name, value in vars(module).items():
            is_recorded = not name.startswith("_") if names is None else name in names
            if is_recorded and isinstance(value, list | dict) and name not in _MODULE_STORES:
                self.collections.append((name, value, _identify_contents(value)))
        for name in _HOOK_ATTRIBUTES:
            self.hooks.append(vars(module)[name])

    def _get_parameter_states(self) -> list[tuple[int, bool]]:
        return [(parameter.data_ptr(), parameter.requires_grad) for parameter in self.parameters]

    def check_unchanged(self) -> None:
        """Raise `NotCapturable` if the task differs from the snapshot."""
        for store, name, expected in self.values:
            actual = store.get(name)
            if actual is not expected and not _are_equal_scalars(actual, expected):
                raise NotCapturable(f"the attribute `{name}` changes")
        for name, collection, expected_contents in self.collections:
            if _identify_contents(collection) != expected_contents:
                raise NotCapturable(f"the attribute `{name}` changes")
        for store, attribute_count in self.attribute_counts:
            if len(store) != attribute_count:
                raise NotCapturable(f"the attribute `{next(reversed(store))}` changes")
        if any(self.hooks):
            raise NotCapturable("a module has a hook")
        if self._get_parameter_states() != self.parameter_states:
            raise NotCapturable("a weight was replaced, frozen or unfrozen")


def _are_equal_scalars(actual: object, expected: object) -> bool:
    return isinstance(actual, _SCALAR_TYPES) and type(actual) is type(expected) and actual == expected


def _identify_contents(collection: list[Any] | dict[Any, Any]) -> list[object]:
    """Return the value of each scalar in `collection`, and the id of each other item."""
    items = collection.values() if isinstance(collection, dict) else collection
    return [item if isinstance(item, _SCALAR_TYPES) else id(item) for item in items]

"""CUDA graph capture, and a check of whether a function can be captured.

A replay repeats the kernels that were captured, on the same memory, and runs no Python. So code that reads a tensor
on the host, or draws a number there, must not be captured.
"""

import random
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HOST_READ_FUNCTIONS = {"item", "__bool__", "tolist", "numpy", "__array__", "cpu", "_pack_padded_sequence"}
_HOST_COPY_FUNCTIONS = {"tensor", "new_tensor", "as_tensor"}
_INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}


class NotCapturable(Exception):
    """The message completes the sentence "It cannot be captured, because ..."."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _get_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Return one stream for each `purpose`, because destroying a graph frees the cuBLAS workspace of its stream."""
    return torch.cuda.Stream(device)


class GraphPool:
    """Captures graphs into one memory pool. Consume the outputs of one graph before replaying another."""

    def __init__(self, device: torch.device, purpose: Literal["training", "search"]) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = _get_stream(device, purpose)

    def capture[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Run `function` once to warm up and once to capture it. Return the replay, and the outputs that it writes."""
        graph = torch.cuda.CUDAGraph()
        current_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current_stream)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                with _raise_on_sync():  # A synchronisation during the capture would leave CUDA unusable.
                    function()
                # NCCL's watchdog thread may call CUDA meanwhile.
                with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                    return graph.replay, function()
        finally:
            current_stream.wait_stream(self.stream)


@contextmanager
def _raise_on_sync() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        try:
            torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def check_no_host_sync(function: Callable[[], object]) -> None:
    """Call `function` on any device, and raise `NotCapturable` if it does work on the host that a replay would skip."""
    rng_state = _get_host_rng_state()
    with _OperatorChecker() as operator_checker, _FunctionChecker(operator_checker):  # type: ignore[no-untyped-call]
        function()
    mixes_generators = operator_checker.uses_gpu and operator_checker.uses_cpu_generator
    if rng_state != _get_host_rng_state() or mixes_generators:
        raise NotCapturable("it draws from `random`, NumPy or torch's generator for the CPU")


def _get_host_rng_state() -> object:
    _, numpy_key, *numpy_position = np.random.get_state()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position


def _make_error(reason: str) -> NotCapturable:
    """Return an error that names `reason` and the innermost frame outside this file, torch and einops."""
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        if frame.filename != __file__ and not {"torch", "einops"} & set(path.parts):
            return NotCapturable(f"{reason} in {path.name}, line {frame.lineno}")
    return NotCapturable(f"{reason} in the backward pass")


class _OperatorChecker(TorchDispatchMode):
    """Raises at an operator that synchronises with the host, or copies between devices."""

    is_paused = False
    uses_gpu = False
    uses_cpu_generator = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        kwargs = kwargs or {}
        has_known_shape = name == "index" or kwargs.get("output_size") is not None
        if torch.Tag.dynamic_output_shape in function.tags and not (has_known_shape or self.is_paused):
            raise _make_error(f"the shape of `{name}` depends on a tensor's values")
        if torch.Tag.data_dependent_output in function.tags and not self.is_paused:
            raise _make_error("the host reads a tensor's value")
        outputs = function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves([outputs, args]) if isinstance(leaf, Tensor)]
        devices = set()
        for tensor in tensors:
            self.uses_gpu |= not tensor.is_cpu
            if tensor.ndim:
                devices.add(tensor.device)
        if torch.Tag.nondeterministic_seeded in function.tags and tensors[0].is_cpu:
            self.uses_cpu_generator = True
        if len(devices) > 1:
            raise _make_error("a tensor moves between the host and the device")
        return outputs


class _FunctionChecker(TorchFunctionMode):
    """Raises at a function that would synchronise on a GPU, but dispatches no operator that shows it on a CPU."""

    def __init__(self, operator_checker: _OperatorChecker) -> None:
        super().__init__()
        self.operator_checker = operator_checker

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name in _HOST_READ_FUNCTIONS:
            raise _make_error(f"the host reads a tensor with `{name}`")
        if name in _HOST_COPY_FUNCTIONS:
            values = args[1] if name == "new_tensor" else args[0]
            if not isinstance(values, Tensor):
                raise _make_error(f"`{name}` copies values from the host")
        if name in _INDEXING_FUNCTIONS and _needs_host(args[1]):
            raise _make_error("a tensor is indexed by a list or a boolean mask")
        # With `num_classes`, `one_hot` reads its input only on a CPU, to validate it.
        self.operator_checker.is_paused = name == "one_hot" and len(args) + len(kwargs) == 2
        try:
            return function(*args, **kwargs)
        finally:
            self.operator_checker.is_paused = False


def _needs_host(index: Any) -> bool:
    """Return whether indexing a tensor by `index` copies from the host or synchronises with it."""
    if isinstance(index, tuple):
        return any(map(_needs_host, index))
    return isinstance(index, list | np.ndarray) or getattr(index, "dtype", None) == torch.bool

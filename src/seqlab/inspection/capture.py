"""Capture attention weights and position encodings with temporary forward hooks."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from seqlab.layers.alignment import Alignment
from seqlab.layers.kernels import Kernel, bind_kernel_arguments
from seqlab.layers.positions import LearnedPositions, SinusoidalPositions, apply_rotary_embedding

# The attribute names of wrapper modules, which are omitted from layer names.
_WRAPPER_NAMES = re.compile(r"\b(network|reader|stack|branch|step)\b\.?")


@dataclass
class CapturedTensors:
    """The tensors captured for the first sequence of the batch, by layer name."""

    self_attention: dict[str, Tensor] = field(default_factory=dict)  # (H, T, T)
    cross_attention: dict[str, Tensor] = field(default_factory=dict)  # (H, T, S)
    positions: dict[str, Tensor] = field(default_factory=dict)  # (T, D)

    @property
    def alignment(self) -> Tensor | None:
        """The mean cross-attention (T, S) over all layers and heads, or None if the model has no cross-attention."""
        if not self.cross_attention:
            return None
        return torch.cat(list(self.cross_attention.values())).mean(dim=0)


@contextmanager
def capturing(network: nn.Module) -> Iterator[CapturedTensors]:
    """Capture the attention weights and position encodings of `network`.

    Run `network` once inside the block, either in one forward pass or incrementally. The yielded object is filled in
    when the block exits.
    """
    captured = CapturedTensors()
    recorder = _Recorder()
    with ExitStack() as hooks:
        for path, module in network.named_modules():
            handle = recorder.register_hook(path, module)
            if handle is not None:
                hooks.enter_context(handle)
        yield captured
    captured.self_attention.update(_concatenate_calls(recorder.self_attention))
    captured.cross_attention.update(_concatenate_calls(recorder.cross_attention))
    if recorder.rotary_encoding is not None:
        captured.positions["rotary"] = recorder.rotary_encoding
    captured.positions.update(_concatenate_calls(recorder.positions))


class _Recorder:
    """Forward hooks that record one tensor for each call of a layer, by layer name."""

    def __init__(self) -> None:
        self.self_attention = defaultdict[str, list[Tensor]](list)
        self.cross_attention = defaultdict[str, list[Tensor]](list)
        self.positions = defaultdict[str, list[Tensor]](list)
        self.rotary_encoding: Tensor | None = None

    def register_hook(self, path: str, module: nn.Module) -> RemovableHandle | None:
        """Register the hook that applies to `module`, if any. `path` is its name in `named_modules`."""
        name = _WRAPPER_NAMES.sub("", path).strip(".")
        kernel = getattr(module, "kernel", None)
        if isinstance(kernel, Kernel):
            calls = self.cross_attention if "cross_attention" in path else self.self_attention
            hook = partial(self._record_kernel, calls, name, getattr(module, "rotary", False))
            return kernel.register_forward_hook(hook, with_kwargs=True)
        if isinstance(module, Alignment):
            return module.register_forward_hook(partial(self._record_alignment, name))
        if isinstance(module, SinusoidalPositions | LearnedPositions):
            return module.register_forward_hook(partial(self._record_positions, name))
        return None

    def _record_kernel(
        self,
        calls: dict[str, list[Tensor]],
        name: str,
        is_rotary: bool,
        kernel: Kernel,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Tensor,
    ) -> None:
        q, k, _, key_mask, causal = bind_kernel_arguments(*args, **kwargs)
        if key_mask is not None:
            key_mask = key_mask[:1]
        weights = kernel.weights(q[:1], k[:1], key_mask, causal)
        calls[name].append(weights[0].detach())
        if is_rotary:  # All layers apply the same rotation, so one rotated vector of ones represents all of them.
            self.rotary_encoding = apply_rotary_embedding(torch.ones_like(k[0, 0]), 0)

    def _record_alignment(self, name: str, module: nn.Module, args: tuple[Any, ...], weights: Tensor) -> None:
        self.cross_attention[name].append(weights[:1].detach())

    def _record_positions(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        x, layout = args
        encoding = module.forward(torch.zeros_like(x), layout)  # Calling `forward` directly bypasses this hook.
        self.positions[name].append(layout.pad(encoding)[0].detach())


def _concatenate_calls(calls: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    """Concatenate the tensors of each layer in `calls` along the query axis.

    Each cached decoding step has one more key than the previous step, so the key axis is padded with zeros.
    """
    concatenated = {}
    for name, tensors in calls.items():
        key_count = tensors[-1].shape[-1]
        padded = [F.pad(tensor, (0, key_count - tensor.shape[-1])) for tensor in tensors]
        concatenated[name] = torch.cat(padded, dim=-2)
    return concatenated

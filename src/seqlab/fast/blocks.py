"""Compilation and activation checkpointing, applied to any model's blocks from outside."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from seqlab.layers.stack import Block


def wrap_blocks(network: nn.Module, *, compile: bool, activation_checkpointing: bool) -> None:
    """Replace the `forward` of each `Block` of `network` in place, so that the state-dict keys stay the same."""
    if not (compile or activation_checkpointing):
        return
    if compile:
        from torch.fx.experimental import _config

        _config.use_duck_shape = False  # Otherwise two sizes that are equal in one batch are compiled as always equal.
    for block in network.modules():
        if not isinstance(block, Block):
            continue
        training_forward: Callable[..., Any] = block.forward
        if compile:
            training_forward = torch.compile(training_forward, dynamic=True)
        if activation_checkpointing:
            training_forward = partial(checkpoint, training_forward, use_reentrant=False)
        block.forward = partial(_dispatch_by_mode, block, training_forward, block.forward)


def _dispatch_by_mode(
    block: Block, training_forward: Callable[..., Any], eval_forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Search uses the original `forward`: its cache changes at every step, and it stores no activations."""
    if block.training:
        return training_forward(*args, **kwargs)
    return eval_forward(*args, **kwargs)

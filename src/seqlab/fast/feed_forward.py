"""ReLU and dropout in fewer passes over a feed-forward network's hidden activations, on a CPU."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.fast.dropout import can_use_byte_mask, sample_keep_mask
from seqlab.layers.dropout import Dropout

Forward = Callable[[Any, Tensor], Tensor]

_STANDARD_SUBMODULES: dict[str, type[nn.Module]] = {
    "expand": nn.Linear,
    "activation": nn.ReLU,
    "dropout": Dropout,
    "contract": nn.Linear,
}


def fuse_relu_and_dropout(reference_forward: Forward) -> Forward:
    """Decorate `FeedForward.forward`, so that it takes the fused path where that gives the same result."""

    @wraps(reference_forward)
    def forward(feed_forward: Any, x: Tensor) -> Tensor:
        rate = getattr(feed_forward.dropout, "rate", 0.0)  # A user's dropout module may have no such attribute.
        if not (
            feed_forward.dropout.training and rate and can_use_byte_mask(x) and _has_standard_submodules(feed_forward)
        ):
            return reference_forward(feed_forward, x)
        # Mask in place, outside autograd: ReLU's gradient is 0 at those units anyway. The factor 1 / (1 - rate) goes
        # into `contract.weight`.
        hidden = feed_forward.expand(x)
        hidden.detach().mul_(sample_keep_mask(hidden, rate))
        return F.linear(
            feed_forward.activation(hidden), feed_forward.contract.weight / (1 - rate), feed_forward.contract.bias
        )

    forward.is_fused = True  # type: ignore[attr-defined]
    return forward


def can_fuse(module: nn.Module) -> bool:
    """Return whether `module` has the decorated `forward`, and would take the fused path in training on a CPU."""
    if not getattr(type(module).forward, "is_fused", False) or not _has_standard_submodules(module):
        return False
    return bool(module.get_submodule("dropout").rate)


def _has_standard_submodules(feed_forward: nn.Module) -> bool:
    """Return false if a submodule is replaced, wrapped or hooked, because the fused path would skip or reorder it."""
    for name, expected_type in _STANDARD_SUBMODULES.items():
        module = getattr(feed_forward, name)
        if type(module) is not expected_type:
            return False
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return False
    return True

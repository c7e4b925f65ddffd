"""Faster dropout on a CPU, with masks from one random byte for each element."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    if can_use_byte_mask(x):
        return x * sample_keep_mask(x, rate).mul_(1 / (1 - rate))
    return F.dropout(x, rate)


def can_use_byte_mask(x: Tensor) -> bool:
    """torch's dropout is faster on a GPU and under the compiler, and a `TorchFunctionMode` must see its call."""
    return x.is_cpu and not torch.compiler.is_compiling() and not torch.overrides.has_torch_function_unary(x)


def sample_keep_mask(x: Tensor, rate: float) -> Tensor:
    """Return a tensor like `x` that is 0 with probability `rate`, and else 1. torch spends four bytes on each element."""
    # Seeding from torch at every call lets resuming and activation checkpointing reproduce the mask.
    rng = np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))
    random_bytes = rng.bit_generator.random_raw(x.numel() // 8 + 1).view(np.uint8)[: x.numel()]
    threshold = int(256 * rate + rng.random())  # Stochastic rounding makes the probability exact.
    return torch.from_numpy((random_bytes >= threshold).view(np.uint8)).view(x.shape).to(x.dtype)

"""Scaled dot-product attention, by the fastest kernel for the device and the shapes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqlab.fast.dropout import dropout

# cuDNN's kernel is left out: it builds a plan for each new shape, and nearly every batch has a new one.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MAX_BATCH_SIZE = 65_535  # Of one call of a fused GPU kernel.
_MAX_UNFUSED_KEYS = 64  # Up to this key count, plain matrix products are faster than the fused kernel on a CPU.
_MAX_NARROW_HEAD_WIDTH = (
    8  # Up to this width the scores are most of the cost, and a CPU is faster with them transposed.
)


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    """The arguments and the result are those of `F.scaled_dot_product_attention`."""
    if q.is_cpu and (dropout_p or k.shape[-2] <= _MAX_UNFUSED_KEYS):  # torch has no fused CPU kernel with dropout.
        return _compute_unfused_attention(q, k, v, mask, dropout_p, causal, scale)
    if len(q) <= _MAX_BATCH_SIZE:
        with sdpa_kernel(_BACKENDS):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, scale=scale)
    outputs = []
    for start in range(0, len(q), _MAX_BATCH_SIZE):
        rows = slice(start, start + _MAX_BATCH_SIZE)
        chunk_mask = mask
        if mask is not None and mask.ndim == 4 and len(mask) > 1:
            chunk_mask = mask[rows]
        outputs.append(compute_attention(q[rows], k[rows], v[rows], chunk_mask, dropout_p, causal, scale))
    return torch.cat(outputs)


def _compute_unfused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    if q.shape[-1] <= _MAX_NARROW_HEAD_WIDTH and mask is None and not causal:
        transposed_weights = (k @ (q * scale).mT).softmax(dim=-2)  # (B, H, S, T)
        return (v.mT @ dropout(transposed_weights, dropout_p)).mT
    scores = q @ k.flatten(0, 1).view_as(k).mT * scale  # If k must be copied, that is cheaper before the transpose.
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = scores.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
        scores = scores + mask
    return dropout(scores.softmax(dim=-1), dropout_p) @ v

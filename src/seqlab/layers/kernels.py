"""The inner step of attention: from queries, keys and values to their weighted mean."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from seqlab.fast.attention import compute_attention
from seqlab.fast.dropout import dropout


class Kernel(nn.Module, ABC):
    """An attention function, such as scaled dot-product attention, without the projections.

    It takes q (B, H, T, d), k and v (B, H, S, d), and key_mask (B, S), which is true at real tokens. With a cache, the
    T queries are the last T of the S positions. If T is 1, the caller passes `causal=False`.
    """

    # Each method that defines the attention, and the faster method that reimplements it.
    fast_path_methods: ClassVar[dict[str, str]] = {"weights": "forward"}
    uses_reference_path: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """Turn the fast path off for a subclass that overrides a defining method but not its faster counterpart."""
        cls.uses_reference_path = False
        for reference_method, fast_method in cls.fast_path_methods.items():
            if _get_mro_index(cls, reference_method) < _get_mro_index(cls, fast_method):
                cls.uses_reference_path = True

    @abstractmethod
    def weights(self, q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        """Return the attention weights (B, H, T, S). They define the kernel, and `seqlab inspect` draws them."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        """(B, H, T, d). Override it to get the same result faster; `seqlab check` compares the two."""
        return self.weights(q, k, key_mask, causal) @ v


def bind_kernel_arguments(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool]:
    """Return the arguments of `Kernel.forward` in order. A hook may receive them as keywords, in any order."""
    return q, k, v, key_mask, causal


def _get_mro_index(cls: type, method_name: str) -> int:
    """Return the index in `cls.__mro__` of the class that defines the method."""
    return next(index for index, ancestor in enumerate(cls.__mro__) if method_name in vars(ancestor))


def visible(q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor | None:
    """Build the attention mask, broadcastable to (B, H, T, S) and true at visible keys. It is None if all are visible."""
    mask = None if key_mask is None else key_mask[:, None, None, :]
    if not causal:
        return mask
    query_count, key_count = q.shape[-2], k.shape[-2]
    causal_mask = torch.ones(query_count, key_count, dtype=torch.bool, device=q.device).tril(key_count - query_count)
    return causal_mask if mask is None else causal_mask & mask


def get_relative_positions(q: Tensor, k: Tensor) -> Tensor:
    """Return each key's position minus each query's, as (T, S)."""
    keys = torch.arange(k.shape[-2], device=k.device)
    return keys - keys[-q.shape[-2] :, None]


class FullAttention(Kernel):
    """softmax(q k' * scale) v, over every key (Vaswani et al. 2017, equation 1)."""

    fast_path_methods: ClassVar[dict[str, str]] = Kernel.fast_path_methods | {"softmax": "attend"}

    def __init__(self, scale: float, dropout: float) -> None:
        super().__init__()
        self.scale = scale
        self.dropout = dropout
        self.position_bias: nn.Module | None = None  # From relative positions (...) to biases (H, ...).

    @property
    def dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def weights(self, q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        return self.softmax(q, k, visible(q, k, key_mask, causal))

    def softmax(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
        """Compute the reference attention weights. Training calls `attend`, unless a subclass overrides this method."""
        scores = q @ k.mT * self.scale
        if self.position_bias is not None:
            scores = scores + self.position_bias(get_relative_positions(q, k)).to(scores.dtype)
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        return scores.softmax(dim=-1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        if self.uses_reference_path:
            return dropout(self.weights(q, k, key_mask, causal), self.dropout_p) @ v
        # The fused kernels' causal mode needs no mask tensor, but cannot be combined with one, and requires T == S.
        if key_mask is None and self.position_bias is None and q.shape[-2] == k.shape[-2]:
            return self.attend(q, k, v, None, causal=causal)
        return self.attend(q, k, v, visible(q, k, key_mask, causal))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Compute `softmax(q, k, mask) @ v` faster. Pass the position `bias` if q and k are blocks of a sequence."""
        if self.position_bias is not None:
            if bias is None:
                bias = self.position_bias(get_relative_positions(q, k))
            additive_mask = bias.to(q.dtype).contiguous()
            if mask is not None:
                additive_mask = torch.where(mask, additive_mask, -math.inf)
            mask = additive_mask
        return compute_attention(q, k, v, mask, self.dropout_p, causal, self.scale)

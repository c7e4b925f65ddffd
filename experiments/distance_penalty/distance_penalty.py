"""Self-attention with a linear penalty on the distance between query and key, whose slope each head learns.

Press et al. 2022 (ALiBi) use fixed slopes. Here, those are the initial values.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqlab.layers.dropout import Dropout
from seqlab.layers.kernels import Kernel, visible
from seqlab.models.transformer import Transformer


class PenalisedAttention(Kernel):
    def __init__(self, heads: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.scale = scale
        self.dropout = Dropout(dropout)
        self.log_slopes = nn.Parameter(-math.log(256) * torch.arange(1, heads + 1) / heads)

    def weights(self, q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        key_positions = torch.arange(k.shape[-2], device=k.device)
        query_positions = key_positions[-q.shape[-2] :]  # With a cache, the single query has the last key's position.
        distances = (query_positions[:, None] - key_positions).abs()
        scores = q @ k.mT * self.scale - self.log_slopes.exp()[:, None, None] * distances
        mask = visible(q, k, key_mask, causal)
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        return self.dropout(scores.softmax(dim=-1))


@dataclass(frozen=True, kw_only=True)
class DistancePenalty(Transformer):
    def kernel(self) -> Kernel:
        return PenalisedAttention(self.heads, self.scale, self.attention_dropout)

"""How a recurrent decoder scores a query against each source state."""

import math
from typing import Literal

import torch
from torch import Tensor, nn


class Alignment(nn.Module):
    """Dot-product scores (Luong et al. 2015), scaled by 1/sqrt(D). Subclasses change the score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = width**-0.5

    def project_keys(self, states: Tensor) -> Tensor:
        """Compute the part of the score that depends only on the source, once for all steps."""
        return states

    def compute_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries @ keys.mT * self.scale

    def forward(self, queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
        """queries (B, K, D), keys (B, S, D), mask (B, S) -> weights (B, K, S)"""
        scores = self.compute_scores(queries, keys)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], -math.inf)
        return scores.softmax(dim=-1)


class BilinearAlignment(Alignment):
    """s' W h, the "general" score of Luong et al. 2015."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.key = nn.Linear(width, width, bias=False)

    def project_keys(self, states: Tensor) -> Tensor:
        return self.key(states)


class AdditiveAlignment(BilinearAlignment):
    """v' tanh(W s + U h), from Bahdanau et al. 2015."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.query = nn.Linear(width, width)
        self.direction = nn.Parameter(torch.randn(width) * self.scale)

    def compute_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (self.query(queries)[:, :, None] + keys[:, None]).tanh_() @ self.direction


class HardAlignment(Alignment):
    """Xu et al. 2015: one source state, sampled by its soft weight in training, and otherwise the argmax.

    The gradient goes straight through to the soft weights (Bengio et al. 2013).
    """

    def __init__(self, width: int, soft: Alignment) -> None:
        super().__init__(width)
        self.soft = soft

    def project_keys(self, states: Tensor) -> Tensor:
        return self.soft.project_keys(states)

    def forward(self, queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
        weights = self.soft.forward(queries, keys, mask)  # This skips the hooks, so pictures show the hard choice.
        probabilities = weights.detach()
        if self.training:  # The Gumbel-max trick, without its logarithms.
            probabilities = probabilities / torch.empty_like(probabilities, dtype=torch.float32).exponential_().clamp(
                min=1e-20
            )
        one_hot = torch.zeros_like(weights).scatter(-1, probabilities.argmax(dim=-1, keepdim=True), 1.0)
        return one_hot + (weights - weights.detach())


Scoring = Literal["additive", "dot", "bilinear"]
ALIGNMENTS = {"additive": AdditiveAlignment, "dot": Alignment, "bilinear": BilinearAlignment}

"""One linear map from a column's history to its future, shared by all columns.

The model is that of Zeng et al. 2023, "Are Transformers Effective for Time Series Forecasting?". Departures:
each window's mean is subtracted from the input and added to the output, and the map is the exact least-squares solution.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from seqlab.models.base import Forecaster, WindowShape

_RIDGE = 1e-9  # Centred windows sum to zero, so the equations are singular without it.


class LeastSquares(nn.Module):
    def __init__(self, lookback: int, horizon: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(horizon, lookback), requires_grad=False)

    def forward(self, history: Tensor) -> Tensor:
        mean = history.mean(dim=1, keepdim=True)
        return self.weight @ (history - mean) + mean

    def solve(self, batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Accumulate and solve the normal equations. Each of `batches` has the history, the future and its mask."""
        horizon, lookback = self.weight.shape
        gram = torch.zeros(lookback, lookback, dtype=torch.float64)
        moments = torch.zeros(horizon, lookback, dtype=torch.float64)
        # By step of the horizon: the part of `gram` from the windows in which that step is missing.
        missing_grams: dict[int, Tensor] = defaultdict(lambda: torch.zeros_like(gram))
        for batch in batches:
            history, future, observed = (rearrange(part, "b t c -> (b c) t") for part in batch)
            mean = history.double().mean(dim=1, keepdim=True)
            inputs = history - mean
            targets = (future - mean) * observed
            gram += inputs.T @ inputs
            moments += targets.T @ inputs
            for step in (~observed).any(dim=0).nonzero().flatten().tolist():
                rows = inputs[~observed[:, step]]
                missing_grams[step] += rows.T @ rows
        gram += _RIDGE * (1 + gram.diagonal().mean()) * torch.eye(lookback)
        self.weight.copy_(torch.linalg.solve(gram, moments.T).T)
        for step, missing_gram in missing_grams.items():
            self.weight[step] = torch.linalg.solve(gram - missing_gram, moments[step])


@dataclass(frozen=True, kw_only=True)
class Linear(Forecaster):
    is_trainable = False

    def network(self, shape: WindowShape) -> nn.Module:
        return LeastSquares(shape.lookback, shape.horizon)

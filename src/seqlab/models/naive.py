"""The two naive baselines of forecasting."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqlab.models.base import Forecaster, WindowShape


class RepeatLast(nn.Module):
    """Tiles the last `period` steps of the history over `horizon` steps."""

    def __init__(self, period: int, horizon: int) -> None:
        super().__init__()
        self.period = period
        self.horizon = horizon

    def forward(self, history: Tensor) -> Tensor:
        indices = torch.arange(self.horizon, device=history.device) % self.period - self.period
        return history[:, indices]


@dataclass(frozen=True, kw_only=True)
class LastValue(Forecaster):
    """Every future step equals the last one seen."""

    is_trainable = False

    def network(self, shape: WindowShape) -> nn.Module:
        return RepeatLast(1, shape.horizon)


@dataclass(frozen=True, kw_only=True)
class Seasonal(Forecaster):
    """Every future step equals the one a whole number of seasons before it."""

    is_trainable = False

    def network(self, shape: WindowShape) -> nn.Module:
        return RepeatLast(shape.season, shape.horizon)

"""The least-squares map of `linear`, and a small network that learns to correct it.

A linear path beside the network is from Lai et al. 2018 (LSTNet). Departures: that path is solved exactly before
training and then stays fixed, and the network is an MLP over one column's window. Its input has an embedding of the
column and keeps the window's scale, but not its mean, which a trend can take outside the training range.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.bounds import Count, Rate
from seqlab.layers.dropout import Dropout
from seqlab.layers.stack import Block
from seqlab.models.base import Forecaster, WindowShape
from seqlab.models.linear import LeastSquares


class HiddenLayer(Block):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.linear(F.gelu(x)))


class CorrectedLeastSquares(nn.Module):
    def __init__(self, shape: WindowShape, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.least_squares = LeastSquares(shape.lookback, shape.horizon)
        self.embed = nn.Linear(shape.lookback, width)
        self.columns = nn.Parameter(torch.randn(shape.targets, width) / 2)  # An embedding of each column.
        self.hidden = nn.Sequential(*(HiddenLayer(width, dropout) for _ in range(layers)), nn.GELU(), Dropout(dropout))
        self.head = nn.Linear(width, shape.horizon)
        for parameter in self.head.parameters():  # Training starts from the least-squares forecast.
            nn.init.zeros_(parameter)

    def forward(self, history: Tensor) -> Tensor:
        centred = (history - history.mean(dim=1, keepdim=True)).mT  # (B, targets, lookback)
        correction = self.head(self.hidden(self.embed(centred) + self.columns)).mT  # (B, horizon, targets)
        return self.least_squares(history) + correction

    def solve(self, batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        self.least_squares.solve(batches)


@dataclass(frozen=True, kw_only=True)
class LinearMLP(Forecaster):
    width: Count
    layers: Count
    dropout: Rate

    takes_raw_windows = True

    def network(self, shape: WindowShape) -> nn.Module:
        return CorrectedLeastSquares(shape, self.width, self.layers, self.dropout)

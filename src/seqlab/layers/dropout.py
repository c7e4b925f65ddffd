"""Dropout (Srivastava et al. 2014). It does what `nn.Dropout` does, and is faster on a CPU."""

from torch import Tensor, nn

from seqlab.fast.dropout import dropout


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate) if self.training else x

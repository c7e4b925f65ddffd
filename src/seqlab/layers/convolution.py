"""Convolution over time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.cache import Cache
from seqlab.layout import Layout


class Convolution(nn.Module):
    """A linear map of `size` steps, `dilation` apart: centred on each step or, if causal, ending at it.

    It is one matrix applied to the real tokens, so it wastes no work on padding, and Muon can train it.
    """

    def __init__(self, width: int, output_width: int, size: int, dilation: int = 1, *, causal: bool) -> None:
        super().__init__()
        self.size = size
        self.dilation = dilation
        self.total_padding = (size - 1) * dilation
        self.left_padding = self.total_padding if causal else size // 2 * dilation
        self.mix = nn.Linear(size * width, output_width)

    def forward(self, x: Tensor, layout: Layout, cache: Cache | None = None) -> Tensor:
        x = layout.pad(x)
        if cache is not None and self in cache.states:
            x = torch.cat([*cache.states[self], x], dim=1)
        else:
            x = F.pad(x, (0, 0, self.left_padding, self.total_padding - self.left_padding))  # (B, T + total_padding, D)
        if cache is not None:
            cache.states[self] = (x[:, layout.padded_length :],)
        taps = [x.narrow(1, tap * self.dilation, layout.padded_length) for tap in range(self.size)]
        return self.mix(layout.unpad(torch.cat(taps, dim=-1)))

"""Swin: Liu et al. 2021, "Swin Transformer: Hierarchical Vision Transformer using Shifted Windows".

Each patch attends within a small window, so the cost is linear and not quadratic in the image's area. Every second
block shifts the windows, which connects neighbouring ones. Between stages, 2 × 2 patches merge into one.

Departures: it is a hundredth of Swin-T's size, with three stages, windows of 4 and patches of 2; it has no stochastic
depth; and where the windows do not divide the grid, the padding is masked.
"""

import math
from dataclasses import dataclass

import torch
from einops import rearrange
from einops.layers.torch import Reduce
from torch import Tensor, nn

from seqlab import SeqlabError
from seqlab.bounds import Count
from seqlab.layers.stack import Block
from seqlab.models.base import Standalone
from seqlab.models.transformer import FeedForward

from common.layers import pad_to_multiple, pixel_unshuffle


class WindowAttention(nn.Module):
    """Self-attention within windows of T = `window_size`² patches, which are moved down and right by `shift`."""

    def __init__(self, width: int, heads: int, window_size: int, shift: int) -> None:
        super().__init__()
        self.heads = heads
        self.window_size = window_size
        self.shift = shift
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

        # Relative position bias: a term in each head's scores for each offset between two patches of a window.
        offset_count = 2 * window_size - 1  # Along one axis.
        self.bias = nn.Embedding(offset_count**2, heads)
        nn.init.normal_(self.bias.weight, std=0.02)
        rows, columns = torch.cartesian_prod(torch.arange(window_size), torch.arange(window_size)).T
        row_offsets = rows[:, None] - rows + window_size - 1
        column_offsets = columns[:, None] - columns + window_size - 1
        self.register_buffer("bias_indices", row_offsets * offset_count + column_offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        shift = self.shift
        if max(height, width) <= self.window_size:  # A single window has no neighbour to connect to.
            shift = 0
        windows = self.partition_windows(x, shift)
        q, k, v = rearrange(self.query_key_value(windows), "b n t (x h d) -> x b n h t d", x=3, h=self.heads)
        mask = self.build_attention_mask(height, width, shift)
        bias = self.bias(self.bias_indices).permute(2, 0, 1).masked_fill(~mask, -math.inf)
        weights = (q @ k.mT * q.shape[-1] ** -0.5 + bias.to(q.dtype)).softmax(dim=-1)  # (B, windows, heads, T, T)
        window_rows = math.ceil(height / self.window_size)
        attended = rearrange(weights @ v, "b (r c) h (i j) d -> b (r i) (c j) (h d)", r=window_rows, i=self.window_size)
        return self.output(attended.roll((shift, shift), (1, 2))[:, :height, :width])

    def partition_windows(self, x: Tensor, shift: int) -> Tensor:
        """Pad `x` (B, H, W, D), roll it back by `shift`, and split it into (B, windows, T, D).

        The cyclic shift merges the partial windows at opposite edges, so it adds no windows.
        """
        x = pad_to_multiple(x, self.window_size).roll((-shift, -shift), (1, 2))
        return rearrange(x, "b (r i) (c j) d -> b (r c) (i j) d", i=self.window_size, j=self.window_size)

    def build_attention_mask(self, height: int, width: int, shift: int) -> Tensor:
        """Return a (windows, 1, T, T) mask that is true for two patches that were in one window before the roll."""
        device = self.bias_indices.device
        window_rows = (torch.arange(height, device=device) - shift) // self.window_size + 1
        window_columns = (torch.arange(width, device=device) - shift) // self.window_size + 1
        # The IDs are positive and padding gets 0, so padding attends only to padding.
        window_ids = 1 + window_rows[:, None] * (width + 1) + window_columns
        window_ids = self.partition_windows(window_ids[None, :, :, None], shift)[0]  # (windows, T, 1)
        return (window_ids == window_ids.mT)[:, None]


class SwinBlock(Block):
    def __init__(self, width: int, heads: int, window_size: int, shift: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), WindowAttention(width, heads, window_size, shift))
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), FeedForward(width, 4 * width, "gelu", 0.0, bias=True))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class PatchMerging(Block):
    """Halves the resolution, and doubles the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.project(pixel_unshuffle(pad_to_multiple(x, 2)))


@dataclass(frozen=True, kw_only=True)
class Swin(Standalone):
    depths: list[Count]
    heads: Count
    window: Count
    shift: bool

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise SeqlabError(f"model.width={self.width} must be a multiple of model.heads={self.heads}.")

    def network(self, channels: int) -> nn.Module:
        layers = [nn.Linear(channels, self.width), nn.LayerNorm(self.width)]
        for stage, depth in enumerate(self.depths):
            width = self.width * 2**stage
            heads = self.heads * 2**stage
            if stage > 0:
                layers.append(PatchMerging(width // 2))
            for block_index in range(depth):
                is_shifted = self.shift and block_index % 2 == 1
                shift = self.window // 2 if is_shifted else 0
                layers.append(SwinBlock(width, heads, self.window, shift))
        return nn.Sequential(*layers, nn.LayerNorm(self.output_width), Reduce("b h w d -> b d", "mean"))

    def example_input(self, count: int) -> Tensor:
        return torch.randn(count, 9, 6, 4)

    @property
    def output_width(self) -> int:
        return self.width * 2 ** (len(self.depths) - 1)

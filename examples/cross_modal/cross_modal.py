"""Cross-modal attention: the queries come from the thermal image, and the keys and values from the visible one.

Local attention compares each thermal position with every visible position nearby (Vaswani et al. 2021, HaloNet).
Deformable attention predicts a few sampling points and their weights (Zhu et al. 2021, Deformable DETR).

Departures: both work at one scale, with one head; a query attends to a window centred on itself, and not to its whole
block's halo; and the deformable offsets are predicted from both sensors, as in Wang et al. 2019 (EDVR), because the
thermal image alone does not determine the other's displacement.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from seqlab.bounds import Count
from seqlab.layers.stack import Block

from common.layers import (
    Conv,
    ConvBlock,
    build_conv_blocks,
    pad_to_multiple,
    pixel_shuffle,
    pixel_unshuffle,
    to_channels_first,
)
from common.restoration import Restorer

BLOCK_SIZE = 8  # Local attention gathers one set of keys for each BLOCK_SIZE × BLOCK_SIZE block of queries.


def build_mixer(width: int) -> nn.Sequential:
    """Return the layers that map both sensors' concatenated features to `width` features."""
    return nn.Sequential(Conv(2 * width, width), nn.ReLU(), nn.Linear(width, width))


class Concatenation(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = build_mixer(width)

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        return self.mix(torch.cat([thermal, visible], dim=-1))


class LocalAttention(Block):
    """Each query attends to the keys at most `reach` rows and columns away, with a learned relative position bias."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        window_size = 2 * reach + 1
        self.reach = reach
        self.query = Conv(width, width)
        self.output = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.bias = nn.Parameter(torch.zeros(window_size**2))

        query_range = torch.arange(BLOCK_SIZE)
        key_range = torch.arange(-reach, BLOCK_SIZE + reach)
        query_positions = torch.cartesian_prod(query_range, query_range)
        key_positions = torch.cartesian_prod(key_range, key_range)
        row_offsets, column_offsets = (key_positions - query_positions[:, None]).unbind(-1)  # (queries, keys)
        window_mask = torch.maximum(row_offsets.abs(), column_offsets.abs()) <= reach
        bias_indices = (row_offsets + reach) * window_size + column_offsets + reach
        self.register_buffer("window_mask", window_mask, persistent=False)
        self.register_buffer("bias_indices", bias_indices.masked_fill(~window_mask, 0), persistent=False)

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        _, height, width, _ = thermal.shape
        queries = pad_to_multiple(self.query(thermal), BLOCK_SIZE)
        q = rearrange(queries, "b (y i) (x j) d -> b y x (i j) d", i=BLOCK_SIZE, j=BLOCK_SIZE)

        # Each block gets a halo of `reach` positions. Outside the image, keys and values are zero.
        keys_values = pad_to_multiple(self.key_value(visible), BLOCK_SIZE)
        keys_values = F.pad(keys_values, (0, 0, self.reach, self.reach, self.reach, self.reach))
        size_with_halo = BLOCK_SIZE + 2 * self.reach
        blocks = keys_values.unfold(1, size_with_halo, BLOCK_SIZE).unfold(2, size_with_halo, BLOCK_SIZE)
        k, v = rearrange(blocks, "b y x (n d) i j -> n b y x (i j) d", n=2)

        bias = self.bias[self.bias_indices].masked_fill(~self.window_mask, -math.inf).to(q.dtype)
        weights = (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(dim=-1)
        attended = rearrange(weights @ v, "b y x (i j) d -> b (y i) (x j) d", i=BLOCK_SIZE)
        return self.output(attended[:, :height, :width])


class DeformableAttention(Block):
    """Each query predicts `point_count` sampling points, and takes a weighted sum of the values interpolated there."""

    def __init__(self, width: int, point_count: int) -> None:
        super().__init__()
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)
        self.query = nn.Sequential(build_mixer(width), nn.Linear(width, 3 * point_count))
        angles = 2 * math.pi * torch.arange(point_count) / point_count  # The points start on the unit circle.
        self.register_buffer("base_offsets", torch.stack([angles.cos(), angles.sin()], dim=-1), persistent=False)

    def predict_sampling_points(self, thermal: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, H, W, K, 2) offsets, as (column, row), and their (B, H, W, K) weights."""
        predicted = self.query(torch.cat([thermal, visible], dim=-1))
        predicted = predicted.type_as(self.base_offsets).unflatten(-1, (-1, 3))
        return self.base_offsets + predicted[..., :2], predicted[..., 2].softmax(dim=-1)

    def forward(self, thermal: Tensor, visible: Tensor) -> Tensor:
        _, height, width, _ = thermal.shape
        offsets, weights = self.predict_sampling_points(thermal, visible)
        columns = (torch.arange(width, device=offsets.device)[:, None] + 0.5 + offsets[..., 0]) / width
        rows = (torch.arange(height, device=offsets.device)[:, None, None] + 0.5 + offsets[..., 1]) / height
        grid = rearrange(2 * torch.stack([columns, rows], dim=-1) - 1, "b y x k c -> b k (y x) c")
        values = to_channels_first(self.value(visible)).type_as(grid)
        sampled = F.grid_sample(values, grid, align_corners=False)  # (B, D, K, H * W)
        attended = (sampled * rearrange(weights, "b y x k -> b 1 k (y x)")).sum(dim=2)
        return self.output(rearrange(attended, "b d (y x) -> b y x d", y=height))


class Sharpener(nn.Module):
    """Guided super-resolution on 2 × 2 blocks of pixels. With no `fusion`, it ignores the visible image.

    Input channel 0 is the upsampled thermal image, and the other channels are the visible one.
    """

    def __init__(self, width: int, block_count: int, channels: int, fusion: nn.Module | None) -> None:
        super().__init__()
        self.thermal = nn.Sequential(Conv(4, width), ConvBlock(width))
        self.fusion = fusion
        if fusion is not None:
            self.visible = nn.Sequential(Conv(4 * (channels - 1), width), ConvBlock(width))
        self.decoder = nn.Sequential(*build_conv_blocks(width, block_count), Conv(width, 4))

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        x = pad_to_multiple(x, 2, "replicate")
        features = self.thermal(pixel_unshuffle(x[..., :1]))
        if self.fusion is not None:
            visible_features = self.visible(pixel_unshuffle(x[..., 1:]))
            features = features + self.fusion(features, visible_features)
        return pixel_shuffle(self.decoder(features))[:, :height, :width]


@dataclass(frozen=True, kw_only=True)
class CrossModal(Restorer):
    blocks: Count
    fusion: Literal["concatenation", "attention", "deformable", "none"]
    reach: Count
    points: Count

    def network(self, channels: int) -> nn.Module:
        return Sharpener(self.width, self.blocks, channels, self.build_fusion_layer())

    def build_fusion_layer(self) -> nn.Module | None:
        match self.fusion:
            case "concatenation":
                return Concatenation(self.width)
            case "attention":
                return LocalAttention(self.width, self.reach)
            case "deformable":
                return DeformableAttention(self.width, self.points)
            case "none":
                return None

    def example_input(self, count: int) -> Tensor:
        return torch.randn(count, 19, 12, 2)

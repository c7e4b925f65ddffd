"""Layers for channels-last images, (B, H, W, C), in which a 1 × 1 convolution is an `nn.Linear`."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from seqlab.layers.stack import Block


def to_channels_first(x: Tensor) -> Tensor:
    """(..., H, W, C) -> (..., C, H, W)"""
    return x.movedim(-1, -3)


def to_channels_last(x: Tensor) -> Tensor:
    """(..., C, H, W) -> (..., H, W, C)"""
    return x.movedim(-3, -1)


class Conv(nn.Linear):
    """A 3 × 3 convolution. Its weight is stored as a matrix, so that Muon trains it like the attention weights."""

    def __init__(self, width: int, output_width: int) -> None:
        super().__init__(9 * width, output_width)

    def forward(self, x: Tensor) -> Tensor:
        kernel = to_channels_first(self.weight.view(self.out_features, 3, 3, -1))
        return to_channels_last(F.conv2d(to_channels_first(x), kernel, self.bias, padding=1))


class ConvBlock(Block):
    """A residual block of two convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(Conv(width, width), nn.ReLU(), Conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def build_conv_blocks(width: int, block_count: int) -> list[ConvBlock]:
    return [ConvBlock(width) for _ in range(block_count)]


def pad_to_multiple(x: Tensor, multiple: int, mode: str = "constant") -> Tensor:
    """Pad `x` at the bottom and on the right, so that `multiple` divides its height and width. `mode` is F.pad's."""
    _, height, width, _ = x.shape
    padding = (0, -width % multiple, 0, -height % multiple)
    if not any(padding):
        return x
    return to_channels_last(F.pad(to_channels_first(x), padding, mode))


def pixel_unshuffle(x: Tensor) -> Tensor:
    """(B, H, W, C) -> (B, H / 2, W / 2, 4C): each 2 × 2 block of pixels becomes the channels of one pixel."""
    return rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=2, j=2)


def pixel_shuffle(x: Tensor) -> Tensor:
    """(B, H, W, 4C) -> (B, 2H, 2W, C), the inverse of `pixel_unshuffle`."""
    return rearrange(x, "b h w (i j c) -> b (h i) (w j) c", i=2, j=2)

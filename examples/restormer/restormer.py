"""Restormer: Zamir et al. 2022, "Efficient Transformer for High-Resolution Image Restoration".

Its attention compares channels and not pixels, so the cost is linear in the image's area. Depthwise convolutions supply
the local context, and a U-Net works at several scales.

Departures: it is a hundredth of the paper's size, with three levels and no refinement stage; the first level works on
2 × 2 blocks of pixels, as FFDNet does; skip connections are merged by 1 × 1 convolutions with a residual connection;
the feed-forward network expands by 2 and not 2.66; the norms have biases; and it trains on the squared error, on crops
of one size.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from seqlab import SeqlabError
from seqlab.bounds import Count
from seqlab.layers.stack import Block

from common.layers import (
    Conv,
    build_conv_blocks,
    pad_to_multiple,
    pixel_shuffle,
    pixel_unshuffle,
    to_channels_first,
    to_channels_last,
)
from common.restoration import Restorer

WINDOW_SIZE = 8  # Of spatial attention.


class SeparableConv(nn.Module):
    """A 1 × 1 convolution, and then a depthwise 3 × 3 one."""

    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.pointwise = nn.Linear(width, output_width, bias=False)
        self.depthwise = nn.Conv2d(output_width, output_width, 3, padding=1, groups=output_width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return to_channels_last(self.depthwise(to_channels_first(self.pointwise(x))))


class Attention(nn.Module):
    """The projections that channel attention and spatial attention have in common."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = SeparableConv(width, 3 * width)
        self.output = nn.Linear(width, width, bias=False)


def compute_channel_norms(x: Tensor) -> Tensor:
    """Return each channel's L2 norm over the pixels, in float32: (B, heads, pixels, d) -> (B, heads, 1, d)."""
    return (x.square().sum(dim=2, keepdim=True).float() + 1e-6).sqrt()


class ChannelAttention(Attention):
    """The paper's MDTA. Each channel is a token, and its pixels are its features."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.temperature = nn.Parameter(torch.ones(heads))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.query_key_value(x), "b y x (n h d) -> n b h (y x) d", n=3, h=self.heads)
        # Dividing the products by the norms is cheaper than normalising each channel first.
        query_norms = compute_channel_norms(q)
        key_norms = compute_channel_norms(k)
        cosines = q.mT @ k / (query_norms.mT * key_norms)  # (B, heads, d, d)
        weights = (cosines * self.temperature[:, None, None]).softmax(dim=-1).to(v.dtype)
        return self.output(rearrange(v @ weights.mT, "b h (y x) d -> b y x (h d)", y=x.shape[1]))


class SpatialAttention(Attention):
    """Standard attention between pixels, within windows, because global attention would cost too much."""

    def forward(self, x: Tensor) -> Tensor:
        batch_size, height, width, _ = x.shape
        sizes = {"i": WINDOW_SIZE, "j": WINDOW_SIZE, "h": self.heads}
        projections = pad_to_multiple(self.query_key_value(x), WINDOW_SIZE)
        q, k, v = rearrange(projections, "b (y i) (x j) (n h d) -> n (b y x) h (i j) d", n=3, **sizes)
        is_in_image = pad_to_multiple(torch.ones_like(x[..., :1]), WINDOW_SIZE) > 0
        key_mask = rearrange(is_in_image, "b (y i) (x j) 1 -> (b y x) 1 1 (i j)", i=WINDOW_SIZE, j=WINDOW_SIZE)
        attended = F.scaled_dot_product_attention(q, k, v, key_mask)
        window_rows = projections.shape[1] // WINDOW_SIZE
        attended = rearrange(attended, "(b y x) h (i j) d -> b (y i) (x j) (h d)", b=batch_size, y=window_rows, **sizes)
        return self.output(attended[:, :height, :width])


class GatedFeedForward(nn.Module):
    """The paper's GDFN."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = SeparableConv(width, 2 * width)
        self.value = SeparableConv(width, 2 * width)
        self.contract = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(F.gelu(self.gate(x)) * self.value(x))


class RestormerBlock(Block):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), attention)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), GatedFeedForward(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class UNetLevel(nn.Module):
    """One level of the U-Net. `coarser` holds all the levels of lower resolution."""

    def __init__(self, width: int, encoder: nn.Module, coarser: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.coarser = coarser
        self.decoder = decoder
        self.down = nn.Linear(4 * width, 2 * width, bias=False)
        self.up = nn.Linear(2 * width, 4 * width, bias=False)
        self.join = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encoder(x)
        downsampled = self.down(pixel_unshuffle(x))
        upsampled = pixel_shuffle(self.up(self.coarser(downsampled)))
        return self.decoder(x + self.join(torch.cat([x, upsampled], dim=-1)))


class Denoiser(nn.Module):
    """Applies `body` to 2 × 2 blocks of pixels, after padding the image's sides to a multiple of `size_multiple`."""

    def __init__(self, channels: int, width: int, body: nn.Module, size_multiple: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(Conv(4 * channels, width), body, Conv(width, 4))
        self.size_multiple = size_multiple

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        x = pixel_unshuffle(pad_to_multiple(x, self.size_multiple, "replicate"))
        return pixel_shuffle(self.layers(x))[:, :height, :width]


@dataclass(frozen=True, kw_only=True)
class GreyRestorer(Restorer):
    """A restorer of images with one channel."""

    def example_input(self, count: int) -> Tensor:
        return torch.randn(count, 13, 10, 1)


@dataclass(frozen=True, kw_only=True)
class PlainCNN(GreyRestorer):
    """A baseline of residual 3 × 3 convolutions at one scale, with the same first and last layer as Restormer."""

    blocks: Count

    def network(self, channels: int) -> nn.Module:
        body = nn.Sequential(*build_conv_blocks(self.width, self.blocks))
        return Denoiser(channels, self.width, body, size_multiple=2)


@dataclass(frozen=True, kw_only=True)
class Restormer(GreyRestorer):
    depths: list[Count]
    heads: Count
    attention: Literal["channel", "spatial"]

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise SeqlabError(f"model.width={self.width} must be a multiple of model.heads={self.heads}.")

    def network(self, channels: int) -> nn.Module:
        return Denoiser(channels, self.width, self.build_unet(0), size_multiple=2 ** len(self.depths))

    def build_unet(self, level: int) -> nn.Module:
        """Build the U-Net from `level` down to the lowest resolution."""
        encoder = self.build_blocks(level)
        if level == len(self.depths) - 1:
            return encoder
        coarser = self.build_unet(level + 1)
        decoder = self.build_blocks(level)
        return UNetLevel(self.width * 2**level, encoder, coarser, decoder)

    def build_blocks(self, level: int) -> nn.Module:
        width = self.width * 2**level
        heads = self.heads * 2**level
        attention_class = ChannelAttention if self.attention == "channel" else SpatialAttention
        blocks = nn.Sequential()
        for _ in range(self.depths[level]):
            blocks.append(RestormerBlock(width, attention_class(width, heads)))
        return blocks

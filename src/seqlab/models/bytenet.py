"""ByteNet: Kalchbrenner et al. 2016, "Neural Machine Translation in Linear Time".

Dilated convolutions and no attention: the decoder reads the encoder's output at the same step, and reads zeros
past its end (dynamic unfolding). Departures: the paper pads the source to `stretch` times its length, and here the
encoder's output is stretched to that length instead; the two inputs of the decoder are mixed by a linear map;
and translation reads subwords, not characters.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Len
from torch import Tensor, nn

from seqlab.bounds import Count, Positive, Rate
from seqlab.cache import Cache, Tensors
from seqlab.layers.convolution import Convolution
from seqlab.layers.dropout import Dropout
from seqlab.layers.stack import Block, Stack
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Generative, Memory, StackEncoder


def _build_norm_and_relu(width: int) -> list[nn.Module]:
    return [nn.LayerNorm(width), nn.ReLU()]


class ResidualBlock(Block):
    """The block of figure 3, left: it halves the width, applies a dilated convolution and restores the width."""

    def __init__(self, width: int, size: int, dilation: int, dropout: float, *, causal: bool) -> None:
        super().__init__()
        hidden_width = max(2, width // 2)
        self.narrow = nn.Sequential(
            *_build_norm_and_relu(width), nn.Linear(width, hidden_width), *_build_norm_and_relu(hidden_width)
        )
        self.convolution = Convolution(hidden_width, hidden_width, size, dilation, causal=causal)
        self.widen = nn.Sequential(
            *_build_norm_and_relu(hidden_width), nn.Linear(hidden_width, width), Dropout(dropout)
        )

    def forward(self, x: Tensor, layout: Layout, memory: None = None, cache: Cache | None = None) -> Tensor:
        return x + self.widen(self.convolution(self.narrow(x), layout, cache))


class UnfoldingDecoder(nn.Module):
    def __init__(self, stack: Stack, width: int, stretch: float) -> None:
        super().__init__()
        self.stack = stack
        self.stretch = stretch
        self.join = nn.Linear(2 * width, width)

    def forward(self, y: Tensor, layout: Layout, memory: Memory, cache: Cache | None) -> Tensor:
        def pad_source_states() -> Tensors:
            return (F.pad(memory.layout.pad(memory.states), (0, 0, 0, 1)),)  # (B, S + 1, D)

        (states,) = pad_source_states() if cache is None else cache.constant(self, pad_source_states)
        beam_size = layout.count // len(states)
        source_indices = layout.repeat(torch.arange(layout.count, device=y.device) // beam_size)  # (N,)
        source_positions = (layout.positions / self.stretch).long().clamp(max=memory.layout.padded_length)  # (N,)
        aligned = states.flatten(0, 1).index_select(0, source_indices * states.shape[1] + source_positions)  # (N, D)
        return self.stack(self.join(torch.cat([y, aligned], dim=-1)), layout, None, cache)


@dataclass(frozen=True, kw_only=True)
class ByteNet(Architecture, Generative):
    layers: Count
    kernel_size: Count
    dilations: Annotated[list[Count], Len(1)]
    stretch: Positive
    dropout: Rate

    def encoder(self) -> nn.Module:
        return StackEncoder(self.stack(causal=False))

    def decoder(self) -> nn.Module:
        return UnfoldingDecoder(self.decoder_only(), self.width, self.stretch)

    def decoder_only(self) -> Stack:
        return self.stack(causal=True)

    def stack(self, *, causal: bool) -> Stack:
        blocks: list[Block] = []
        for depth in range(self.layers):
            dilation = self.dilations[depth % len(self.dilations)]
            blocks.append(ResidualBlock(self.width, self.kernel_size, dilation, self.dropout, causal=causal))
        return Stack(None, self.dropout, blocks, nn.LayerNorm(self.width))

"""ConvS2S: Gehring et al. 2017, "Convolutional Sequence to Sequence Learning".

Gated convolutions on both sides, and attention in every decoder layer. Alone, the decoder is the language model
of Dauphin et al. 2017. Departures: a layer norm before each branch replaces weight normalisation and the
paper's scaling of sums and gradients; scores are divided by sqrt(D); and embeddings are as wide as the layers.
"""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.bounds import Count, Rate
from seqlab.cache import Cache, Tensors
from seqlab.layers.alignment import Alignment
from seqlab.layers.convolution import Convolution
from seqlab.layers.stack import Block, Stack
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Generative, Memory, PositionalNetwork
from seqlab.models.transformer import Residual


class GatedConvolution(Convolution):
    def forward(self, x: Tensor, layout: Layout, cache: Cache | None = None) -> Tensor:
        return F.glu(super().forward(x, layout, cache))


class MultiStepAttention(nn.Module):
    """Section 3.3: the query also holds the previous token, and the values hold the source's embeddings."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.alignment = Alignment(width)

    def forward(self, y: Tensor, layout: Layout, embedded: Tensor, memory: Memory, cache: Cache | None) -> Tensor:
        def compute_keys_and_values() -> Tensors:
            assert memory.embedded is not None
            return memory.layout.pad(memory.states), memory.layout.pad(memory.states + memory.embedded)

        keys, values = compute_keys_and_values() if cache is None else cache.constant(self, compute_keys_and_values)
        queries = layout.pad(self.query(y) + embedded).view(len(keys), -1, y.shape[-1])  # (B, K * T, D)
        context = self.alignment(queries, keys, memory.layout.mask) @ values
        return self.output(layout.unpad(context.view(layout.count, layout.padded_length, -1)))


class Layer(Block):
    def __init__(self, convolution: Residual, attention: Residual | None) -> None:
        super().__init__()
        self.convolution = convolution
        self.attention = attention

    def forward(
        self, x: Tensor, layout: Layout, embedded: Tensor, memory: Memory | None, cache: Cache | None
    ) -> Tensor:
        x = self.convolution(x, layout, cache)
        return x if self.attention is None else self.attention(x, layout, embedded, memory, cache)


class PositionalStack(nn.Module):
    def __init__(self, positions: nn.Module | None, stack: Stack) -> None:
        super().__init__()
        self.positions = positions
        self.stack = stack

    def add_positions(self, x: Tensor, layout: Layout) -> Tensor:
        return x if self.positions is None else self.positions(x, layout)


class Encoder(PositionalStack):
    def forward(self, x: Tensor, layout: Layout) -> Memory:
        x = self.add_positions(x, layout)
        return Memory(self.stack(x, layout, x, None, None), layout, embedded=x)


class Decoder(PositionalStack):
    def forward(self, y: Tensor, layout: Layout, memory: Memory | None, cache: Cache | None) -> Tensor:
        y = self.add_positions(y, layout)
        return self.stack(y, layout, y, memory, cache)


@dataclass(frozen=True, kw_only=True)
class ConvS2S(PositionalNetwork, Architecture, Generative):
    layers: Count
    kernel_size: Count
    positions: Literal["learned", "sinusoidal", "none"]
    dropout: Rate

    def encoder(self) -> nn.Module:
        return Encoder(self.position_encoding(), self.stack(causal=False, has_attention=False))

    def decoder(self) -> nn.Module:
        return Decoder(self.position_encoding(), self.stack(causal=True, has_attention=True))

    def decoder_only(self) -> nn.Module:
        return Decoder(self.position_encoding(), self.stack(causal=True, has_attention=False))

    def stack(self, *, causal: bool, has_attention: bool) -> Stack:
        layers: list[Block] = []
        for _ in range(self.layers):
            convolution = self.residual(GatedConvolution(self.width, 2 * self.width, self.kernel_size, causal=causal))
            attention = self.residual(MultiStepAttention(self.width)) if has_attention else None
            layers.append(Layer(convolution, attention))
        return Stack(None, self.dropout, layers, nn.LayerNorm(self.width))

    def residual(self, branch: nn.Module) -> Residual:
        return Residual(branch, nn.LayerNorm(self.width), self.dropout, pre_norm=True)

"""A layer stack, with its position encoding and final norm."""

from collections.abc import Iterable

from torch import Tensor, nn

from seqlab.layers.dropout import Dropout
from seqlab.layout import Layout


class Block(nn.Module):
    """The base class of layers: the unit of `torch.compile` and activation checkpointing. Blocks must not be nested.

    Compilation and activation checkpointing are applied to each block, from outside.
    """


class Stack(nn.Module):
    """A layer stack: the position encoding, dropout, `layers` in order, then the final `norm`."""

    expects_attention_positions = False  # True if its only positions are those that its self-attention applies.

    def __init__(self, positions: nn.Module | None, dropout: float, layers: Iterable[Block], norm: nn.Module) -> None:
        super().__init__()
        self.positions = positions
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(layers)
        self.norm = norm

    def forward(self, x: Tensor, layout: Layout, *context: object) -> Tensor:
        """Each layer also gets the `context`: for a decoder, the memory and the cache."""
        if self.positions is not None:
            x = self.positions(x, layout)
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x, layout, *context)
        return self.norm(x)

"""The parts that the recurrent architectures share: their settings, encoder, bridge and readout."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqlab.bounds import Count, Rate
from seqlab.cache import Cache, Tensors
from seqlab.layers.dropout import Dropout
from seqlab.layers.recurrence import Cell, Recurrence, RecurrentStack, make_initial_state
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Generative, Memory


@dataclass(frozen=True, kw_only=True)
class RecurrentArchitecture(Architecture, Generative):
    layers: Count
    cell: Cell
    dropout: Rate

    prefers_autoregressive_head = True

    def decoder_only(self) -> nn.Module:
        return RecurrentDecoder(self.cell, self.width, self.layers, self.dropout)


class RecurrentDecoder(nn.Module):
    """The recurrent language model of Mikolov et al. 2010, with dropout as in Zaremba et al. 2014."""

    def __init__(self, cell: Cell, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Recurrence(cell, width, width) for _ in range(layers))
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, y: Tensor, layout: Layout, memory: None, cache: Cache | None) -> Tensor:
        for layer in self.layers:
            if cache is None:
                y, _ = layer(self.dropout(y), layout)
            else:
                y, cache.states[layer] = layer(self.dropout(y), layout, cache.states.get(layer))
        return self.dropout(self.norm(y))


class RecurrentEncoder(nn.Module):
    def __init__(self, cell: Cell, width: int, layers: int, dropout: float, *, bidirectional: bool) -> None:
        super().__init__()
        self.stack = RecurrentStack(cell, width, layers, dropout, bidirectional=bidirectional)

    def forward(self, x: Tensor, layout: Layout) -> Memory:
        states, summary = self.stack(x, layout)
        return Memory(states, layout, summary)


class Bridge(nn.Module):
    """Maps the encoder's summary to the first state of each decoder layer."""

    def __init__(self, cell: Cell, width: int, layers: int) -> None:
        super().__init__()
        self.cell = cell
        self.layers = layers
        self.project = nn.Linear(width, layers * width)

    def forward(self, summary: Tensor) -> list[Tensors]:
        hiddens = self.project(summary).tanh().chunk(self.layers, dim=-1)
        return [make_initial_state(self.cell, hidden.contiguous()) for hidden in hiddens]


class Readout(nn.Module):
    """The deep output of Pascanu et al. 2014. It mixes the state, the context and the previous token."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        self.mix = nn.Linear(3 * width, width)
        # Tied embeddings expect outputs of unit size, which tanh alone reaches only by saturating.
        self.norm = nn.LayerNorm(width)

    def forward(self, state: Tensor, context: Tensor, previous: Tensor) -> Tensor:
        return self.dropout(self.norm(self.mix(torch.cat([state, context, previous], dim=-1)).tanh()))

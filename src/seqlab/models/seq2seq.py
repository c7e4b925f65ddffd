"""An encoder-decoder through one fixed vector: Cho et al. 2014, "Learning Phrase Representations using RNN
Encoder-Decoder", stacked as in Sutskever et al. 2014, "Sequence to Sequence Learning with Neural Networks".

As in Cho et al., the vector starts the decoder, joins every input and joins the output. Departures: the
readout is tanh and a layer norm, not maxout, and the encoder may read in both directions.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqlab.cache import Cache
from seqlab.layers.dropout import Dropout
from seqlab.layers.recurrence import Cell, Recurrence
from seqlab.layout import Layout
from seqlab.models.base import Memory
from seqlab.models.recurrent import Bridge, Readout, RecurrentArchitecture, RecurrentEncoder


class FixedVectorDecoder(nn.Module):
    def __init__(self, cell: Cell, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.bridge = Bridge(cell, width, layers)
        self.layers = nn.ModuleList(Recurrence(cell, 2 * width, width) for _ in range(layers))
        self.dropout = Dropout(dropout)
        self.readout = Readout(width, dropout)

    def forward(self, y: Tensor, layout: Layout, memory: Memory, cache: Cache | None) -> Tensor:
        summary = memory.get_beam_summaries(layout)  # (B, D), all that the decoder knows of the source
        context = layout.repeat(summary)  # (N, D)
        if cache is not None and self.layers[0] in cache.states:
            states = [cache.states[layer] for layer in self.layers]
        else:
            states = self.bridge(summary)
        x = y
        for layer, state in zip(self.layers, states, strict=True):
            x, state = layer(torch.cat([self.dropout(x), context], dim=-1), layout, state)
            if cache is not None:
                cache.states[layer] = state
        return self.readout(x, context, y)


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(RecurrentArchitecture):
    bidirectional: bool

    def encoder(self) -> nn.Module:
        return RecurrentEncoder(self.cell, self.width, self.layers, self.dropout, bidirectional=self.bidirectional)

    def decoder(self) -> nn.Module:
        return FixedVectorDecoder(self.cell, self.width, self.layers, self.dropout)

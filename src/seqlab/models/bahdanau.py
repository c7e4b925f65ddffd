"""Bahdanau et al. 2015, "Neural Machine Translation by Jointly Learning to Align and Translate".

At each step the decoder scores its previous state against every source state, and takes their weighted
mean as context. Departures: the readout is tanh and a layer norm, not maxout; the first state comes from
both directions of the encoder; and with `query_token` the query also holds the previous token, which the
previous state has not yet read. With `attention=hard` the context is a single source state.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from seqlab.cache import Cache, Tensors
from seqlab.layers.alignment import ALIGNMENTS, Alignment, HardAlignment, Scoring
from seqlab.layers.dropout import Dropout
from seqlab.layers.recurrence import Cell, RecurrentStep
from seqlab.layers.stack import Block
from seqlab.layout import Layout
from seqlab.models.base import Memory
from seqlab.models.recurrent import Bridge, Readout, RecurrentArchitecture, RecurrentEncoder


class AttentionStep(Block):
    def __init__(self, alignment: Alignment, cell: Cell, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.alignment = alignment
        self.cells = nn.ModuleList(RecurrentStep(cell, 2 * width, width) for _ in range(layers))
        self.dropout = Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        token_query: Tensor,
        states: list[Tensors],
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
    ) -> tuple[list[Tensors], Tensor]:
        query = states[-1][0] + token_query  # (B * K, D)
        weights = self.alignment(query.view(len(keys), -1, query.shape[-1]), keys, mask)  # (B, K, S)
        context = (weights @ values).flatten(0, 1)  # (B * K, D)
        new_states: list[Tensors] = []
        for cell, state in zip(self.cells, states, strict=True):
            if new_states:  # A higher layer reads the hidden vector of the layer below.
                x = self.dropout(new_states[-1][0])
            new_states.append(cell(torch.cat([x, context], dim=-1), state))
        return new_states, context


class AttentionDecoder(nn.Module):
    def __init__(
        self, alignment: Alignment, cell: Cell, width: int, layers: int, dropout: float, *, query_token: bool
    ) -> None:
        super().__init__()
        self.bridge = Bridge(cell, width, layers)
        self.token_query = nn.Linear(width, width, bias=False) if query_token else None
        self.step = AttentionStep(alignment, cell, width, layers, dropout)
        self.dropout = Dropout(dropout)
        self.readout = Readout(width, dropout)

    def forward(self, y: Tensor, layout: Layout, memory: Memory, cache: Cache | None) -> Tensor:
        def compute_keys_and_values() -> Tensors:
            return memory.layout.pad(self.step.alignment.project_keys(memory.states)), memory.layout.pad(memory.states)

        keys, values = compute_keys_and_values() if cache is None else cache.constant(self, compute_keys_and_values)
        if cache is not None and self.step.cells[0] in cache.states:
            states = [cache.states[cell] for cell in self.step.cells]
        else:
            states = self.bridge(memory.get_beam_summaries(layout))

        y = self.dropout(y)
        token_queries = torch.zeros_like(y) if self.token_query is None else self.token_query(y)
        outputs, contexts = [], []
        for x, token_query in zip(layout.pad(y).unbind(1), layout.pad(token_queries).unbind(1), strict=True):
            states, context = self.step(x, token_query, states, keys, values, memory.layout.mask)
            outputs.append(states[-1][0])
            contexts.append(context)

        if cache is not None:
            cache.states.update(zip(self.step.cells, states, strict=True))
        return self.readout(layout.unpad(torch.stack(outputs, 1)), layout.unpad(torch.stack(contexts, 1)), y)


@dataclass(frozen=True, kw_only=True)
class Bahdanau(RecurrentArchitecture):
    scoring: Scoring
    query_token: bool
    attention: Literal["soft", "hard"]

    def encoder(self) -> nn.Module:
        return RecurrentEncoder(self.cell, self.width, self.layers, self.dropout, bidirectional=True)

    def decoder(self) -> nn.Module:
        alignment = ALIGNMENTS[self.scoring](self.width)
        if self.attention == "hard":
            alignment = HardAlignment(self.width, alignment)
        return AttentionDecoder(
            alignment, self.cell, self.width, self.layers, self.dropout, query_token=self.query_token
        )

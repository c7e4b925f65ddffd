"""Recurrent layers: Elman 1990 (rnn), Hochreiter and Schmidhuber 1997 (lstm), Cho et al. 2014 (gru)."""

from typing import Literal

import torch
from torch import Tensor, nn

from seqlab.cache import Tensors
from seqlab.layers.dropout import Dropout
from seqlab.layers.stack import Block
from seqlab.layout import Layout

Cell = Literal["gru", "lstm", "rnn"]


def make_initial_state(cell: Cell, hidden: Tensor) -> Tensors:
    """Return a tuple of (B, D) tensors: the `hidden` vector and, for an LSTM, its memory cell."""
    return (hidden, torch.zeros_like(hidden)) if cell == "lstm" else (hidden,)


class RecurrentStep(nn.Module):
    """One time step, for decoders whose next input depends on their state."""

    def __init__(self, cell: Cell, input_width: int, width: int) -> None:
        super().__init__()
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell, "rnn": nn.RNNCell}[cell](input_width, width)

    def forward(self, x: Tensor, state: Tensors) -> Tensors:
        if isinstance(self.cell, nn.LSTMCell):
            return self.cell(x, state)
        return (self.cell(x, state[0]),)


class Recurrence(Block):
    """One layer over whole sequences, left to right."""

    def __init__(self, cell: Cell, input_width: int, width: int) -> None:
        super().__init__()
        rnn_class = {"gru": nn.GRU, "lstm": nn.LSTM, "rnn": nn.RNN}[cell]
        self.rnn = rnn_class(input_width, width, batch_first=True)

    def forward(self, x: Tensor, layout: Layout, state: Tensors | None = None) -> tuple[Tensor, Tensors]:
        """Return the outputs and the final state. That state is valid only for sequences without padding."""
        dtype = self.rnn.weight_ih_l0.dtype
        is_lstm = isinstance(self.rnn, nn.LSTM)
        initial: Tensor | Tensors | None = None  # torch takes (1, B, D) tensors: a pair for an LSTM, and else one.
        if state is not None:
            initial = tuple(part[None].to(dtype) for part in state)
            if not is_lstm:
                initial = initial[0]
        # Under autocast, oneDNN's LSTM raises on processors without bf16, and cuDNN's takes fp16.
        with torch.autocast(x.device.type, enabled=False):
            # Padding follows the real tokens and cannot affect them; torch's packed form is slower.
            y, final = self.rnn(layout.pad(x.to(dtype)), initial)
        if is_lstm:
            hidden, memory_cell = final
            return layout.unpad(y), (hidden[0], memory_cell[0])
        return layout.unpad(y), (final[0],)


class RecurrentStack(nn.Module):
    """Stacked layers that read in one direction, or in both with half of the width each."""

    def __init__(self, cell: Cell, width: int, layers: int, dropout: float, *, bidirectional: bool) -> None:
        super().__init__()
        self.forward_width = width - width // 2 if bidirectional else width
        self.forwards = nn.ModuleList(Recurrence(cell, width, self.forward_width) for _ in range(layers))
        backward_layers = layers if bidirectional else 0
        self.backwards = nn.ModuleList(Recurrence(cell, width, width // 2) for _ in range(backward_layers))
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the top layer's states (N, D), and the final states of its directions, concatenated (B, D)."""
        for depth, layer in enumerate(self.forwards):
            inputs = self.dropout(x)
            x, _ = layer(inputs, layout)
            if self.backwards:
                backward, _ = self.backwards[depth](layout.reverse(inputs), layout)
                x = torch.cat([x, layout.reverse(backward)], dim=-1)
        final_forward = layout.last(x)[:, : self.forward_width]
        final_backward = layout.first(x)[:, self.forward_width :]
        return x, torch.cat([final_forward, final_backward], dim=-1)

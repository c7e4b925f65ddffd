"""The state that a decoder keeps between the steps of a search, such as past keys and values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Tensors = tuple[Tensor, ...]


class Cache:
    """The incremental state of one search. A layer stores its tensors with itself as the key.

    The first axis of every tensor indexes hypotheses, except in `constant`, where it indexes sources.
    """

    key_mask: Tensor | None = None  # (B * K, S) true at the real steps, if the histories have a static length.

    def __init__(self) -> None:
        self.states: dict[nn.Module, Tensors] = {}
        self._histories: dict[nn.Module, Tensors] = {}
        self._pending_rows: dict[nn.Module, Tensor] = {}  # A reordering waits for `extend`, which copies anyway.
        self._buffers: dict[tuple[nn.Module, int], Tensor] = {}  # The storage of the histories, with spare capacity.
        self._constants: dict[nn.Module, Tensors] = {}

    def extend(self, module: nn.Module, *steps: Tensor) -> Tensors:
        """Append `steps` to the histories of `module` along dim -2, and return the whole histories."""
        if module in self._histories:
            rows = self._pending_rows.pop(module, None)
            extended = []
            for index, (history, step) in enumerate(zip(self._histories[module], steps, strict=True)):
                extended.append(self._append_step((module, index), history, rows, step))
            steps = tuple(extended)
        self._histories[module] = steps
        return steps

    def _append_step(self, key: tuple[nn.Module, int], history: Tensor, rows: Tensor | None, step: Tensor) -> Tensor:
        """Return `cat([history[rows], step], -2)`, with at most one copy of the history. The buffer is time-major."""
        if history.requires_grad:
            return torch.cat([history if rows is None else history[rows], step], dim=-2)
        past = history.movedim(-2, 0)
        new = step.movedim(-2, 0)
        length = len(past) + len(new)
        buffer = self._buffers.get(key)
        if rows is not None:
            buffer = self._buffers[key] = new.new_empty(length, *new.shape[1:])
            torch.index_select(past, 1, rows, out=buffer[: len(past)])
        elif buffer is None or len(buffer) < length:
            buffer = self._buffers[key] = new.new_empty(2 * length, *new.shape[1:])
            buffer[: len(past)] = past
        buffer[len(past) : length] = new
        return buffer[:length].movedim(0, -2)

    def get_histories(self) -> dict[nn.Module, Tensors]:
        """Return the histories of each module, with any pending reordering applied."""
        histories = dict(self._histories)
        for module, rows in self._pending_rows.items():
            histories[module] = tuple(history[rows] for history in histories[module])
        return histories

    def constant(self, module: nn.Module, compute: Callable[[], Tensors]) -> Tensors:
        """Get or compute the tensors of `module` that depend only on the source, and that its beams share."""
        if module not in self._constants:
            self._constants[module] = tuple(x.contiguous() for x in compute())  # Otherwise each step would copy them.
        return self._constants[module]

    def reorder_hypotheses(self, rows: Tensor) -> None:
        """Continue the hypotheses with the indices `rows`, in that order."""
        self.states = _select_rows(self.states, rows)
        for module in self._histories:
            pending_rows = self._pending_rows.get(module)
            self._pending_rows[module] = rows if pending_rows is None else pending_rows[rows]

    def select_sources(self, sources: Tensor) -> None:
        """Keep the constants of the sources with the indices `sources`."""
        self._constants = _select_rows(self._constants, sources)


def _select_rows(tensors_by_module: dict[nn.Module, Tensors], indices: Tensor) -> dict[nn.Module, Tensors]:
    selected = {}
    for module, tensors in tensors_by_module.items():
        selected[module] = tuple(x.index_select(0, indices) for x in tensors)
    return selected

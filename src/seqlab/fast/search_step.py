"""A decoder's cached step, replayed as a CUDA graph.

A graph needs static shapes. So the keys and values are allocated for the longest output, and the rows of finished
sources stay in the batch. That is faster only while a step is too small to fill the GPU.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.cache import Cache, Tensors
from seqlab.fast import graphs
from seqlab.fast.graphs import NotCapturable
from seqlab.layers.kernels import FullAttention
from seqlab.layout import Layout

DecoderStep = Callable[[Tensor, Layout, Cache], Tensor]  # From each row's newest token to the scores of its next.
MAX_CACHE_ENTRIES = 50_000  # The hypothesis count times the maximum output length.


class _StaticCache(Cache):
    """A copy of `cache` whose histories have `capacity` steps. They are left-padded, and `key_mask` hides the padding."""

    def __init__(self, cache: Cache, capacity: int, parent_rows: Tensor) -> None:
        super().__init__()
        self.parent_rows = parent_rows  # For each row, the row of the previous step that it continues.
        self._constants = cache._constants
        self.static_states: dict[nn.Module, Tensors] = {}
        for module, state in cache.states.items():
            self.static_states[module] = tuple(x.clone() for x in state)
        for module, history in cache.get_histories().items():
            if type(getattr(module, "kernel", None)) is not FullAttention:  # Another may count from the first key.
                raise NotCapturable("its attention is not the built-in full attention")
            self._histories[module] = tuple(F.pad(x, (0, 0, capacity - x.shape[-2], 0)) for x in history)

    def extend(self, module: nn.Module, *steps: Tensor) -> Tensors:
        for history, step in zip(self._histories[module], steps, strict=True):
            shifted = history[..., 1:, :].index_select(0, self.parent_rows)
            history.copy_(torch.cat([shifted, step], dim=-2))
        return self._histories[module]

    def run_step(self, step: Callable[[], Tensor]) -> Tensor:
        """Call `step` on the reordered states, and copy its new states into the static tensors."""
        self.states = {}
        for module, state in self.static_states.items():
            self.states[module] = tuple(x.index_select(0, self.parent_rows) for x in state)
        scores = step()
        for module, state in self.static_states.items():
            torch._foreach_copy_(state, self.states[module])
        return scores

    def get_static_tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        for module_tensors in (*self.static_states.values(), *self._histories.values()):
            tensors += module_tensors
        return tensors


class GraphedSteps:
    """Continues a search from `cache` and `prefixes`, for up to `capacity` steps, and leaves `cache` unchanged.

    The constructor may raise `NotCapturable`. With `tries_first`, it checks `step` for host work before the capture.
    """

    def __init__(self, step: DecoderStep, cache: Cache, prefixes: Tensor, capacity: int, tries_first: bool) -> None:
        self.capacity = capacity
        self.active_rows = torch.arange(len(prefixes), device=prefixes.device)  # Those of the unfinished sources.
        self.tokens = prefixes[:, -1].clone()
        self.position = self.active_rows.new_full((), prefixes.shape[1] - 1)
        self.cache = _StaticCache(cache, capacity, self.active_rows.clone())

        initial_values = [x.clone() for x in self.cache.get_static_tensors()]
        run_step = partial(self._run_step, step)
        if tries_first:
            graphs.check_no_host_sync(run_step)
        self.replay, self.scores = graphs.GraphPool(prefixes.device, "search").capture(run_step)
        for tensor, value in zip(self.cache.get_static_tensors(), initial_values, strict=True):
            tensor.copy_(value)

    def _run_step(self, step: DecoderStep) -> Tensor:
        row_count = len(self.tokens)
        layout = Layout(torch.ones_like(self.tokens), self.position.repeat(row_count), 1, self.position)  # type: ignore[arg-type]
        first_key = self.capacity - 1 - self.position
        key_mask = torch.arange(self.capacity, device=self.tokens.device) >= first_key
        self.cache.key_mask = key_mask.repeat(row_count, 1)
        return self.cache.run_step(partial(step, self.tokens, layout, self.cache))

    def __call__(self, prefixes: Tensor) -> Tensor:
        self.tokens.index_copy_(0, self.active_rows, prefixes[:, -1])
        self.position.fill_(prefixes.shape[1] - 1)
        self.replay()
        return self.scores.index_select(0, self.active_rows)

    def reorder(self, rows: Tensor, sources: Tensor | None) -> None:
        """Continue the hypotheses `rows`, and only the `sources` if some have finished."""
        parent_rows = self.active_rows[rows]
        if sources is not None:
            beam_size = len(rows) // len(sources)
            self.active_rows = self.active_rows.view(-1, beam_size)[sources].flatten()
        self.cache.parent_rows.index_copy_(0, self.active_rows, parent_rows)

"""Call any decoder, and check whether its cached steps equal its full pass."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from seqlab.cache import Cache
from seqlab.layout import Layout
from seqlab.models.base import Memory
from seqlab.utils.console import report_note

# A simulated search with three sources and two beams. Each step lists the hypotheses that continue, and the sources
# that do if one has finished.
SimulatedSearch = list[tuple[list[int], list[int] | None]]
REORDERING_SEARCH: SimulatedSearch = [
    ([1, 0, 2, 2, 5, 4], None),
    ([1, 1, 5, 4], [0, 2]),
    ([1, 0, 3, 3], None),
    ([1, 0], [0]),
    ([1, 1], None),
]
IDENTITY_SEARCH: SimulatedSearch = [(list(range(6)), None)] * len(REORDERING_SEARCH)

_MAX_CHECKED_SOURCE_LENGTH = 1_024


class _CacheCheck(NamedTuple):
    weights_fingerprint: list[float]
    passed: bool


_cache_checks: WeakKeyDictionary[nn.Module, _CacheCheck] = WeakKeyDictionary()  # The latest of each decoder.


@cache
def _has_cache_parameter(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return len(parameters) > 4 or any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)


def accepts_cache(decoder: nn.Module) -> bool:
    return _has_cache_parameter(type(decoder).forward)


def decode(decoder: nn.Module, y: Tensor, layout: Layout, memory: Memory | None, cache: Cache | None = None) -> Tensor:
    """Call `decoder`, with `cache` only if its `forward` has that parameter."""
    if accepts_cache(decoder):
        return decoder(y, layout, memory, cache)
    return decoder(y, layout, memory)


def create_cache(decoder: nn.Module, memory: Memory | None, width: int) -> Cache | None:
    """Return a cache for one search, or None if `decoder` needs whole prefixes.

    A layer that ignores the cache would silently give wrong outputs, so a few steps are checked first. They are checked
    again whenever the weights have changed, because a branch that is initialised to zero hides such a bug.
    """
    if not accepts_cache(decoder):
        return None
    fingerprint = _compute_weights_fingerprint(decoder)
    check = _cache_checks.get(decoder)
    if check is None or (check.passed and check.weights_fingerprint != fingerprint):
        check = _cache_checks[decoder] = _CacheCheck(fingerprint, _is_cache_correct(decoder, memory, width))
        if not check.passed:
            report_note("This decoder's cached steps differ from its full pass, so search runs without a cache.")
    return Cache() if check.passed else None


def _compute_weights_fingerprint(decoder: nn.Module) -> list[float]:
    """A fused optimiser does not increment a tensor's version, so the first values of each weight count too."""
    weights = list(decoder.parameters())
    if not weights:
        return []
    first_values = torch.cat([weight.flatten()[:4] for weight in weights]).tolist()
    return [sum(weight._version for weight in weights), *first_values]


def _is_cache_correct(decoder: nn.Module, memory: Memory | None, width: int) -> bool:
    if memory is None:
        example = next(decoder.parameters(), torch.empty(0))
    else:
        example = memory.states
        memory = _truncate_memory(memory).select_sources(torch.zeros(3, dtype=torch.int64, device=example.device))
    device_tolerance = 1e-3 if example.is_cpu else 1e-2  # cuDNN rounds coarsely.
    tolerance = max(device_tolerance, 10 * torch.finfo(example.dtype).eps)
    return find_first_cache_mismatch(decoder, memory, example.new_empty(width), REORDERING_SEARCH, tolerance) is None


def _truncate_memory(memory: Memory) -> Memory:
    """Return only the start of a very long source, because the check makes six copies of it."""
    if type(memory) is not Memory or memory.layout.padded_length <= _MAX_CHECKED_SOURCE_LENGTH:
        return memory
    length = min(int(memory.layout.lengths[0]), _MAX_CHECKED_SOURCE_LENGTH)
    embedded = None if memory.embedded is None else memory.embedded[:length]
    return Memory(memory.states[:length], Layout.uniform(1, length, memory.states.device), memory.summary, embedded)


@torch.no_grad()
def find_first_cache_mismatch(
    decoder: nn.Module, memory: Memory | None, example: Tensor, search: SimulatedSearch, tolerance: float
) -> int | None:
    """Return the first step of `search` whose cached output differs from the full pass, or None.

    The inputs are random vectors with the width, dtype and device of `example`. `memory` must have three sources.
    """
    device = example.device
    cache = Cache()
    generator = torch.Generator().manual_seed(0)
    prefixes = example.new_empty(6, 0, len(example))
    cached_steps = []
    for step, (rows, sources) in enumerate(search):
        newest = torch.randn(len(prefixes), len(example), generator=generator).to(example)
        prefixes = torch.cat([prefixes, newest[:, None]], dim=1)
        output = decoder(newest, Layout.uniform(len(newest), 1, device, step), memory, cache)
        cached_steps.append((prefixes, memory, output))
        cache.reorder_hypotheses(torch.tensor(rows, device=device))
        prefixes = prefixes[rows]
        if sources and memory:
            source_indices = torch.tensor(sources, device=device)
            cache.select_sources(source_indices)
            memory = memory.select_sources(source_indices)

    for step, (prefixes, memory, actual) in enumerate(cached_steps):
        layout = Layout.uniform(len(prefixes), step + 1, device)
        if memory is not None:
            memory = memory.repeat_for_beams(layout)
        expected = layout.last(decoder(prefixes.flatten(0, 1), layout, memory, None))
        if not torch.allclose(actual, expected, tolerance, tolerance, equal_nan=True):
            return step
    return None

"""Batches for a GPU: padded to a few fixed shapes, and copied to the device in one transfer."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqlab.layout import Layout

_ALIGNMENT_BYTES = 256  # Some kernels are slower, or fail, on a tensor whose address is not a multiple of this.


def map_tensors[T](function: Callable[[Tensor], Any], value: T) -> T:
    """Return a copy of the dataclass `value` with `function` applied to each tensor, in nested dataclasses too."""
    if isinstance(value, Tensor):
        return function(value)
    if not is_dataclass(value):
        return value
    clone = copy.copy(value)
    for name, field_value in vars(value).items():
        vars(clone)[name] = map_tensors(function, field_value)
    return clone


def collect_tensors(value: object) -> list[Tensor]:
    """Return the tensors of the dataclass `value`, in the order of `map_tensors`."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def copy_batch_to_device[T](batch: T, device: torch.device) -> T:
    """Copy the tensors of `batch` to `device` through one pinned buffer. A pageable copy would block the host."""
    tensors = collect_tensors(batch)
    offsets = []
    byte_count = 0
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
            return batch
        offsets.append(byte_count)
        byte_count += _round_up(tensor.nbytes, _ALIGNMENT_BYTES)

    def split_buffer(buffer: Tensor) -> list[Tensor]:
        views = []
        for offset, tensor in zip(offsets, tensors, strict=True):
            views.append(buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
        return views

    host_buffer = torch.empty(byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for view, tensor in zip(split_buffer(host_buffer), tensors, strict=True):
        view.copy_(tensor)
    device_tensors = iter(split_buffer(host_buffer.to(device, non_blocking=True)))
    return map_tensors(lambda _: next(device_tensors), batch)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def round_up_to_bucket(size: int, buckets_per_octave: int) -> int:
    """Return the smallest bucket size that is at least `size`.

    Each interval [2**k, 2**(k+1)) has `buckets_per_octave` evenly spaced bucket sizes.
    """
    spacing = max(1, 2 ** (size.bit_length() - 1) // buckets_per_octave)
    return _round_up(size, spacing)


def _round_up_to_shared_bucket(sizes: list[int], buckets_per_octave: int) -> list[int]:
    """Round each of `sizes` up to the bucket of the largest, or to its own power of two if that is smaller."""
    shared_size = round_up_to_bucket(max(sizes), buckets_per_octave)
    return [min(shared_size, round_up_to_bucket(size, 1)) for size in sizes]


def pad_layouts_to_bucket(layouts: Sequence[Layout], length_limit: int | None) -> list[Layout]:
    """Append padding sequences to `layouts` until their batch size, padded length and token count are bucket sizes.

    `layouts` are the sides of one batch, such as source and target. They share their buckets, which gives fewer shapes.
    No padded length exceeds `length_limit`.
    """
    padded_lengths = []
    for length in _round_up_to_shared_bucket([layout.padded_length for layout in layouts], 4):
        padded_lengths.append(max(2, min(length, length_limit or length)))

    batch_size = layouts[0].count
    while True:  # Raise the batch size until the padding sequences can hold the padding tokens.
        batch_size = round_up_to_bucket(batch_size + 1, 2)
        sequence_count = batch_size - layouts[0].count
        min_token_counts = [len(layout.positions) + sequence_count for layout in layouts]
        token_counts = _round_up_to_shared_bucket(min_token_counts, 8)
        sides = list(zip(layouts, padded_lengths, token_counts, strict=True))
        if all(tokens - len(layout.positions) <= sequence_count * length for layout, length, tokens in sides):
            return [_pad_layout(layout, batch_size, length, tokens) for layout, length, tokens in sides]


def _pad_layout(layout: Layout, batch_size: int, padded_length: int, token_count: int) -> Layout:
    """Return `layout` with padding sequences of nearly equal length that bring it to `batch_size` and `token_count`."""
    sequence_count = batch_size - layout.count
    min_length, remainder = divmod(token_count - len(layout.positions), sequence_count)
    padding_lengths = min_length + (np.arange(sequence_count) < remainder)
    lengths = np.concatenate([layout.lengths.numpy(), padding_lengths])
    # It has a mask even if the lengths are equal, because every batch of one shape must take the same code path.
    mask = np.arange(padded_length) < lengths[:, None]
    flat_indices = torch.from_numpy(np.flatnonzero(mask))
    positions = flat_indices % padded_length
    return Layout(
        torch.from_numpy(lengths), positions, padded_length, mask=torch.from_numpy(mask), flat_indices=flat_indices
    )


def pad_rows(x: Tensor, row_count: int, value: int = 0) -> Tensor:
    """Append rows of `value` to `x` until it has `row_count` rows."""
    return torch.cat([x, x.new_full((row_count - len(x), *x.shape[1:]), value)])

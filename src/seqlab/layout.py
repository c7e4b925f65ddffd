"""The layout of a batch of sequences in a packed tensor.

Activations are `(N, D)`: the real tokens of a batch, one sequence after another. Per-token layers
ignore the layout. A layer that looks across time pads, runs textbook `(B, T, D)` code and unpads.

Shapes, here and everywhere: N tokens, B sequences, S and T source and target length, D width,
H heads, K beams, V vocabulary.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass
class Layout:
    """The batch layout: the sequence boundaries of a packed tensor."""

    lengths: Tensor  # (B,)
    positions: Tensor  # (N,) each token's index in its sequence
    padded_length: int  # T. It is at least the longest length.
    position_offset: int = 0  # The first position; above 0 while decoding with a cache.
    # Both are None when the lengths are equal, and padding is a reshape.
    mask: Tensor | None = None  # (B, T) true at real tokens
    flat_indices: Tensor | None = None  # (N,) each token's index in the flattened (B * T,) padded tensor
    grid: tuple[int, ...] | None = None  # The shape that each sequence was flattened from, such as (rows, columns).

    @classmethod
    def of(cls, lengths: Tensor, padded_length: int | None = None) -> Self:
        """Build a layout from `lengths`. By default it pads to the longest of them."""
        padded_length = padded_length or int(lengths.max())
        mask = torch.arange(padded_length, device=lengths.device) < lengths[:, None]
        flat_indices = mask.flatten().nonzero().flatten()
        if len(flat_indices) == mask.numel():
            return cls(lengths, flat_indices % padded_length, padded_length)
        return cls(lengths, flat_indices % padded_length, padded_length, mask=mask, flat_indices=flat_indices)

    @classmethod
    def uniform(cls, count: int, length: int, device: torch.device, start: int = 0) -> Self:
        """Build a layout of `count` sequences of one `length`, whose positions begin at `start`."""
        positions = torch.arange(start, start + length, device=device).repeat(count)
        return cls(torch.full((count,), length, device=device), positions, length, start)

    @property
    def count(self) -> int:
        """The batch size, B."""
        return self.lengths.shape[0]

    def pad(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, T, ...), with zeros after the end of each sequence."""
        if self.flat_indices is not None:
            x = x.new_zeros(self.count * self.padded_length, *x.shape[1:]).index_copy_(0, self.flat_indices, x)
        return x.unflatten(0, (self.count, self.padded_length))

    def unpad(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)"""
        x = x.flatten(0, 1)
        return x if self.flat_indices is None else x.index_select(0, self.flat_indices)

    def first(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, ...), the first token of each sequence."""
        return x.index_select(0, self.lengths.cumsum(0) - self.lengths)

    def last(self, x: Tensor) -> Tensor:
        """(N, ...) -> (B, ...), the last token of each sequence."""
        return x.index_select(0, self.lengths.cumsum(0) - 1)

    def mean(self, x: Tensor) -> Tensor:
        """(N, D) -> (B, D), the mean of each sequence."""
        return self.pad(x).sum(dim=1) / self.lengths[:, None]

    def repeat(self, x: Tensor) -> Tensor:
        """(B, ...) -> (N, ...), each sequence's row once for each of its tokens."""
        sequence_indices = torch.repeat_interleave(self.lengths, output_size=self.positions.shape[0])
        return x.index_select(0, sequence_indices)

    def reverse(self, x: Tensor) -> Tensor:
        """(N, ...) -> (N, ...), each sequence read backwards."""
        return x.index_select(0, self.repeat(self.lengths.cumsum(0) - 1) - self.positions)

    def to(self, device: torch.device) -> Self:
        moved_tensors = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                moved_tensors[name] = value.to(device, non_blocking=device.type == "cuda")
        return replace(self, **moved_tensors)  # type: ignore[arg-type]

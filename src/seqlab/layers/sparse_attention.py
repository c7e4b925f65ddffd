"""Self-attention in which a query sees a fixed number of keys, so that cost grows linearly with length."""

from abc import abstractmethod
from functools import reduce
from typing import ClassVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from seqlab.layers.kernels import FullAttention, visible


class SparseAttention(FullAttention):
    """Cuts the sequence into blocks, and gives each block of queries only the blocks of keys that it needs."""

    fast_path_methods: ClassVar[dict[str, str]] = FullAttention.fast_path_methods | {"sees": "get_key_block_indices"}

    def __init__(self, scale: float, dropout: float, size: int) -> None:
        super().__init__(scale, dropout)
        self.size = size

    @abstractmethod
    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """The mask function, FlexAttention's `mask_mod`: return whether position `query` attends to position `key`."""

    @abstractmethod
    def get_key_block_indices(self, block: Tensor, causal: bool) -> list[Tensor]:
        """Return the key blocks that the query `block` attends to. They may repeat, or lie outside the sequence."""

    def weights(self, q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        return self.softmax(q, k, self._build_dense_mask(q, k, key_mask, causal))

    def _build_dense_mask(self, q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        keys = torch.arange(k.shape[-2], device=k.device)
        queries = keys[-q.shape[-2] :, None]
        pattern_mask = self.sees(queries, keys)
        visible_mask = visible(q, k, key_mask, causal)
        if visible_mask is None:
            return pattern_mask
        # A padding position attends to itself, because a softmax over no keys gives NaN.
        return (pattern_mask & visible_mask) | (queries == keys)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        if self.uses_reference_path:
            return super().forward(q, k, v, key_mask, causal)
        length = q.shape[-2]
        if length <= self.size or length < k.shape[-2]:  # One block of queries, or a cached step.
            return self.attend(q, k, v, self._build_dense_mask(q, k, key_mask, causal))
        return self._attend_by_block(q, k, v, key_mask, causal)

    def _attend_by_block(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        """Treat each block of queries, with its L blocks of keys, as a sequence of its own."""
        batch_size, _, length, _ = q.shape
        padding = -length % self.size
        query_positions = torch.arange(length + padding, device=q.device).view(-1, self.size)  # (blocks, size)
        block_count = len(query_positions)
        query_blocks = torch.arange(block_count, device=q.device)
        key_blocks = torch.stack(self.get_key_block_indices(query_blocks, causal), dim=1)  # (blocks, L)
        is_duplicate = (key_blocks[:, :, None] == key_blocks[:, None]).tril(-1).any(dim=2)
        is_valid = (key_blocks >= 0) & (key_blocks < block_count) & ~is_duplicate
        key_positions = query_positions[key_blocks.clamp(0, block_count - 1)].flatten(1)  # (blocks, L * size)

        if key_mask is None:
            key_mask = q.new_ones(batch_size, length, dtype=torch.bool)
        queries = query_positions[:, :, None]  # (blocks, size, 1)
        keys = key_positions[:, None]  # (blocks, 1, L * size)
        mask = self.sees(queries, keys) & F.pad(key_mask, (0, padding))[:, keys]  # (B, blocks, size, L * size)
        if causal:
            mask = mask & (queries >= keys)
        mask = (mask | (queries == keys)) & is_valid.repeat_interleave(self.size, dim=1)[:, None]

        def gather_blocks(x: Tensor, positions: Tensor) -> Tensor:
            x = F.pad(x.transpose(1, 2), (0, 0, 0, 0, 0, padding)).index_select(1, positions.flatten())
            return rearrange(x, "b (n t) h d -> (b n) h t d", n=block_count)

        bias = None
        if self.position_bias is not None:
            bias = self.position_bias(keys - queries).transpose(0, 1).repeat(batch_size, 1, 1, 1)
        q, k, v = gather_blocks(q, query_positions), gather_blocks(k, key_positions), gather_blocks(v, key_positions)
        attended = self.attend(q, k, v, mask.flatten(0, 1)[:, None], bias)
        return rearrange(attended, "(b n) h t d -> b h (n t) d", b=batch_size)[:, :, :length]


class WindowAttention(SparseAttention):
    """Beltagy et al. 2020: the keys at most `size` steps away."""

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query - self.size) & (key <= query + self.size)

    def get_key_block_indices(self, block: Tensor, causal: bool) -> list[Tensor]:
        return [block - 1, block] if causal else [block - 1, block, block + 1]


class BlockAttention(SparseAttention):
    """After Zaheer et al. 2020: a block sees itself, the first block, and those at some fixed distances."""

    def __init__(self, scale: float, dropout: float, size: int, distances: list[int]) -> None:
        super().__init__(scale, dropout, size)
        self.distances = distances

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        blocks = self.get_key_block_indices(query // self.size, causal=False)
        return reduce(torch.logical_or, (key // self.size == block for block in blocks))

    def get_key_block_indices(self, block: Tensor, causal: bool) -> list[Tensor]:
        indices = [block, torch.zeros_like(block)]
        indices += [block - distance for distance in self.distances]
        if not causal:
            indices += [block + distance for distance in self.distances]
        return indices

"""Position encodings: sinusoidal, learned, rotary, ALiBi and T5's relative bias."""

import math

import torch
from torch import Tensor, nn

from seqlab.layout import Layout


def _compute_angles(x: Tensor, start: int, length: int) -> Tensor:
    """Return the angles (T, D / 2) of `length` positions, at wavelengths from 2 pi to 10,000 * 2 pi."""
    width = x.shape[-1]
    dtype = torch.promote_types(x.dtype, torch.float32)  # bf16 cannot represent every integer above 256.
    frequencies = 10_000 ** (-torch.arange(0, width, 2, device=x.device, dtype=dtype) / width)
    return (start + torch.arange(length, device=x.device))[:, None] * frequencies


class SinusoidalPositions(nn.Module):
    """Vaswani et al. 2017, section 3.5."""

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        angles = _compute_angles(x, layout.position_offset, layout.padded_length)
        table = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, : x.shape[-1]]  # (T, D)
        return x + table.to(x.dtype).index_select(0, layout.positions - layout.position_offset)


class LearnedPositions(nn.Module):
    """Gehring et al. 2017: a trained vector for each position."""

    def __init__(self, width: int, max_positions: int, std: float = 0.5**0.5) -> None:
        """By default, the vectors start at the same scale as sinusoidal encodings."""
        super().__init__()
        self.table = nn.Embedding(max_positions, width)
        nn.init.normal_(self.table.weight, std=std)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return x + self.table(layout.positions)


def apply_rotary_embedding(x: Tensor, start: int) -> Tensor:
    """Su et al. 2021: rotate pairs of features of (B, H, T, d), so that q . k depends on distance alone."""
    angles = _compute_angles(x, start, x.shape[-2])  # (T, d / 2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    # (a, b) becomes (a cos - b sin, b cos + a sin), for the two halves a and b.
    return torch.addcmul(x * torch.cat([cos, cos], -1), x.roll(x.shape[-1] // 2, -1), torch.cat([-sin, sin], -1))


class ALiBi(nn.Module):
    """Press et al. 2022: each head lowers a score in proportion to the key's distance, at a fixed slope."""

    slopes: Tensor

    def __init__(self, heads: int) -> None:
        super().__init__()
        base_heads = 2 ** int(math.log2(heads))  # As in the authors' code, further heads take the slopes in between.
        exponents = (
            torch.cat([torch.arange(1, base_heads + 1), torch.arange(heads - base_heads) + 0.5]) * 8 / base_heads
        )
        self.register_buffer("slopes", 2**-exponents, persistent=False)

    def forward(self, relative_positions: Tensor) -> Tensor:
        return (-relative_positions.abs()[..., None] * self.slopes).movedim(-1, 0)


class T5Bias(nn.Module):
    """Raffel et al. 2020: each head learns a bias for each bucket of relative positions. Distant ones share buckets."""

    bucket_count = 32
    max_distance = 128

    def __init__(self, heads: int, std: float, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.table = nn.Embedding(self.bucket_count, heads)
        nn.init.normal_(self.table.weight, std=std)

    def forward(self, relative_positions: Tensor) -> Tensor:
        buckets_per_direction = self.bucket_count if self.causal else self.bucket_count // 2
        # Half of the buckets hold one distance each. The others widen by a constant factor up to `max_distance`.
        exact_count = buckets_per_direction // 2
        ratio = self.max_distance / exact_count
        distances = relative_positions.abs()
        buckets = distances.clamp(max=exact_count - 1)
        for index in range(exact_count):
            first_distance = math.ceil(exact_count * ratio ** (index / exact_count) - 1e-9)
            buckets = buckets + (distances >= first_distance)
        if not self.causal:
            buckets = buckets + buckets_per_direction * (relative_positions > 0)
        return self.table(buckets).movedim(-1, 0)

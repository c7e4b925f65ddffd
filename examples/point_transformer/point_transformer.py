"""Point Transformer: Zhao et al. 2021.

Each point attends to its nearest neighbours. The attention is a vector, with a weight for each channel, and an encoding
of the neighbour's relative position is added both to the scores and to the values. Each transition between stages keeps
a quarter of the points.

Departures: it has three stages and eight neighbours, where the paper has five and sixteen; it uses layer norms instead
of batch norms, and after pooling; and it sorts the points first, so that the output is invariant to their order even
where distances are equal. Unlike in the paper's ablation, scalar attention and max pooling also get the relative
coordinates in their values, so that only the aggregation differs.

Shapes: B clouds, P points, Q query points, K neighbours, C coordinates and D features.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from seqlab.bounds import Count
from seqlab.layers.stack import Block
from seqlab.models.base import Standalone

Aggregation = Literal["vector", "scalar", "max"]
DOWNSAMPLING_FACTOR = 4


def gather_points(x: Tensor, indices: Tensor) -> Tensor:
    """Select the points at `indices` (B, ...) from each cloud of `x` (B, P, D). The result is (B, ..., D)."""
    cloud_count, point_count, _ = x.shape
    cloud_starts = point_count * torch.arange(cloud_count, device=x.device)
    flat_indices = (indices.flatten(1) + cloud_starts[:, None]).flatten()
    return x.flatten(0, 1).index_select(0, flat_indices).view(*indices.shape, -1)


def sort_points(points: Tensor) -> Tensor:
    """Sort each cloud lexicographically, with the last coordinate as the primary key."""
    for axis in range(points.shape[-1]):
        points = gather_points(points, points[..., axis].argsort(dim=1, stable=True))
    return points


def compute_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return (B, Q, P) squared distances. This avoids a matrix product, which autocast would run in low precision."""
    distances = 0
    for axis in range(points.shape[-1]):
        distances = distances + (queries[:, :, None, axis] - points[:, None, :, axis]).square()
    return distances


def find_neighbours(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's (B, Q, K, C) offsets from its `count` nearest `points`, and their (B, Q, K) indices."""
    count = min(count, points.shape[1])
    indices = compute_squared_distances(queries, points).topk(count, largest=False).indices
    return queries[:, :, None] - gather_points(points, indices), indices


def sample_farthest_points(points: Tensor, count: int) -> Tensor:
    """Return (B, count, C) of `points`, starting with the first. Each is the farthest from those before it."""
    samples = [points[:, :1]]
    distances = compute_squared_distances(points, samples[0])  # From each point to its nearest sample.
    while len(samples) < count:
        farthest_point = gather_points(points, distances.argmax(dim=1))
        samples.append(farthest_point)
        distances = torch.minimum(distances, compute_squared_distances(points, farthest_point))
    return torch.cat(samples, dim=1)


def build_mlp(input_width: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_width, width), nn.ReLU(), nn.Linear(width, width))


class PointAttention(nn.Module):
    """Vector attention (the paper's equation 3), or one of two simpler baselines: scalar attention and max pooling."""

    def __init__(self, width: int, channels: int, aggregation: Aggregation) -> None:
        super().__init__()
        self.aggregation = aggregation
        self.value = nn.Linear(width, width)
        self.position = build_mlp(channels, width)
        if aggregation != "max":
            self.query = nn.Linear(width, width)
            self.key = nn.Linear(width, width, bias=False)
        if aggregation == "vector":
            self.relation = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width, bias=False))

    def forward(self, x: Tensor, offsets: Tensor, neighbour_indices: Tensor) -> Tensor:
        positions = self.position(offsets)  # (B, P, K, D)
        values = gather_points(self.value(x), neighbour_indices) + positions
        if self.aggregation == "max":
            return values.amax(dim=2)
        queries = self.query(x)[:, :, None]
        keys = gather_points(self.key(x), neighbour_indices)
        if self.aggregation == "vector":
            scores = self.relation(queries - keys + positions)
        else:
            scores = (queries * (keys + positions)).sum(dim=-1, keepdim=True) * x.shape[-1] ** -0.5
        return (scores.softmax(dim=2) * values).sum(dim=2)


class PointBlock(Block):
    def __init__(self, width: int, channels: int, aggregation: Aggregation) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())
        self.attention = PointAttention(width, channels, aggregation)
        self.after = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, offsets: Tensor, neighbour_indices: Tensor) -> Tensor:
        return x + self.after(self.attention(self.before(x), offsets, neighbour_indices))


class TransitionDown(Block):
    """Each sampled point max-pools its neighbours among the previous stage's points. The width doubles."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.features = nn.Linear(width, 2 * width)
        self.position = nn.Linear(channels, 2 * width, bias=False)
        self.norm = nn.LayerNorm(2 * width)

    def forward(self, x: Tensor, offsets: Tensor, neighbour_indices: Tensor) -> Tensor:
        neighbour_features = gather_points(self.features(x), neighbour_indices) + self.position(offsets)
        return self.norm(neighbour_features.amax(dim=2)).relu()


class PointNetwork(nn.Module):
    """Maps (B, P, C) point clouds to one vector each."""

    def __init__(self, model: "PointTransformer", channels: int) -> None:
        super().__init__()
        stage_widths = [model.width * 2**stage for stage in range(model.stages)]
        self.neighbour_count = model.neighbours
        self.embed = build_mlp(channels, model.width)
        self.blocks = nn.ModuleList(PointBlock(width, channels, model.aggregation) for width in stage_widths)
        self.transitions = nn.ModuleList(TransitionDown(width, channels) for width in stage_widths[:-1])
        self.norm = nn.LayerNorm(stage_widths[-1])

    def forward(self, points: Tensor) -> Tensor:
        points = sort_points(points)
        x = self.blocks[0](self.embed(points), *find_neighbours(points, points, self.neighbour_count))
        for transition, block in zip(self.transitions, self.blocks[1:], strict=True):
            sampled_points = sample_farthest_points(points, points.shape[1] // DOWNSAMPLING_FACTOR)
            x = transition(x, *find_neighbours(sampled_points, points, self.neighbour_count))
            points = sampled_points
            x = block(x, *find_neighbours(points, points, self.neighbour_count))
        return self.norm(x).mean(dim=1)


@dataclass(frozen=True, kw_only=True)
class PointTransformer(Standalone):
    stages: Count
    neighbours: Count
    aggregation: Aggregation

    def network(self, channels: int) -> nn.Module:
        return PointNetwork(self, channels)

    def example_input(self, count: int) -> Tensor:
        return torch.randn(count, 3 * DOWNSAMPLING_FACTOR ** (self.stages - 1), 3)

    @property
    def output_width(self) -> int:
        return self.width * 2 ** (self.stages - 1)

"""PatchTST: Nie et al. 2023, "A Time Series is Worth 64 Words".

Each column is cut into overlapping patches and forecast alone, by one shared Transformer encoder. Departures:
layer norm in place of batch norm, whose statistics would depend on how an update is split over ranks; by
default the norm comes before each branch, which validated better on ETTh1; and no residual attention scores.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from seqlab.bounds import Count, Rate
from seqlab.errors import SeqlabError
from seqlab.layers.positions import LearnedPositions
from seqlab.layers.stack import Stack
from seqlab.layout import Layout
from seqlab.models.base import Forecaster, WindowShape
from seqlab.models.transformer import TransformerLayers


class PatchNetwork(nn.Module):
    def __init__(self, encoder: Stack, width: int, patch: int, stride: int, patch_count: int, horizon: int) -> None:
        super().__init__()
        self.patch = patch
        self.stride = stride
        self.embed = nn.Linear(patch, width)
        self.encoder = encoder
        self.head = nn.Linear(patch_count * width, horizon)

    def forward(self, history: Tensor) -> Tensor:
        series = rearrange(history, "b l c -> (b c) l")
        # Repeating the last value adds a patch, so that the newest steps are never cut off.
        series = torch.cat([series, series[:, -1:].expand(-1, self.stride)], dim=1)
        patches = series.unfold(1, self.patch, self.stride)  # (B * C, T, patch)
        layout = Layout.uniform(len(patches), patches.shape[1], history.device)
        states = self.encoder(self.embed(layout.unpad(patches)), layout)
        return rearrange(self.head(layout.pad(states).flatten(1)), "(b c) h -> b h c", b=len(history))


@dataclass(frozen=True, kw_only=True)
class PatchTST(Forecaster):
    width: Count
    layers: Count
    heads: Count
    ff_width: Count
    norm: Literal["pre", "post"]
    dropout: Rate
    patch: Count
    stride: Count

    def network(self, shape: WindowShape) -> nn.Module:
        if self.patch > shape.lookback:
            raise SeqlabError(f"model.patch={self.patch} must not exceed data.lookback={shape.lookback}. Lower it.")
        patch_count = (shape.lookback - self.patch) // self.stride + 2
        positions = LearnedPositions(self.width, patch_count, std=0.02)
        layers = map(self.transformer().encoder_layer, range(self.layers))
        encoder = Stack(positions, self.dropout, layers, nn.Identity())
        return PatchNetwork(encoder, self.width, self.patch, self.stride, patch_count, shape.horizon)

    def transformer(self) -> TransformerLayers:
        """Return the Transformer settings from which the encoder's layers are built."""
        return TransformerLayers(
            width=self.width,
            layers=self.layers,
            heads=self.heads,
            ff_width=self.ff_width,
            norm=self.norm,
            dropout=self.dropout,
            ff_dropout=self.dropout,
            # As in the paper.
            activation="gelu",
            bias=True,
            attention="full",
            scale_attention=True,
            attention_dropout=0.0,
            # The layers do not use these.
            positions="none",
            max_positions=1,
            window=1,
            block_links=[],
        )

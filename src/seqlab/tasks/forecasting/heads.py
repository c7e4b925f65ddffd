"""Input layers and heads with which a general architecture reads a window and produces a forecast.

Each forecaster maps `history` (B, lookback, columns), `calendar` (B, lookback + horizon, features) and, for teacher
forcing, `future` (B, horizon, targets) to a forecast of the same shape as `future`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.cache import Cache
from seqlab.layers.stack import Block
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Memory, WindowShape
from seqlab.models.decoding import create_cache, decode


class WindowEncoder(nn.Module):
    """A causal convolution over `kernel_size` steps, followed by the model's encoder."""

    def __init__(self, model: Architecture, feature_count: int, kernel_size: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.project = nn.Linear(feature_count * kernel_size, model.width)
        self.encoder = model.encoder()

    def forward(self, history: Tensor, calendar: Tensor) -> Memory:
        batch_size, lookback, _ = history.shape
        steps = torch.cat([history, calendar[:, :lookback]], dim=-1)
        padded = F.pad(steps, (0, 0, self.kernel_size - 1, 0))
        patches = padded.unfold(1, self.kernel_size, 1).flatten(2)  # (B, lookback, features * kernel_size)
        layout = Layout.uniform(batch_size, lookback, history.device)
        return self.encoder(self.project(layout.unpad(patches)), layout)


class DirectForecaster(nn.Module):
    """The encoder, and a linear head that outputs the whole horizon from its last state or from all of its states."""

    def __init__(
        self, reader: WindowEncoder, width: int, shape: WindowShape, future_column_count: int, *, uses_all_steps: bool
    ) -> None:
        super().__init__()
        self.reader = reader
        self.shape = shape
        self.uses_all_steps = uses_all_steps
        self.future_column_count = future_column_count
        step_count = shape.lookback if uses_all_steps else 1
        self.head = nn.Linear(width * step_count, shape.horizon * shape.targets)
        # Small weights start the forecast near the window's mean. A random forecast converges slowly.
        nn.init.normal_(self.head.weight, std=0.1 * self.head.in_features**-0.5)
        # The encoder sees the `data.future` columns only over the look-back. This MLP reads them over the horizon.
        self.ahead = None
        if future_column_count:
            self.ahead = nn.Sequential(
                nn.Linear(width + future_column_count, width), nn.GELU(), nn.Linear(width, shape.targets)
            )

    def forward(self, history: Tensor, calendar: Tensor, future: Tensor | None) -> Tensor:
        memory = self.reader(history, calendar)
        if self.uses_all_steps:
            features = memory.layout.pad(memory.states).flatten(1)
        elif memory.summary is not None:  # A backward recurrence ends on the first step, which the summary includes.
            features = memory.summary
        else:
            features = memory.layout.last(memory.states)
        forecast = self.head(features).view(-1, self.shape.horizon, self.shape.targets)
        if self.ahead is None:
            return forecast
        last_states = memory.layout.last(memory.states)[:, None].expand(-1, self.shape.horizon, -1)
        future_columns = calendar[:, self.shape.lookback :, -self.future_column_count :]
        return forecast + self.ahead(torch.cat([last_states, future_columns], dim=-1))

    def get_hidden_modules(self) -> list[nn.Module]:
        return [self.reader.encoder]


class AutoregressiveForecaster(nn.Module):
    """The encoder and the decoder, whose input is the true previous step in training, and its own forecast otherwise."""

    def __init__(self, reader: WindowEncoder, model: Architecture, shape: WindowShape, calendar_width: int) -> None:
        super().__init__()
        self.reader = reader
        self.shape = shape
        self.project = nn.Linear(shape.targets + calendar_width, model.width)
        self.decoder = model.decoder()
        self.head = nn.Linear(model.width, shape.targets)

    def forward(self, history: Tensor, calendar: Tensor, future: Tensor | None) -> Tensor:
        memory = self.reader(history, calendar)
        last_step = history[:, -1:, : self.shape.targets]
        horizon_calendar = calendar[:, self.shape.lookback :]
        if future is not None:
            previous_steps = torch.cat([last_step, future[:, :-1]], dim=1)
            return self._decode_steps(previous_steps, horizon_calendar, memory, cache=None, start=0)
        cache = create_cache(self.decoder, memory, self.head.in_features)
        steps = [last_step]
        for step in range(self.shape.horizon):
            start = 0 if cache is None else step
            previous_steps = torch.cat(steps[start:], dim=1)
            outputs = self._decode_steps(previous_steps, horizon_calendar[:, start : step + 1], memory, cache, start)
            steps.append(outputs[:, -1:])
        return torch.cat(steps[1:], dim=1)

    def _decode_steps(
        self, previous_steps: Tensor, calendar: Tensor, memory: Memory, cache: Cache | None, start: int
    ) -> Tensor:
        """Return the forecast that follows each of `previous_steps` (B, T, targets), from position `start` on."""
        batch_size, step_count, _ = previous_steps.shape
        layout = Layout.uniform(batch_size, step_count, previous_steps.device, start)
        inputs = self.project(layout.unpad(torch.cat([previous_steps, calendar], dim=-1)))
        return layout.pad(self.head(decode(self.decoder, inputs, layout, memory, cache)))

    def get_hidden_modules(self) -> list[nn.Module]:
        return [self.reader.encoder, self.decoder]


class TargetOnlyForecaster(nn.Module):
    """The network of a `Forecaster` model, whose only input is the history of the targets."""

    def __init__(self, network: nn.Module, target_count: int) -> None:
        super().__init__()
        self.network = network
        self.target_count = target_count

    def forward(self, history: Tensor, calendar: Tensor, future: Tensor | None) -> Tensor:
        return self.network(history[:, :, : self.target_count])

    def get_hidden_modules(self) -> list[nn.Module]:
        return [module for module in self.network.modules() if isinstance(module, Block)]

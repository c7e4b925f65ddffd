"""The base classes of models. A model's base classes determine which tasks can wrap it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from seqlab.bounds import Count
from seqlab.errors import SeqlabError
from seqlab.layers.positions import LearnedPositions, SinusoidalPositions
from seqlab.layers.stack import Stack
from seqlab.layout import Layout


@dataclass
class Memory:
    """The encoder output, which the decoder attends to."""

    states: Tensor  # (N, D)
    layout: Layout
    summary: Tensor | None = None  # (B, D) one vector per source, if the encoder computes one
    embedded: Tensor | None = None  # (N, D) the encoder's input, for decoders that read it too

    def select_sources(self, indices: Tensor) -> Self:
        """Return the sources `indices`. The padded length is unchanged, so that cached keys keep their shape."""
        layout = Layout.of(self.layout.lengths[indices], self.layout.padded_length)
        states = layout.unpad(self.layout.pad(self.states)[indices])
        summary = None
        if self.summary is not None:
            summary = self.summary[indices]
        embedded = None
        if self.embedded is not None:
            embedded = layout.unpad(self.layout.pad(self.embedded)[indices])
        return replace(self, states=states, layout=layout, summary=summary, embedded=embedded)

    def repeat_for_beams(self, layout: Layout) -> Self:
        """Repeat each source once for each of its hypotheses in the decoder's `layout`."""
        beam_size = layout.count // self.layout.count
        if beam_size == 1:
            return self
        return self.select_sources(torch.arange(layout.count, device=self.states.device) // beam_size)

    def get_beam_summaries(self, layout: Layout) -> Tensor:
        """Return `summary` (B * K, D), repeated for each of a source's K hypotheses in the decoder's `layout`."""
        assert self.summary is not None, "This decoder needs an encoder that sets `Memory.summary`."
        return self.summary.repeat_interleave(layout.count // self.layout.count, dim=0)


class StackEncoder(nn.Module):
    """An encoder whose memory is only the output of `stack`."""

    def __init__(self, stack: nn.Module) -> None:
        super().__init__()
        self.stack = stack

    def forward(self, x: Tensor, layout: Layout) -> Memory:
        return Memory(self.stack(x, layout), layout)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model config, selected with `model=`. Its fields are the settings, and its methods build the modules."""

    is_trainable: ClassVar[bool] = True  # False for a baseline that takes no gradient steps and needs no seed.

    @property
    def max_sequence_length(self) -> int | None:
        """The maximum number of steps in an input, or None if there is no limit."""
        return None

    def check_network(self, build_network: Callable[[], nn.Module]) -> None:
        """Before a new run, raise if the module that `build_network` returns does not apply these settings."""


@dataclass(frozen=True, kw_only=True)
class Network(Model):
    """A model that maps vectors to vectors. The subclasses below determine its tasks."""

    width: Count


@dataclass(frozen=True, kw_only=True)
class PositionalNetwork(Network):
    """A network that has a position encoding."""

    positions: Literal["sinusoidal", "learned", "rotary", "alibi", "t5", "none"]
    max_positions: Count

    @property
    def max_sequence_length(self) -> int | None:
        return self.max_positions if self.positions == "learned" else None

    @property
    def has_attention_positions(self) -> bool:
        """Whether `positions` act inside self-attention, and are not added to the inputs."""
        return self.positions in ("rotary", "alibi", "t5")

    def position_encoding(self) -> nn.Module | None:
        """Build the position encoding that is added to the inputs, or return None if there is none."""
        if self.positions == "learned":
            return LearnedPositions(self.width, self.max_positions)
        if self.positions == "sinusoidal":
            return SinusoidalPositions()
        return None

    def check_network(self, build_network: Callable[[], nn.Module]) -> None:
        """Raise if `positions` act inside self-attention, and the network or one of its stacks has none."""
        if not self.has_attention_positions:
            return
        network = build_network()
        modules_to_check = {"this model": network}
        for name, module in network.named_modules():
            if isinstance(module, Stack) and module.expects_attention_positions:
                modules_to_check[name] = module
        for name, module in modules_to_check.items():
            if not any(map(_applies_attention_positions, module.modules())):
                raise SeqlabError(
                    f"model.positions={self.positions} acts inside self-attention, but {name} has no self-attention "
                    "that applies it, and so would get no positions. Choose sinusoidal, learned or none. If a module "
                    "of yours applies them, give it the attribute `rotary = True` or `position_bias`."
                )


def _applies_attention_positions(module: nn.Module) -> bool:
    return bool(getattr(module, "rotary", False)) or getattr(module, "position_bias", None) is not None


@dataclass(frozen=True, kw_only=True)
class Encoding(Network, ABC):
    """An encoder config. The model can classify, and predict masked tokens."""

    @abstractmethod
    def encoder(self) -> nn.Module:
        """Build the encoder: a module `(x (N, D), layout) -> Memory`."""


@dataclass(frozen=True, kw_only=True)
class Generative(Network, ABC):
    """A decoder-only config. The model can continue text."""

    @abstractmethod
    def decoder_only(self) -> nn.Module:
        """Build a decoder like that of `Architecture.decoder`, whose `memory` is always None."""


@dataclass(frozen=True, kw_only=True)
class Architecture(Encoding):
    """An encoder-decoder config. The model can also translate and forecast."""

    # True if the decoder defines the model, so that a task should use it even where an encoder alone would do.
    prefers_autoregressive_head: ClassVar[bool] = False

    @abstractmethod
    def decoder(self) -> nn.Module:
        """Build the decoder: a causal module `(y (N, D), layout, memory, cache or None) -> (N, D)`.

        Each source in `memory` may have K adjacent sequences in `y`, which are its hypotheses. With a cache, `y` has
        only the newest token of each. The cache is optional: if `forward` has no such parameter, or ignores it,
        then search decodes each whole prefix again, and repeats each source for each of its hypotheses.
        """


@dataclass(frozen=True, kw_only=True)
class Standalone(Network, ABC):
    """The config of a network that takes whole inputs, such as images or point clouds, and not embedded sequences."""

    @abstractmethod
    def network(self, channels: int) -> nn.Module:
        """Build a module `(B, ..., channels) -> (B, ..., output_width)`. A classifier needs (B, output_width)."""

    @abstractmethod
    def example_input(self, count: int) -> Tensor:
        """Return a random batch of `count` small inputs, on which `seqlab check` tests the network."""

    @property
    def output_width(self) -> int:
        return self.width


class WordTable(nn.Module, ABC):
    """The lexical translation table of a `Lexicon`."""

    @abstractmethod
    def solve(self, batches: Iterable[Sequence[Sequence[str]]]) -> None:
        """Fit the table on `batches` of (source, target) pairs."""

    @abstractmethod
    def translate(self, line: str) -> str: ...

    @abstractmethod
    def loss(self, batch: Sequence[Sequence[str]]) -> tuple[float, int]:
        """Return the summed negative log-likelihood of the targets of `batch`, and their word count."""


@dataclass(frozen=True, kw_only=True)
class Lexicon(Model, ABC):
    """A translation model without a network, which reads text with no subword tokeniser."""

    is_trainable = False

    @abstractmethod
    def table(self) -> WordTable:
        """Build the table, which is not yet fitted."""


@dataclass(frozen=True)
class WindowShape:
    lookback: int
    horizon: int
    targets: int  # The number of target columns, which come before the other columns.
    season: int


@dataclass(frozen=True, kw_only=True)
class Forecaster(Model, ABC):
    """A channel-independent model for series only: it forecasts each target from that target's history."""

    takes_raw_windows: ClassVar[bool] = False  # True if the task must not normalise each window for it.

    @abstractmethod
    def network(self, shape: WindowShape) -> nn.Module:
        """Build a module `history (B, lookback, targets) -> (B, horizon, targets)`.

        A module that is fitted in closed form, or starts from such a fit, also has a method
        `solve(batches of (history, future, observed))`. That gets the windows before they are normalised.
        """

"""The contracts of models that do not consist of encoders and decoders."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.harness.checks.module_contracts import (
    LEARNING_DESCRIPTION,
    RELOAD_DESCRIPTION,
    Inputs,
    ModuleContracts,
    ToyTask,
    find_first_different_row,
)
from seqlab.harness.checks.results import Contract, ContractViolation
from seqlab.models.base import Forecaster, Lexicon, Standalone, WindowShape

_BATCH_SIZE = 3
_WINDOW_SHAPE = WindowShape(lookback=48, horizon=4, targets=2, season=12)
_SENTENCE_PAIRS = [("red house", "rotes Haus"), ("red book", "rotes Buch"), ("old book", "altes Buch")]


class TensorInputContracts(ModuleContracts):
    """The contracts of a network whose input is a single tensor with the examples on axis 0.

    `is_trainable` is False for a network that takes no gradient updates.
    """

    def __init__(self, network_name: str, is_trainable: bool) -> None:
        super().__init__(network_name)
        self.is_trainable = is_trainable

    def __iter__(self) -> Iterator[Contract]:
        yield self.make_batch_independence_contract()
        yield self.make_contract(RELOAD_DESCRIPTION, self.check_reload)
        if self.is_trainable:
            yield from self.make_training_contracts()
            yield self.make_contract(LEARNING_DESCRIPTION, self.check_learning)

    def check_batch_independence(self) -> None:
        network = self.build_float64_network()
        (batch,) = self.make_inputs(torch.float64)
        batched_output = network(batch)
        unbatched_output = torch.cat([network(example) for example in batch.split(1)])
        index = find_first_different_row(batched_output, unbatched_output)
        if index is not None:
            raise ContractViolation(
                f"The output for example {index} in a batch of {len(batch)} differs from its output in a batch of 1. "
                "Check for a reduction, such as a mean, over axis 0."
            )


def _make_sine_windows(batch_size: int) -> tuple[Tensor, Tensor]:
    """Return the histories (B, lookback, targets) and futures (B, horizon, targets) of sines with random phases."""
    shape = _WINDOW_SHAPE
    phases = shape.season * torch.rand(batch_size, 1, shape.targets)
    steps = torch.arange(shape.lookback + shape.horizon)[:, None] + phases
    values = (2 * math.pi / shape.season * steps).sin()
    return values[:, : shape.lookback], values[:, shape.lookback :]


class ForecasterContracts(TensorInputContracts):
    def __init__(self, model: Forecaster) -> None:
        super().__init__("forecaster", model.is_trainable)
        self.model = model

    def build_network(self) -> nn.Module:
        """Build the network, fit it if it has a closed-form `solve`, and check the shape of its forecast."""
        network = self.model.network(_WINDOW_SHAPE)
        history, future = _make_sine_windows(64)
        solve = getattr(network, "solve", None)
        if solve is not None:
            is_observed = torch.ones_like(future, dtype=torch.bool)
            solve([(history, future, is_observed)])
        forecast = network.eval()(history)
        if forecast.shape != future.shape:
            raise ContractViolation(
                f"The forecast has shape {tuple(forecast.shape)}, but (B, horizon, targets) = {tuple(future.shape)} "
                "is expected."
            )
        return network

    def make_inputs(self, dtype: torch.dtype) -> Inputs:
        history, _ = _make_sine_windows(_BATCH_SIZE)
        return (history.to(dtype),)

    def make_toy_task(self, network: nn.Module) -> ToyTask:
        def compute_loss() -> Tensor:
            history, future = _make_sine_windows(16)
            return F.mse_loss(network(history), future)

        return ToyTask("continue a sine wave", network, compute_loss, target_loss=0.1)


class StandaloneContracts(TensorInputContracts):
    def __init__(self, model: Standalone) -> None:
        super().__init__("network", is_trainable=True)
        self.model = model

    def build_network(self) -> nn.Module:
        feature_count = self.model.example_input(1).shape[-1]
        return self.model.network(feature_count)

    def make_inputs(self, dtype: torch.dtype) -> Inputs:
        return (self.model.example_input(_BATCH_SIZE).to(dtype),)

    def make_toy_task(self, network: nn.Module) -> ToyTask:
        """Return the task of mapping one input to a vector of random signs, and its negative to the opposite signs."""
        x = self.model.example_input(1)
        target = torch.randn(self.model.output_width).sign()
        output_width = network(x).shape[-1]
        if output_width != self.model.output_width:
            raise ContractViolation(
                f"The output has {output_width} features, but the model's `output_width` is {self.model.output_width}."
            )

        def compute_loss() -> Tensor:
            positive_output, negative_output = network(torch.cat([x, -x]))
            squared_errors = (positive_output - target).square() + (negative_output + target).square()
            return squared_errors.mean() / 2

        return ToyTask("distinguish an input from its negative", network, compute_loss, target_loss=0.2)


class LexiconContracts:
    """The contracts of a word-by-word translation table, which takes strings and is fitted without gradients."""

    def __init__(self, model: Lexicon) -> None:
        self.model = model

    def __iter__(self) -> Iterator[Contract]:
        yield Contract(f"The lexicon {LEARNING_DESCRIPTION}", self.check_learning)
        yield Contract(f"The lexicon {RELOAD_DESCRIPTION}", self.check_reload)

    def check_learning(self) -> None:
        table = self.model.table()
        table.solve([_SENTENCE_PAIRS])
        translation = table.translate("old house")
        if translation != "altes Haus":
            raise ContractViolation(
                f"After fitting on {_SENTENCE_PAIRS}, the translation of 'old house' is {translation!r}, but "
                "'altes Haus' is expected."
            )

    def check_reload(self) -> None:
        original = self.model.table()
        reloaded = self.model.table()
        original.solve([_SENTENCE_PAIRS])
        reloaded.load_state_dict(original.state_dict())
        for source, _ in _SENTENCE_PAIRS:
            if reloaded.translate(source) != original.translate(source):
                raise ContractViolation(
                    f"A second table with the same state dict gave a different translation of {source!r}. Store "
                    "everything that `solve` learns in buffers."
                )

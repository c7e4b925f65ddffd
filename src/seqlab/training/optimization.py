"""The `optim` settings: the optimiser, its parameter groups, and the learning rate at each update."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Le, Len
from torch import nn
from torch.optim import Optimizer

from seqlab.bounds import NonNegative, Positive, Rate, Whole
from seqlab.training.optimizer import MuonAdamW

UnitInterval = Annotated[NonNegative, Le(1)]
ParameterGroup = dict[str, Any]

# The end points of torch's OneCycleLR, as multiples of the peak learning rate.
_ONE_CYCLE_START = 1 / 25
_ONE_CYCLE_END = 1 / 25e4


@dataclass(frozen=True, kw_only=True)
class Optimization:
    """Optimiser config: AdamW on every parameter."""

    extended_at: list[int]  # The lengths of any shorter runs that this one extends. It is not a setting.
    lr: Positive
    schedule: Literal["linear", "cosine", "inverse_sqrt", "one_cycle", "constant"]
    warmup: Whole | None
    warmup_share: UnitInterval
    decay_share: UnitInterval
    weight_decay: NonNegative
    betas: Annotated[list[Rate], Len(2, 2)]
    eps: Positive

    def build(self, groups: list[ParameterGroup]) -> Optimizer:
        """Build the optimiser. Override this for another one. `MuonAdamW` is AdamW for a group without `momentum`."""
        defaults = {"lr": self.lr, "weight_decay": self.weight_decay, "betas": self.betas, "eps": self.eps}
        return MuonAdamW(groups, defaults)

    def lr_scale(self, name: str) -> float:
        """Return the learning rate multiplier of the parameter `name`."""
        return 1.0

    def build_groups(
        self, parameters: list[nn.Parameter], hidden_parameters: list[nn.Parameter]
    ) -> list[ParameterGroup]:
        """Divide `parameters` into groups. `hidden_parameters` are those of the task's `hidden_modules`."""
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]

    def build_scaled_groups(self, network: nn.Module, hidden_parameters: list[nn.Parameter]) -> list[ParameterGroup]:
        """Return the groups of `build_groups`, once for each value of `lr_scale`."""
        parameters_by_scale: dict[float, list[nn.Parameter]] = {1.0: []}
        for name, parameter in network.named_parameters():
            parameters_by_scale.setdefault(self.lr_scale(name), []).append(parameter)
        groups = []
        for scale, parameters in parameters_by_scale.items():
            for group in self.build_groups(parameters, hidden_parameters):
                if scale != 1:
                    group = group | {"lr": scale * group.get("lr", self.lr)}
                groups.append(group)
        return groups

    def get_warmup_updates(self, total_updates: float) -> int:
        if self.warmup is not None:
            return self.warmup
        return round(self.warmup_share * total_updates)

    @property
    def unused_settings(self) -> tuple[str, ...]:
        """The fields that have no effect, given the others."""
        if self.schedule in ("linear", "cosine"):
            return ()
        return ("decay_share",)

    def rate(self, update: int, total: float) -> float:
        """Return the learning rate at `update`, counted from 1, in a run of `total` updates.

        Override this for another schedule.
        """
        warmup = self.get_warmup_updates(total)
        if self.schedule == "one_cycle":  # Smith and Topin 2018, without the momentum cycle.
            if update <= warmup:
                return self.lr * _interpolate_cosine(_ONE_CYCLE_START, 1, (update - 1) / max(warmup - 1, 1))
            return self.lr * _interpolate_cosine(1, _ONE_CYCLE_END, (update - warmup) / (total - warmup))
        if update <= warmup:
            return self.lr * update / warmup
        if self.schedule == "inverse_sqrt":
            return self.lr * math.sqrt(max(warmup, 1) / update)
        if self.schedule == "constant":
            return self.lr
        # The learning rate is constant until `decay_start`, and would reach 0 at update `total + 1`.
        decay_start = max(warmup, total * (1 - self.decay_share))
        progress = max(0, update - decay_start) / (total + 1 - decay_start)
        if self.schedule == "linear":
            return self.lr * (1 - progress)
        return self.lr * _interpolate_cosine(1, 0, progress)


@dataclass(frozen=True, kw_only=True)
class Muon(Optimization):
    """Optimiser config: Muon on the hidden matrices and stacks of matrices, and AdamW on all other parameters."""

    momentum: Rate

    def build_groups(
        self, parameters: list[nn.Parameter], hidden_parameters: list[nn.Parameter]
    ) -> list[ParameterGroup]:
        included = set(parameters)
        matrices: dict[nn.Parameter, None] = {}  # An ordered set, because a tied weight occurs twice.
        for weight in hidden_parameters:
            if weight in included and _is_matrix_or_stack(weight):
                matrices[weight] = None
        adamw_parameters = [parameter for parameter in parameters if parameter not in matrices]
        return [{"params": list(matrices), "momentum": self.momentum}, *super().build_groups(adamw_parameters, [])]

    def build_scaled_groups(self, network: nn.Module, hidden_parameters: list[nn.Parameter]) -> list[ParameterGroup]:
        """Exclude the kernels of 1-D convolutions from `hidden_parameters`. They have the shape of a stack of matrices."""
        kernels = set[nn.Parameter]()
        for module in network.modules():
            if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                kernels.update(weight for weight in module.parameters() if weight.ndim == 3)
        return super().build_scaled_groups(network, [weight for weight in hidden_parameters if weight not in kernels])


def _is_matrix_or_stack(weight: nn.Parameter) -> bool:
    """Return whether `weight` is a matrix, or a batch of matrices (count, rows, columns), with no dimension of 1.

    A dimension of size 1 marks a broadcast gain, bias or table.
    """
    return weight.ndim == 2 or (weight.ndim == 3 and min(weight.shape) > 1)


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2

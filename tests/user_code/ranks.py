"""Tasks whose ranks do not all do the same."""

import os
import signal

import torch
from torch import nn

from seqlab.tasks.translation import Translation


class FailingRank(Translation):
    def loss(self, batch):
        if self.global_rank == 1 and self.global_step == 1:
            raise ZeroDivisionError("planted")
        return super().loss(batch)


class KilledRank(Translation):
    def loss(self, batch):
        if self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(batch)


class UnusedParameter(Translation):
    """It saves the gradients of every update to gradients.pt."""

    def start_from_data(self, data):
        self.unused = nn.Parameter(torch.ones(2, 2))
        self.gradients = []

    def on_before_optimizer_step(self, optimizer):
        gradients = {}
        for name, parameter in self.named_parameters():
            if parameter.grad is not None:
                gradients[name] = parameter.grad.clone()
        self.gradients.append(gradients)
        if self.global_rank == 0:
            torch.save(self.gradients, "gradients.pt")


class Experts(UnusedParameter):
    """Each micro-batch uses one of five experts."""

    def start_from_data(self, data):
        super().start_from_data(data)
        self.experts = nn.ParameterList(torch.ones(1) for _ in range(5))

    def output_loss(self, states, targets):
        return super().output_loss(states * self.experts[int(targets.sum()) % 5], targets)

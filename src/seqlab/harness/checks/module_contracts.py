"""The contracts that apply to every `nn.Module` that a model builds, whatever its inputs are."""

import io
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqlab.fast.graphs import NotCapturable, check_no_host_sync
from seqlab.harness.checks.kernels import compare_kernels
from seqlab.harness.checks.results import Contract, ContractViolation, PerformanceWarning
from seqlab.layers.kernels import Kernel

RELOAD_DESCRIPTION = "reloads to the same outputs"
LEARNING_DESCRIPTION = "learns a tiny task"

_MAX_UPDATES = 600
_WARMUP_UPDATES = 20
_LOSS_WINDOW = 5  # The number of consecutive losses that must be below a toy task's `target_loss`.

Inputs = tuple[Any, ...]  # The positional arguments of a network's `forward`.


@dataclass
class ToyTask:
    """A task that any correct network learns within `_MAX_UPDATES` updates."""

    description: str  # Completes the sentence "The network did not learn to ...".
    module: nn.Module  # The network, with any embedding and output layer that the task adds.
    compute_loss: Callable[[], Tensor]  # Runs `module` on the next batch.
    target_loss: float


def find_first_different_row(actual: Tensor, expected: Tensor) -> int | None:
    """Return the first index on axis 0 at which the tensors differ, or None.

    The tolerance allows for layers that compute in float32 inside a float64 network.
    """
    is_close = torch.isclose(actual, expected, rtol=1e-5, atol=1e-6)
    is_row_close = is_close.reshape(len(actual), -1).all(dim=1)
    if is_row_close.all():
        return None
    return int((~is_row_close).nonzero()[0])


class ModuleContracts(ABC):
    """The contracts of one kind of network. A subclass builds the network and its inputs, and lists the contracts.

    Each test builds a new network, so it may change the weights or register hooks.
    """

    bf16_input_dtypes: tuple[torch.dtype, ...] = (torch.float32,)  # The dtypes that inputs have under autocast.

    def __init__(self, network_name: str) -> None:
        self.network_name = network_name

    @abstractmethod
    def __iter__(self) -> Iterator[Contract]: ...

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Return a randomly initialised float32 network."""

    @abstractmethod
    def make_inputs(self, dtype: torch.dtype) -> Inputs:
        """Return a small random batch of `dtype`."""

    @abstractmethod
    def make_toy_task(self, network: nn.Module) -> ToyTask: ...

    @abstractmethod
    def check_batch_independence(self) -> None:
        """Check that the output for an example does not depend on the other examples in its batch."""

    def make_fast_path_inputs(self) -> list[Inputs]:
        """Return float64 batches that together reach every fast path."""
        return [self.make_inputs(torch.float64)]

    def build_float64_network(self) -> nn.Module:
        """Return a network in float64 and in eval mode, for tests that compare outputs."""
        return self.build_network().double().eval()

    def make_contract(self, predicate: str, test: Callable[[], None]) -> Contract:
        """Return the contract of `test`, described as "The <network_name> <predicate>"."""
        return Contract(f"The {self.network_name} {predicate}", test)

    def make_batch_independence_contract(self) -> Contract:
        return self.make_contract("gives the same output alone and in a batch", self.check_batch_independence)

    def make_training_contracts(self) -> list[Contract]:
        """Return the contracts of one forward and backward pass."""
        return [
            self.make_contract(
                "gives the same output by its fast paths as by their definitions", self.check_fast_paths
            ),
            self.make_contract("trains in bf16", self.check_bf16_training),
            self.make_contract("can be captured in a CUDA graph", self.check_graph_capture),
            self.make_contract("gives every parameter a gradient", self.check_gradients),
        ]

    def check_fast_paths(self) -> None:
        """Check that attention kernels and fused layers agree with their reference implementations."""
        for inputs in self.make_fast_path_inputs():
            network = self.build_float64_network()
            with torch.no_grad():
                _compare_attention_kernels(network, inputs)
                _compare_fused_layers(network.train(), inputs)

    def check_bf16_training(self) -> None:
        """Check that the output and the gradients are finite under bf16 autocast, which is the default on a GPU."""
        network = self.build_network().train()
        for dtype in self.bf16_input_dtypes:
            inputs = self.make_inputs(dtype)
            # oneDNN's LSTM raises an error on a CPU without bf16 support, even if the model is correct.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                with torch.autocast("cpu", torch.bfloat16):
                    output = network(*inputs)
                output.float().square().mean().backward()

            gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
            for tensor in (output, *gradients):
                if not tensor.isfinite().all():
                    raise ContractViolation(
                        "Under bf16 autocast, the output or a gradient contains NaN or infinity. Compute sums and "
                        "divisions in float32."
                    )

    def check_graph_capture(self) -> None:
        """Check on the CPU that a forward and backward pass does nothing that a CUDA graph cannot record."""
        network = self.build_network().train()
        inputs = self.make_inputs(torch.float32)
        try:
            check_no_host_sync(lambda: network(*inputs).sum().backward())
        except NotCapturable as error:
            raise PerformanceWarning(f"It will train without CUDA graphs, because {error}.") from error

    def check_gradients(self) -> None:
        """Check that every trainable parameter gets a finite gradient that is not all zero."""
        network = self.build_float64_network().train()
        inputs = self.make_inputs(torch.float64)
        for parameter in network.parameters():
            if not parameter.any():  # A zero-initialised layer blocks gradients only until its first update.
                nn.init.normal_(parameter, std=0.1)
        output = network(*inputs)
        (output * torch.randn_like(output)).sum().backward()

        unused_names = []
        non_finite_names = []
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad:
                continue
            if parameter.grad is None or not parameter.grad.any():
                unused_names.append(name)
            elif not parameter.grad.isfinite().all():
                non_finite_names.append(name)
        if unused_names:
            raise ContractViolation(
                f"No gradient reached {', '.join(unused_names[:5])}. Use each parameter in `forward` or remove it: "
                "DDP raises an error for unused parameters."
            )
        if non_finite_names:
            raise ContractViolation(
                f"The gradient of {non_finite_names[0]} contains NaN or infinity. The usual cause is a softmax over a "
                "row in which every key is masked."
            )

    def check_reload(self) -> None:
        """Check that a second network gives identical outputs after it loads the saved state dict of the first."""
        original = self.build_float64_network()
        reloaded = self.build_float64_network()
        buffer = io.BytesIO()
        torch.save(original.state_dict(), buffer)
        buffer.seek(0)
        reloaded.load_state_dict(torch.load(buffer, weights_only=True))

        inputs = self.make_inputs(torch.float64)
        with torch.no_grad():
            is_equal = torch.equal(reloaded(*inputs), original(*inputs))
        if not is_equal:
            raise ContractViolation(
                "A second network with the same state dict gave a different output. Register each tensor as a "
                "Parameter or a buffer."
            )

    def check_learning(self) -> None:
        """Check that AdamW reduces the loss of the toy task to its `target_loss`."""
        task = self.make_toy_task(self.build_network().train())
        optimizer = torch.optim.AdamW(task.module.parameters(), fused=True)
        recent_losses = deque[float](maxlen=_LOSS_WINDOW)
        for update in range(1, _MAX_UPDATES + 1):
            loss = task.compute_loss()
            recent_losses.append(loss.item())
            if update > _LOSS_WINDOW and max(recent_losses) < task.target_loss:
                return
            peak_lr = min(1e-2, 0.3 / _get_max_layer_width(task.module))
            optimizer.param_groups[0]["lr"] = peak_lr * min(1, update / _WARMUP_UPDATES)
            loss.backward()
            nn.utils.clip_grad_norm_(task.module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        raise ContractViolation(
            f"The network did not learn to {task.description}: after {_MAX_UPDATES} updates the loss is "
            f"{recent_losses[-1]:.2f}, but it should stay below {task.target_loss}."
        )


def _compare_attention_kernels(network: nn.Module, inputs: Inputs) -> None:
    kernels = [module for module in network.modules() if isinstance(module, Kernel)]
    compare_kernels(kernels, lambda: network(*inputs))


def _compare_fused_layers(network: nn.Module, inputs: Inputs) -> None:
    """Compare fused layers with the unfused implementation, which they use when a submodule has a forward hook."""
    with torch.random.fork_rng(devices=[]):
        fused_output = network(*inputs)
    for module in network.modules():
        module.register_forward_hook(lambda *_: None)
    if find_first_different_row(fused_output, network(*inputs)) is not None:
        raise ContractViolation(
            "In training mode and with the same seed, the fused layers gave a different output than calling their "
            "submodules one by one."
        )


def _get_max_layer_width(module: nn.Module) -> int:
    """Return the largest layer width in `module`, where a layer's width is the smallest dimension of its weight."""
    return max(min(parameter.shape) for parameter in module.parameters() if parameter.ndim > 1)

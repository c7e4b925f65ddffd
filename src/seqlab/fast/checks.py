"""Compare each built-in fast path with the reference code that it replaces, on small random inputs.

An override in a subclass turns a fast path off. An edit to the reference code itself does not, so training would
silently ignore it. These checks run on the CPU before training, and raise an error for such an edit.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqlab.errors import SeqlabError
from seqlab.fast.feed_forward import can_fuse
from seqlab.fast.output_loss import compute_chunked_cross_entropy
from seqlab.layers.kernels import Kernel

_ROW_COUNT = 8
_HEAD_DIM = 8
_MAX_LENGTH = 1_024


def check_modules(network: nn.Module) -> None:
    """Check the first attention kernel and the first feed-forward network of each built-in class in `network`."""
    checked_classes = set()
    for module in network.modules():
        if type(module) in checked_classes:
            continue
        if isinstance(module, Kernel) and all(map(_is_builtin_layer, module.modules())):
            _check_kernel(module)
        elif can_fuse(module):
            _check_feed_forward(module)
        else:
            continue
        checked_classes.add(type(module))


def check_output_loss(token_losses: Callable[[Tensor, Tensor], Tensor], vocab_size: int, smoothing: float) -> None:
    """Compare the chunked cross-entropy with `token_losses(logits, targets)`."""
    with _use_fixed_seed():
        states = torch.randn(_ROW_COUNT, _HEAD_DIM)
        weight = torch.randn(vocab_size, _HEAD_DIM)
        targets = torch.randint(vocab_size, (_ROW_COUNT,))
        targets[0] = (weight @ states[0]).argmax()  # A focal loss differs only where the target is probable.
        expected = token_losses(states @ weight.T, targets).sum()
    actual, _ = compute_chunked_cross_entropy(states, weight, targets, smoothing)
    _check_close(actual, expected, "TokenTask.token_losses", "the branch in `TokenTask.output_loss` that skips it")


def _is_builtin_layer(module: nn.Module) -> bool:
    """A user's module may reject the random inputs, or keep state."""
    return isinstance(module, nn.Embedding) or type(module).__module__.startswith("seqlab.layers.")


def _check_kernel(kernel: Kernel) -> None:
    head_count = 2
    position_bias = getattr(kernel, "position_bias", None)
    if position_bias is not None:
        head_count = len(position_bias(torch.zeros(1, 1, dtype=torch.long)))
    length = min(4 * getattr(kernel, "size", 4), _MAX_LENGTH)  # A sparse kernel needs several blocks.
    with _use_fixed_seed(), _set_training(kernel, False):
        q, k, v = torch.randn(3, 1, head_count, length, _HEAD_DIM)
        for causal in (False, True):
            expected = kernel.weights(q, k, None, causal) @ v
            actual = kernel.forward(q, k, v, None, causal)
            name = type(kernel).__name__
            _check_close(
                actual, expected, f"{name}.weights or a method that it calls", f"the fast path in `{name}.forward`"
            )


def _check_feed_forward(feed_forward: Any) -> None:
    fused_forward = type(feed_forward).forward
    outputs = []
    for forward in (fused_forward, inspect.unwrap(fused_forward)):
        with _use_fixed_seed(), _set_training(feed_forward.dropout, True):
            outputs.append(forward(feed_forward, torch.randn(_ROW_COUNT, feed_forward.expand.in_features)))
    _check_close(outputs[0], outputs[1], "FeedForward.forward", "its decorator `fuse_relu_and_dropout`")


def _check_close(actual: Tensor, expected: Tensor, reference_name: str, fast_path_name: str) -> None:
    if not torch.allclose(actual, expected, rtol=1e-4, atol=1e-3, equal_nan=True):
        raise SeqlabError(
            f"{reference_name} was edited, but training runs a fast path in its place, which would ignore the edit. "
            f"Move the edit to an override in a subclass, or remove {fast_path_name}."
        )


@contextmanager
def _use_fixed_seed() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@contextmanager
def _set_training(module: nn.Module, mode: bool) -> Iterator[None]:
    previous_mode = module.training
    module.training = mode
    try:
        yield
    finally:
        module.training = previous_mode

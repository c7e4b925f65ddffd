"""Compare the `forward` of attention kernels with the reference computation from their `weights`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from seqlab.harness.checks.results import ContractViolation
from seqlab.layers.kernels import Kernel, bind_kernel_arguments


def compare_kernels(kernels: list[Kernel], run_forward: Callable[[], object]) -> None:
    """Call `run_forward`, and raise an exception if the output of one of `kernels` differs from `weights(...) @ v`."""
    with ExitStack() as hooks:
        for kernel in kernels:
            hooks.enter_context(kernel.register_forward_hook(_check_kernel_output, with_kwargs=True))
        run_forward()


def _check_kernel_output(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
    q, k, v, key_mask, causal = bind_kernel_arguments(*args, **kwargs)
    expected = kernel.weights(q, k, key_mask, causal) @ v
    tolerance = 1e-6 if q.dtype == torch.float64 else 1e-3
    if not torch.allclose(output, expected, rtol=10 * tolerance, atol=tolerance):
        raise ContractViolation(
            f"With {k.shape[-2]} keys, {type(kernel).__name__}.forward differs from `weights(...) @ v`. Training calls "
            "`forward`, and inspection calls `weights`. Implement your change in `weights`, and do not override "
            "`forward`."
        )

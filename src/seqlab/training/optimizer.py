"""AdamW (Loshchilov and Hutter 2019) and Muon (Jordan et al. 2024) as one optimiser."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each matrix near 1, by Newton-Schulz steps in `dtype`.

    `matrices` has the shape (count, rows, columns), with rows <= columns.
    """
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    _, rows, columns = x.shape
    if columns < 2 * rows or dtype == torch.bfloat16:
        for _ in range(_NEWTON_SCHULZ_STEPS):
            x = _compute_newton_schulz_factor(x @ x.mT) @ x
        return x.to(matrices.dtype)

    # For a wide x it is cheaper to multiply the square factors and apply their product once. bf16 is too imprecise.
    gram = x @ x.mT
    factor = _compute_newton_schulz_factor(gram)
    product = factor
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _compute_newton_schulz_factor(gram)
        product = factor @ product
    return (product @ x).to(matrices.dtype)


def _compute_newton_schulz_factor(gram: Tensor) -> Tensor:
    """Return a I + b G + c G G for each Gram matrix G. One step multiplies x by it."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


class MuonAdamW(torch.optim.Optimizer):
    """Applies Muon to the groups that have a `momentum`, and AdamW to the others.

    It is one object because Lightning's automatic optimisation supports only one. It also allows gradient clipping
    with AdamW's fused kernel, which Lightning rejects for torch's class.
    """

    orthogonalizes_in_bf16 = (
        False  # Whether Muon orthogonalises in bf16, which is precise enough and, on some hardware, faster.
    )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            gradients = [parameter.grad for parameter in parameters]
            if "momentum" in group:
                self._apply_muon(parameters, gradients, group)
            else:
                self._apply_adamw(parameters, gradients, group)
        return loss

    def _get_state(self, parameters: list[Tensor], name: str, *, is_scalar: bool = False) -> list[Tensor]:
        """Return each parameter's state tensor `name`, which starts as zeros."""
        tensors = []
        for parameter in parameters:
            state = self.state[parameter]
            if name not in state:
                state[name] = parameter.new_zeros(() if is_scalar else parameter.shape)
            tensors.append(state[name])
        return tensors

    def _apply_adamw(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        adamw(
            parameters,
            gradients,
            exp_avgs=self._get_state(parameters, "exp_avg"),
            exp_avg_sqs=self._get_state(parameters, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            # The key is "updates", because `load_state_dict` would leave a tensor named "step" on the CPU.
            state_steps=self._get_state(parameters, "updates", is_scalar=True),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )

    def _apply_muon(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        momenta = self._get_state(parameters, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        directions = torch._foreach_lerp(gradients, momenta, group["momentum"])  # Nesterov
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])

        # Matrices of one shape, transposed to be wide, are orthogonalised as one batch. Each matrix of a stack counts
        # as a separate parameter.
        weights_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        directions_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight, direction in zip(parameters, directions, strict=True):
            if weight.shape[-2] > weight.shape[-1]:
                weight = weight.mT
                direction = direction.mT
            shape = weight.shape[-2:]
            if weight.ndim == 2:
                weights_by_shape[shape].append(weight)
                directions_by_shape[shape].append(direction)
            else:
                weights_by_shape[shape].extend(weight.detach().unbind())
                directions_by_shape[shape].extend(direction.unbind())
        for shape, weights in weights_by_shape.items():
            stacked = torch.stack(directions_by_shape[shape])
            updates = orthogonalize(stacked, torch.bfloat16 if self.orthogonalizes_in_bf16 else stacked.dtype)
            # This gives the updates the magnitude of AdamW's, so that one learning rate serves both (Liu et al. 2025).
            scale = 0.2 * shape[-1] ** 0.5
            torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * scale)

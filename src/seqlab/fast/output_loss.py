"""The output layer and its cross-entropy in one pass, a few rows of logits at a time."""

import math
from typing import Any

import torch
from torch import Tensor

# Logits in one chunk: enough for matrix products at full speed, and on a CPU still within its cache.
_CPU_CHUNK_LOGITS = 5_000_000
_GPU_CHUNK_LOGITS = 64_000_000
_MIN_CHUNK_ROWS = 384  # With fewer, reading a large vocabulary's weights is most of the cost.
_LOG2_E = math.log2(math.e)


def compute_chunked_cross_entropy(
    states: Tensor, weight: Tensor, targets: Tensor, smoothing: float, loss_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the label-smoothed and the plain cross-entropy of `states @ weight.T`, summed where `loss_mask` is true.

    states (N, D), weight (V, D), targets and loss_mask (N,). Only the smoothed loss has a gradient.
    """
    needs_gradient = torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad)
    token_weights = weight.new_ones(len(targets)) if loss_mask is None else loss_mask.to(weight.dtype)
    return _ChunkedCrossEntropy.apply(states, weight, targets, token_weights, smoothing, needs_gradient)  # type: ignore[no-untyped-call, unused-ignore]


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradient of each chunk in the forward pass, so that backward needs no logits."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        smoothing: float,
        needs_gradient: bool,
    ) -> tuple[Tensor, Tensor]:
        device_type = states.device.type
        vocab_size = len(weight)
        # Only the matrix products use the autocast dtype. Softmax and sums stay in that of the weights.
        matmul_dtype = weight.dtype
        if torch.is_autocast_enabled(device_type):
            matmul_dtype = torch.get_autocast_dtype(device_type)
        chunk_logits = _CPU_CHUNK_LOGITS if device_type == "cpu" else _GPU_CHUNK_LOGITS
        chunk_count = math.ceil(len(states) / max(_MIN_CHUNK_ROWS, chunk_logits // vocab_size))
        token_statistics = []
        state_gradients = []
        weight_gradient = torch.zeros_like(weight) if needs_gradient else weight

        with torch.autocast(device_type, enabled=False):
            matmul_weight = weight.to(matmul_dtype)
            chunks = zip(
                states.to(matmul_dtype).chunk(chunk_count),
                targets[:, None].chunk(chunk_count),
                token_weights[:, None].chunk(chunk_count),
                strict=True,
            )
            for chunk_states, chunk_targets, chunk_weights in chunks:
                logits = (chunk_states @ matmul_weight.T).to(weight.dtype)  # (rows, V)
                target_logits = logits.gather(1, chunk_targets)
                max_logits = logits.amax(dim=1, keepdim=True)
                # An in-place softmax, so that one exponential serves both the loss and its gradient.
                # Base 2 is nearly twice as fast on a CPU.
                exp_logits = torch.add(-_LOG2_E * max_logits, logits, alpha=_LOG2_E, out=logits).exp2_()
                exp_sums = exp_logits.sum(dim=1, keepdim=True)
                token_statistics.append(torch.cat([max_logits + exp_sums.log(), target_logits], dim=1))
                if not needs_gradient:
                    continue
                # d loss / d logits = probabilities - smoothed targets
                uniform_term = -smoothing / vocab_size * chunk_weights
                logit_gradient = torch.addcmul(uniform_term, exp_logits, chunk_weights / exp_sums, out=exp_logits)
                target_gradient = logit_gradient.gather(1, chunk_targets) - (1 - smoothing) * chunk_weights
                logit_gradient = logit_gradient.scatter_(1, chunk_targets, target_gradient).to(matmul_dtype)
                state_gradients.append(logit_gradient @ matmul_weight)
                if matmul_dtype == weight.dtype:
                    weight_gradient.addmm_(logit_gradient.T, chunk_states)
                else:
                    weight_gradient += logit_gradient.T @ chunk_states
            log_normalizers, target_logits = torch.cat(token_statistics).unbind(dim=1)
            mean_logits = states.to(weight.dtype) @ weight.mean(dim=0)
            nll_loss = ((log_normalizers - target_logits) * token_weights).sum()
            uniform_loss = ((log_normalizers - mean_logits) * token_weights).sum()

        if needs_gradient:
            ctx.save_for_backward(torch.cat(state_gradients).to(states.dtype), weight_gradient)
        ctx.mark_non_differentiable(nll_loss)
        return torch.lerp(nll_loss, uniform_loss, smoothing), nll_loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        state_gradient, weight_gradient = ctx.saved_tensors
        return state_gradient * grad_output, weight_gradient * grad_output, None, None, None, None

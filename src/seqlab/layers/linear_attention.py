"""Katharopoulos et al. 2020, "Transformers are RNNs": weights in proportion to f(q) . f(k), for f = elu + 1.

Without a softmax, keys and values can be summed before any query meets them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqlab.layers.kernels import Kernel, visible

_CHUNK_SIZE = 64


def _apply_feature_map(x: Tensor) -> Tensor:
    # Sums over thousands of keys need more than half precision. The floor keeps every sum above 0.
    return (F.elu(x.to(torch.promote_types(x.dtype, torch.float32))) + 1).clamp(min=1e-6)


class LinearAttention(Kernel):
    def weights(self, q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        scores = _apply_feature_map(q) @ _apply_feature_map(k).mT
        mask = visible(q, k, key_mask, causal)
        if mask is not None:
            scores = scores * mask
        return scores / scores.sum(dim=-1, keepdim=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
        if self.uses_reference_path or (causal and q.shape[-2] < k.shape[-2]):
            return self.weights(q, k, key_mask, causal).to(v.dtype) @ v
        with torch.autocast(q.device.type, enabled=False):
            q, k = _apply_feature_map(q), _apply_feature_map(k)
            if key_mask is not None:
                k = k * key_mask[:, None, :, None]
            values = F.pad(v.to(k.dtype), (0, 1), value=1.0)  # The column of ones sums the weights.
            sums = _compute_causal_sums(q, k, values) if causal else q @ (k.mT @ values)
            return (sums[..., :-1] / sums[..., -1:]).to(v.dtype)


def _compute_causal_sums(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return `(q k').tril() @ v`, from the scores within each chunk and a running sum of the chunks before it."""
    length = q.shape[-2]
    chunk_size = min(length, _CHUNK_SIZE)

    def split_chunks(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, -length % chunk_size)).unflatten(-2, (-1, chunk_size))  # (B, H, chunks, size, d)

    q, k, v = split_chunks(q), split_chunks(k), split_chunks(v)
    running_sums = (k.mT @ v).cumsum(dim=2)
    previous_sums = F.pad(running_sums, (0, 0, 0, 0, 1, 0))[:, :, :-1]
    sums = (q @ k.mT).tril() @ v + q @ previous_sums
    return sums.flatten(2, 3)[:, :, :length]

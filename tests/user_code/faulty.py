"""Models that each violate one contract of `seqlab check`."""

import torch
import torch.nn.functional as F
from torch import nn

from seqlab.layers.kernels import FullAttention
from seqlab.models.base import Forecaster
from seqlab.models.transformer import Transformer

ATTENTION_SCALE = 0.3


class NonCausalAttention(FullAttention):
    def forward(self, q, k, v, key_mask, causal):
        return super().forward(q, k, v, key_mask, False)


class AttendsToLaterTargets(Transformer):
    def kernel(self):
        return NonCausalAttention(ATTENTION_SCALE, 0.0)


class UnmaskedAttention(FullAttention):
    def forward(self, q, k, v, key_mask, causal):
        return super().forward(q, k, v, None, causal)


class AttendsToPadding(Transformer):
    def kernel(self):
        return UnmaskedAttention(ATTENTION_SCALE, 0.0)


class InconsistentAttention(FullAttention):
    """Its `forward` reaches the fast path of `FullAttention`, which does not call the overridden `weights`."""

    def weights(self, q, k, key_mask, causal):
        return super().weights(2 * q, k, key_mask, causal)

    def forward(self, q, k, v, key_mask, causal):
        return super().forward(q, k, v, key_mask, causal)


class BypassesKernelWeights(Transformer):
    def kernel(self):
        return InconsistentAttention(ATTENTION_SCALE, 0.0)


class DecoderWrapper(nn.Module):
    """Applies `transform_input`, which a subclass defines, to the input of `decoder`."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, y, layout, memory, cache):
        return self.decoder(self.transform_input(y, layout, cache), layout, memory, cache)


class UncachedCumulativeSum(DecoderWrapper):
    def transform_input(self, y, layout, cache):
        return layout.unpad(layout.pad(y).cumsum(dim=1))


class HasNoCache(Transformer):
    def decoder(self):
        return UncachedCumulativeSum(super().decoder())


class StatefulCumulativeSum(UncachedCumulativeSum):
    """Stores the sum in an attribute, which beam search does not reorder."""

    def transform_input(self, y, layout, cache):
        if cache is None:
            return super().transform_input(y, layout, cache)
        if layout.position_offset == 0:
            self.cumulative_sum = y
        else:
            self.cumulative_sum = y + self.cumulative_sum[: len(y)]
        return self.cumulative_sum


class IgnoresBeamOrder(Transformer):
    def decoder(self):
        return StatefulCumulativeSum(super().decoder())


class UnregisteredScale(DecoderWrapper):
    def __init__(self, decoder):
        super().__init__(decoder)
        self.scale = torch.randn(())

    def transform_input(self, y, layout, cache):
        return y * self.scale


class HasUnregisteredTensor(Transformer):
    def decoder(self):
        return UnregisteredScale(super().decoder())


class UnconditionalDropout(DecoderWrapper):
    def transform_input(self, y, layout, cache):
        return F.dropout(y, 0.1, training=True)


class AppliesDropoutInEvalMode(Transformer):
    def decoder(self):
        return UnconditionalDropout(super().decoder())


class InvalidMatmul(DecoderWrapper):
    def transform_input(self, y, layout, cache):
        return y @ y


class RaisesShapeError(Transformer):
    def decoder(self):
        return InvalidMatmul(super().decoder())


class HasUnusedParameter(Transformer):
    def decoder(self):
        decoder = super().decoder()
        decoder.unused = nn.Parameter(torch.ones(3))
        return decoder


class IdentityAttention(nn.Module):
    def forward(self, x, *_):
        return x


class HasNoAttention(Transformer):
    def self_attention(self, causal):
        return self.residual(IdentityAttention())

    def cross_attention(self):
        return self.residual(IdentityAttention())


class MixedDtypeCopy(nn.Module):
    """Under autocast, copies a bf16 result into a float32 tensor, which `index_copy_` rejects."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x.new_zeros(x.shape).index_copy_(0, torch.arange(len(x)), self.linear(x))


class FailsInBf16(Transformer):
    def feed_forward(self):
        return self.residual(MixedDtypeCopy(self.width))


class BatchCenteredLinear(nn.Linear):
    def forward(self, history):
        centered = history - history.mean(dim=0)
        return super().forward(centered.mT).mT


class MixesBatchExamples(Forecaster):
    def network(self, shape):
        return BatchCenteredLinear(shape.lookback, shape.horizon)


class ReturnsWrongHorizon(Forecaster):
    def network(self, shape):
        return BatchCenteredLinear(shape.lookback, shape.horizon + 1)

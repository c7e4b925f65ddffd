"""A part that a user overrides, swaps or hooks is what runs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seqlab.layers.kernels import FullAttention, bind_kernel_arguments
from seqlab.layers.linear_attention import LinearAttention
from seqlab.layers.sparse_attention import BlockAttention, WindowAttention
from seqlab.models.transformer import FeedForward

KERNELS = [
    (FullAttention, (0.5, 0.0)),
    (WindowAttention, (0.5, 0.0, 4)),
    (BlockAttention, (0.5, 0.0, 4, [1])),
    (LinearAttention, ()),
]


@pytest.mark.parametrize(("kernel_class", "arguments"), KERNELS)
@pytest.mark.parametrize("length", [3, 70])
def test_a_kernel_that_overrides_its_weights_computes_with_them(kernel_class, arguments, length):
    class Uniform(kernel_class):
        def weights(self, q, k, key_mask, causal):
            return super().weights(0 * q, 0 * k, key_mask, causal)

    q, k, v = torch.randn(3, 2, 2, length, 4)
    assert_close(Uniform(*arguments)(q, k, v, None, True), kernel_class(*arguments)(0 * q, 0 * k, v, None, True))


def test_a_kernel_that_overrides_a_step_of_its_weights_computes_with_it():
    class Sharp(FullAttention):
        def softmax(self, q, k, mask):
            return super().softmax(2 * q, k, mask)

    class Global(WindowAttention):
        def sees(self, query, key):
            return (key >= 0) & (query >= 0)

    class Both(FullAttention):  # It keeps the fast path, and must not be sharpened twice.
        def weights(self, q, *args):
            return super().weights(2 * q, *args)

        def forward(self, q, *args):
            return super().forward(2 * q, *args)

    q, k, v = torch.randn(3, 2, 2, 70, 4)
    for kernel in (Sharp(0.5, 0.0), Global(1.0, 0.0, 4), Both(0.5, 0.0)):
        assert_close(kernel(q, k, v, None, False), nn.functional.scaled_dot_product_attention(q, k, v, scale=1.0))


@pytest.mark.parametrize("name", ["expand", "activation", "dropout", "contract"])
def test_the_fused_feed_forward_layer_calls_a_users_hook(name):
    layer = FeedForward(4, 8, "relu", 0.5, bias=False)
    layer.get_submodule(name).register_forward_hook(lambda module, inputs, output: 0 * output)
    assert not layer(torch.randn(5, 4)).any()


@pytest.mark.parametrize("name", ["expand", "activation", "dropout", "contract"])
def test_the_fused_feed_forward_layer_calls_a_replaced_submodule(name):
    layer = FeedForward(4, 8, "relu", 0.5, bias=False)
    setattr(layer, name, nn.Sequential(layer.get_submodule(name), nn.Threshold(1e9, 0.0)))
    assert not layer(torch.randn(5, 4)).any()


def test_kernel_arguments_are_bound_by_name():
    assert bind_kernel_arguments("q", "k", "v", causal=True, key_mask=None) == ("q", "k", "v", None, True)

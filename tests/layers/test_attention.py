"""Each kernel against a dense definition that is written out here."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from seqlab.layers.alignment import Alignment, HardAlignment
from seqlab.layers.kernels import FullAttention
from seqlab.layers.linear_attention import LinearAttention
from seqlab.layers.sparse_attention import BlockAttention, WindowAttention
from seqlab.layout import Layout

from helpers import LargestTensor

SCALE = 0.7
# For each kernel: a function that builds it, and whether query i attends to key j.
KERNELS = {
    "full": (lambda size: FullAttention(SCALE, 0.0), lambda i, j, size: True),
    "full with dropout": (lambda size: FullAttention(SCALE, 1e-12), lambda i, j, size: True),
    "window": (lambda size: WindowAttention(SCALE, 0.0, size), lambda i, j, size: abs(i - j) <= size),
    "block": (
        lambda size: BlockAttention(SCALE, 0.0, size, [1, 3]),
        lambda i, j, size: j < size or abs(i // size - j // size) in (0, 1, 3),
    ),
    "linear": (lambda size: LinearAttention(), lambda i, j, size: True),
}


def compute_dense_attention(name, q, k, v, size, causal):
    """Return the reference output for one sequence, with no padding."""
    position_pairs = itertools.product(range(k.shape[-2]), repeat=2)
    mask = torch.tensor([KERNELS[name][1](i, j, size) and (j <= i or not causal) for i, j in position_pairs])
    mask = mask.view(k.shape[-2], -1)
    if name != "linear":
        return F.scaled_dot_product_attention(q, k, v, mask, scale=SCALE)
    scores = (F.elu(q) + 1) @ (F.elu(k) + 1).mT * mask
    return scores / scores.sum(-1, keepdim=True) @ v


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
@given(
    st.lists(st.sampled_from([1, 2, 5, 12, 17, 70]), min_size=1, max_size=3),
    st.sampled_from([1, 3, 4, 32]),
    st.booleans(),
)
def test_outputs_gradients_weights_and_steps_equal_the_dense_definition(name, lengths, size, causal):
    torch.manual_seed(sum(lengths))
    kernel, layout = KERNELS[name][0](size), Layout.of(torch.tensor(lengths))
    x = torch.randn(3, len(lengths), 2, max(lengths), 4, dtype=torch.float64, requires_grad=True)
    q, k, v = x
    actual = kernel(q, k, v, layout.mask, causal)
    output_from_weights = kernel.weights(q, k, layout.mask, causal) @ v
    assert actual.isfinite().all()
    for row, length in enumerate(lengths):
        expected = compute_dense_attention(name, *x[:, row, :, :length], size, causal)
        assert_close(actual[row, :, :length], expected)
        assert_close(output_from_weights[row, :, :length], expected)
        outputs = actual[row, :, :length], expected
        assert_close(*(torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in outputs))
    if causal:
        last = lengths[0] - 1
        step = kernel(q[:1, :, last : last + 1], k[:1, :, : last + 1], v[:1, :, : last + 1], None, False)
        assert_close(step[0, :, 0], actual[0, :, last])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["window", "block", "linear"])
def test_no_tensor_grows_faster_than_the_length(name, causal):
    element_counts = []
    for length in (512, 2048):
        q, k, v = torch.randn(3, 1, 1, length, 8, requires_grad=True)
        with LargestTensor() as recorder:
            KERNELS[name][0](16)(q, k, v, None, causal).sum().backward()
        element_counts.append(recorder.elements)
    assert element_counts[1] <= 4.1 * element_counts[0]
    assert element_counts[1] < 2048**2 / 10


@pytest.fixture
def alignment_inputs():
    """Return 20,000 equal queries, four keys, and a mask that hides the last key."""
    torch.manual_seed(0)
    keys = torch.randn(1, 4, 4, requires_grad=True)
    queries = torch.randn(1, 1, 4).expand(1, 20_000, 4)
    return queries, keys, torch.tensor([[True, True, True, False]])


def test_hard_attention_samples_one_unmasked_key_by_the_soft_weights(alignment_inputs):
    samples = HardAlignment(4, Alignment(4))(*alignment_inputs)
    assert set(samples.flatten().tolist()) == {0.0, 1.0}
    assert not samples[..., 3].any()
    assert_close(samples.mean(dim=1), Alignment(4)(*alignment_inputs)[:, 0], atol=0.015, rtol=0)


def test_hard_attention_has_the_gradient_of_the_soft_weights(alignment_inputs):
    _, keys, _ = alignment_inputs
    direction = torch.randn(4)
    hard_output = HardAlignment(4, Alignment(4))(*alignment_inputs) @ direction
    soft_output = Alignment(4)(*alignment_inputs) @ direction
    assert_close(torch.autograd.grad(hard_output.mean(), keys), torch.autograd.grad(soft_output.mean(), keys))


def test_hard_attention_takes_the_argmax_in_eval_mode(alignment_inputs):
    actual = HardAlignment(4, Alignment(4)).eval()(*alignment_inputs).argmax(-1)
    assert torch.equal(actual, Alignment(4)(*alignment_inputs).argmax(-1))

"""Each fast path against its reference."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from seqlab.fast import attention
from seqlab.fast.dropout import dropout
from seqlab.fast.output_loss import compute_chunked_cross_entropy
from seqlab.fast.topk import topk
from seqlab.models.transformer import FeedForward
from seqlab.utils.hardware import enable_onednn_matmul

from helpers import LargestTensor


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_zeroes_its_rate_of_elements_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    outputs = torch.stack([dropout(torch.ones(50, 399), rate) for _ in range(400)])
    assert (outputs == 0).float().mean() == pytest.approx(rate, abs=5e-4)
    assert outputs.mean() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_consecutive_dropout_masks_are_independent(rate):
    torch.manual_seed(0)
    x = torch.ones(501, 399)
    is_dropped_twice = (dropout(x, rate) == 0) & (dropout(x, rate) == 0)
    assert is_dropped_twice.float().mean() == pytest.approx(rate**2, abs=0.01)


def test_dropout_follows_torchs_seed():
    x = torch.ones(501, 399)
    torch.manual_seed(0)
    expected = dropout(x, 0.5)
    torch.manual_seed(0)
    assert torch.equal(dropout(x, 0.5), expected)


def test_fused_relu_and_dropout_equal_the_separate_operations():
    network = FeedForward(6, 20, "relu", 0.3, bias=True).double()
    x = torch.randn(9, 6, dtype=torch.float64)
    torch.manual_seed(0)
    actual = network(x)
    torch.manual_seed(0)
    expected = network.contract(dropout(network.expand(x).relu(), 0.3))
    assert_close(actual, expected)
    parameters = list(network.parameters())
    assert_close(
        torch.autograd.grad(actual.square().sum(), parameters), torch.autograd.grad(expected.square().sum(), parameters)
    )


@pytest.mark.parametrize("mask_shape", [None, (5, 1, 1, 70), (2, 3, 70), (1, 2, 3, 70)])
def test_attention_splits_a_batch_that_is_too_large_for_one_kernel_call(mask_shape, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_BATCH_SIZE", 2)
    q = torch.randn(5, 2, 3, 8)
    k, v = torch.randn(2, 5, 2, 70, 8)
    mask = None if mask_shape is None else torch.randn(mask_shape)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
    assert_close(attention.compute_attention(q, k, v, mask, 0.0, False, 0.3), expected)


@given(st.integers(1, 700), st.sampled_from([3, 50, 9000]), st.sampled_from([0.0, 0.1, 0.5]))
def test_output_loss_equals_cross_entropy(token_count, vocab_size, smoothing):
    torch.manual_seed(token_count)
    states = torch.randn(token_count, 4, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(vocab_size, 4, dtype=torch.float64, requires_grad=True)
    targets = torch.randint(vocab_size, (token_count,))
    smoothed, nll_loss = compute_chunked_cross_entropy(states, weight, targets, smoothing)
    expected = F.cross_entropy(states @ weight.T, targets, label_smoothing=smoothing, reduction="sum")
    assert_close(smoothed, expected)
    assert_close(nll_loss, F.cross_entropy(states @ weight.T, targets, reduction="sum"))
    assert_close(*(torch.autograd.grad(0.3 * loss, [states, weight]) for loss in (smoothed, expected)))


def test_output_loss_never_allocates_all_logits():
    states, weight = torch.randn(2000, 8, requires_grad=True), torch.randn(8000, 8, requires_grad=True)
    with LargestTensor() as recorder:
        compute_chunked_cross_entropy(states, weight, torch.zeros(2000, dtype=torch.long), 0.1)[0].backward()
    assert 8000 * 8 < recorder.elements < 2000 * 8000 / 3


def test_output_loss_sums_in_float32_under_autocast():
    torch.manual_seed(0)
    states, weight, targets = torch.randn(300, 8), torch.randn(50, 8).requires_grad_(), torch.randint(50, (300,))
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = compute_chunked_cross_entropy(states, weight, targets, 0.1)
    exact, _ = compute_chunked_cross_entropy(states, weight, targets, 0.1)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(exact.item(), rel=1e-3)
    assert_close(*(torch.autograd.grad(value, weight) for value in (loss, exact)), atol=0.1, rtol=0.02)


@given(st.integers(1, 3000), st.integers(1, 6), st.sampled_from([0.0, 0.999]))
def test_topk_equals_torchs(width, k, masked_share):
    torch.manual_seed(width)
    x = torch.randn(3, width + k).masked_fill(torch.rand(3, width + k) < masked_share, -torch.inf)
    x[0, -1] = x[1, :k] = 9.0
    values, indices = topk(x, k)
    assert torch.equal(values, x.topk(k).values)
    assert torch.equal(values, x.gather(1, indices))
    assert all(len(set(row)) == k for row in indices.tolist())


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300), st.sampled_from([(), (3,)]))
def test_fast_products_keep_the_precision_of_float32(rows, inner, columns, batch):
    generator, previous_precision = torch.Generator().manual_seed(0), torch.get_float32_matmul_precision()
    x, w = (torch.randn(*batch, length, inner, generator=generator) for length in (rows, columns))
    with enable_onednn_matmul("cpu", 2000, 256):
        actual = x @ w.mT
    assert_close(actual.double(), x.double() @ w.double().mT, atol=2e-4, rtol=0)  # In bf16 it is off by 0.01 to 0.2.
    assert torch.get_float32_matmul_precision() == previous_precision

"""Each packed layer against its reference."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.testing import assert_close

from seqlab.layers.alignment import ALIGNMENTS
from seqlab.layers.convolution import Convolution
from seqlab.layers.embedding import TokenEmbedding
from seqlab.layers.positions import SinusoidalPositions, apply_rotary_embedding
from seqlab.layers.recurrence import RecurrentStack
from seqlab.layout import Layout


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([1, 3, 5]), st.integers(1, 3), st.booleans()
)
def test_convolution_equals_torchs_on_each_sequence(lengths, size, dilation, causal):
    layer = Convolution(3, 2, size, dilation, causal=causal).double()
    x = torch.randn(sum(lengths), 3, dtype=torch.float64)
    total_padding = (size - 1) * dilation
    padding = (total_padding, 0) if causal else (total_padding // 2, total_padding // 2)
    weight = layer.mix.weight.view(2, size, 3).mT
    expected = [
        F.conv1d(F.pad(part.T, padding), weight, layer.mix.bias, dilation=dilation).T for part in x.split(lengths)
    ]
    assert_close(layer(x, Layout.of(torch.tensor(lengths))), torch.cat(expected))


def test_token_dropout_zeroes_whole_tokens_only_in_training():
    torch.manual_seed(0)
    table, tokens = TokenEmbedding(9, 4, 0.3), torch.randint(9, (5000,))
    dropped = table(tokens)
    original = table.eval()(tokens)
    kept = dropped.any(dim=1)
    assert_close(original, 2 * table.weight[tokens])
    assert_close(dropped[kept], original[kept])
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.02)


def test_sinusoids_follow_the_papers_formula():
    table = SinusoidalPositions()(torch.zeros(40, 6, dtype=torch.float64), Layout.of(torch.tensor([40])))
    for position, pair in [(0, 0), (7, 1), (39, 2)]:
        angle = position / 10_000 ** (2 * pair / 6)
        assert table[position, 2 * pair : 2 * pair + 2].tolist() == pytest.approx([math.sin(angle), math.cos(angle)])


def test_rotary_scores_depend_on_distance_alone():
    q, k = torch.randn(2, 1, 1, 1, 8, dtype=torch.float64)

    def compute_score(query_position, key_position):
        return (apply_rotary_embedding(q, query_position) * apply_rotary_embedding(k, key_position)).sum().item()

    assert compute_score(5, 2) == pytest.approx(compute_score(103, 100))
    assert compute_score(5, 2) != pytest.approx(compute_score(5, 3))


@pytest.mark.parametrize(("cell", "reference"), [("gru", nn.GRU), ("lstm", nn.LSTM), ("rnn", nn.RNN)])
def test_a_bidirectional_stack_equals_torchs_packed_rnn(cell, reference):
    lengths = [3, 6, 1]
    stack = RecurrentStack(cell, 8, 2, 0.0, bidirectional=True).double()
    packed = reference(8, 4, 2, bidirectional=True).double()
    state_dict = {}
    for layers, suffix in [(stack.forwards, ""), (stack.backwards, "_reverse")]:
        for depth, layer in enumerate(layers):
            for name, weight in layer.rnn.state_dict().items():
                state_dict[name.replace("l0", f"l{depth}") + suffix] = weight
    packed.load_state_dict(state_dict)
    x, layout = torch.randn(10, 8, dtype=torch.float64), Layout.of(torch.tensor(lengths))
    states, summary = stack(x, layout)
    expected, final = packed(pack_sequence(x.split(lengths), enforce_sorted=False))
    hidden = final[0] if cell == "lstm" else final
    assert_close(layout.pad(states), pad_packed_sequence(expected, batch_first=True)[0])
    assert_close(summary, torch.cat([hidden[-2], hidden[-1]], dim=-1))


@pytest.mark.parametrize("scoring", ALIGNMENTS)
def test_alignment_scores_follow_their_formulas(scoring):
    alignment = ALIGNMENTS[scoring](4)
    query, states = torch.randn(4), torch.randn(3, 4)
    formula = {
        "dot": lambda h: query @ h / 2,
        "bilinear": lambda h: query @ alignment.key.weight @ h / 2,
        "additive": lambda h: alignment.direction @ torch.tanh(alignment.query(query) + alignment.key.weight @ h),
    }[scoring]
    weights = alignment(query[None, None], alignment.project_keys(states)[None], torch.tensor([[True, True, False]]))
    assert_close(weights[0, 0], F.pad(torch.stack([formula(h) for h in states[:2]]).softmax(0), (0, 1)))

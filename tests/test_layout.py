import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from seqlab.layout import Layout


@given(st.lists(st.integers(1, 7), min_size=1, max_size=6))
def test_layout_agrees_with_a_list_of_sequences(lengths):
    layout, x = Layout.of(torch.tensor(lengths)), torch.randn(sum(lengths), 3)
    sequences = x.split(lengths)
    assert torch.equal(layout.pad(x), pad_sequence(sequences, batch_first=True))
    assert torch.equal(layout.unpad(layout.pad(x)), x)
    assert torch.equal(layout.first(x), torch.stack([sequence[0] for sequence in sequences]))
    assert torch.equal(layout.last(x), torch.stack([sequence[-1] for sequence in sequences]))
    assert torch.equal(layout.reverse(x), torch.cat([sequence.flip(0) for sequence in sequences]))
    assert layout.positions.tolist() == [position for length in lengths for position in range(length)]

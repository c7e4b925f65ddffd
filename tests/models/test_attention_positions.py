"""Positions that act inside self-attention need self-attention."""

from dataclasses import replace

import pytest
from torch import nn

import seqlab
from seqlab import SeqlabError
from seqlab.layers.convolution import Convolution
from seqlab.models.base import StackEncoder
from seqlab.models.transformer import EncoderLayer, Transformer

from helpers import (
    build_model_config,
    get_model_overrides,
    get_toy_overrides,
    remove_trainer_overrides,
    write_user_code,
)


class ConvolutionalEncoder(Transformer):
    def encoder(self):
        convolution = self.residual(Convolution(self.width, self.width, 3, causal=False))
        return StackEncoder(self.stack(EncoderLayer(convolution, self.feed_forward())))


class EncoderWithoutPositions(ConvolutionalEncoder):
    def encoder(self):
        return ConvolutionalEncoder.encoder(replace(self, positions="none"))


def check_model(model_class, positions):
    model = model_class(**vars(build_model_config(*get_model_overrides(), f"model.positions={positions}")))
    model.check_network(lambda: nn.ModuleDict({"encoder": model.encoder(), "decoder": model.decoder()}))


def test_a_stack_without_self_attention_cannot_use_rotary_positions():
    with pytest.raises(SeqlabError, match=r"model\.positions=rotary .* encoder\.stack has no self-attention"):
        check_model(ConvolutionalEncoder, "rotary")


def test_a_stack_without_self_attention_can_use_sinusoidal_positions():
    check_model(ConvolutionalEncoder, "sinusoidal")


@pytest.mark.parametrize("positions", ["rotary", "alibi", "t5"])
def test_a_stack_built_without_positions_needs_no_self_attention(positions):
    check_model(EncoderWithoutPositions, positions)


@pytest.mark.parametrize("positions", ["rotary", "alibi", "t5"])
def test_a_network_with_no_attention_and_no_stack_raises_an_error(positions):
    code = write_user_code("""
        class Model(Transformer):
            def stack(self, *layers):
                return nn.Linear(self.width, self.width)
    """)
    overrides = get_toy_overrides(code, "model._target_=mine.Model", f"model.positions={positions}")
    with pytest.raises(SeqlabError, match=f"model.positions={positions} acts inside self-attention"):
        seqlab.build(remove_trainer_overrides(overrides))

"""An LSTM whose forget gates are initialised with a positive bias, as Gers et al. 2000 recommend."""

from dataclasses import dataclass

from torch import nn

from seqlab.models.seq2seq import Seq2Seq


@dataclass(frozen=True, kw_only=True)
class OpenLSTM(Seq2Seq):
    forget_bias: float

    def encoder(self) -> nn.Module:
        encoder = super().encoder()
        for module in encoder.modules():
            if isinstance(module, nn.LSTM):
                _, forget_gate_bias, _, _ = module.bias_ih_l0.detach().chunk(4)
                forget_gate_bias.add_(self.forget_bias)
        return encoder

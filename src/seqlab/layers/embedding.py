"""A table of token vectors, which may also serve as the output layer (Press and Wolf 2017)."""

import torch
from torch import Tensor, nn


class TokenEmbedding(nn.Embedding):
    """A token embedding, scaled by sqrt(`width`). `dropout` is the probability of zeroing a whole token."""

    def __init__(self, vocab_size: int, width: int, dropout: float = 0.0) -> None:
        super().__init__(vocab_size, width)
        self.dropout = dropout
        # Half of the usual std, width**-0.5. With that std, a tied output layer would at first predict its input token.
        nn.init.normal_(self.weight, std=0.5 * width**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        x = super().forward(tokens) * self.embedding_dim**0.5
        if self.training and self.dropout:  # Word dropout (Sennrich et al. 2016) zeroes whole tokens.
            x = x * (torch.rand(*tokens.shape, 1, device=x.device) >= self.dropout)
        return x

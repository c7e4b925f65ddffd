"""The Transformer: Vaswani et al. 2017, "Attention Is All You Need".

This file builds it from the bottom up: attention, the feed-forward network, the residual connection, the layers, and
then the settings that put them together. `recipe=base2017` gives the paper's base model. The defaults depart from it:
the norm comes before each branch (Xiong et al. 2020), and there are no biases.

Activations are (N, D), the tokens of a batch without padding. Attention pads them to (B, T, D), and unpads its result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from seqlab.bounds import Count, Rate
from seqlab.cache import Cache, Tensors
from seqlab.errors import SeqlabError
from seqlab.fast.feed_forward import fuse_relu_and_dropout
from seqlab.layers.dropout import Dropout
from seqlab.layers.kernels import FullAttention, Kernel
from seqlab.layers.linear_attention import LinearAttention
from seqlab.layers.positions import ALiBi, T5Bias, apply_rotary_embedding
from seqlab.layers.sparse_attention import BlockAttention, WindowAttention
from seqlab.layers.stack import Block, Stack
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Generative, Memory, PositionalNetwork, StackEncoder


class MultiHeadAttention(nn.Module):
    """The base class of self- and cross-attention. The `kernel` computes softmax(q k' / sqrt(d)) v for each head."""

    def __init__(self, model: "TransformerLayers", kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.head_width = model.head_width
        # With grouped queries (Ainslie et al. 2023), several heads share their keys and values.
        self.group_size = 1 if model.kv_heads is None else model.heads // model.kv_heads
        self.kv_width = model.width // self.group_size
        # A norm on queries and keys (Dehghani et al. 2023) keeps the scores from growing without bound.
        build_norm = model.norm_layer if model.qk_norm else nn.Identity
        self.query_norm = build_norm(model.head_width)
        self.key_norm = build_norm(model.head_width)

    def split_heads(self, x: Tensor) -> Tensor:
        return rearrange(x, "b t (h d) -> b h t d", d=self.head_width)

    def repeat_kv(self, k: Tensor, v: Tensor) -> Tensors:
        """Repeat each key and value head for the query heads of its group."""
        if self.group_size == 1:
            return k, v
        return k.repeat_interleave(self.group_size, dim=1), v.repeat_interleave(self.group_size, dim=1)


class SelfAttention(MultiHeadAttention):
    def __init__(self, model: "TransformerLayers", causal: bool) -> None:
        super().__init__(model, model.kernel())
        self.causal = causal
        self.rotary = model.positions == "rotary"
        self.query_key_value = nn.Linear(model.width, model.width + 2 * self.kv_width, model.bias)
        self.output = nn.Linear(model.width, model.width, model.bias)

    def forward(self, x: Tensor, layout: Layout, cache: Cache | None = None) -> Tensor:
        projected = layout.pad(self.query_key_value(x)).split([x.shape[-1], self.kv_width, self.kv_width], dim=-1)
        q, k, v = map(self.split_heads, projected)  # (B, H, T, d)
        q = self.query_norm(q).type_as(v)
        k = self.key_norm(k).type_as(v)
        if self.rotary:
            q = apply_rotary_embedding(q, layout.position_offset)
            k = apply_rotary_embedding(k, layout.position_offset)
        if cache is not None:
            k, v = cache.extend(self, k, v)
        k, v = self.repeat_kv(k, v)
        if not self.causal:
            attended = self.kernel(q, k, v, layout.mask, causal=False)
        # Sequences are right-padded, so the causal mask already hides the padding keys from every real query.
        elif cache is None:
            attended = self.kernel(q, k, v, None, causal=True)
        else:  # A single cached step may attend to every key.
            attended = self.kernel(q, k, v, cache.key_mask, causal=layout.padded_length > 1)
        return self.output(layout.unpad(rearrange(attended, "b h t d -> b t (h d)")))


class CrossAttention(MultiHeadAttention):
    def __init__(self, model: "TransformerLayers") -> None:
        super().__init__(model, FullAttention(model.scale, model.attention_dropout))
        self.query = nn.Linear(model.width, model.width, model.bias)
        self.key_value = nn.Linear(model.width, 2 * self.kv_width, model.bias)
        self.output = nn.Linear(model.width, model.width, model.bias)

    def forward(self, y: Tensor, layout: Layout, memory: Memory, cache: Cache | None = None) -> Tensor:
        def project_memory() -> Tensors:
            k, v = map(self.split_heads, memory.layout.pad(self.key_value(memory.states)).chunk(2, dim=-1))
            return self.repeat_kv(self.key_norm(k).type_as(v), v)  # (B, H, S, d)

        k, v = project_memory() if cache is None else cache.constant(self, project_memory)
        # In beam search, fold a source's K hypotheses into the query axis, so that k and v are not copied.
        q = self.split_heads(layout.pad(self.query(y)).view(memory.layout.count, -1, y.shape[-1]))  # (B, H, K * T, d)
        attended = self.kernel(self.query_norm(q).type_as(v), k, v, memory.layout.mask, causal=False)
        return self.output(layout.unpad(rearrange(attended, "b h (k t) d -> (b k) t (h d)", t=layout.padded_length)))


class SwiGLU(nn.Module):
    """Shazeer 2020: one half of the features gates the other."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


class SquaredReLU(nn.Module):
    """So et al. 2021."""

    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "gelu": nn.GELU,
    "swiglu": SwiGLU,
    "relu2": SquaredReLU,
}


class FeedForward(nn.Module):
    """The position-wise feed-forward network. `expand` is the up-projection, and `contract` the down-projection."""

    def __init__(self, width: int, hidden: int, activation: str, dropout: float, *, bias: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * hidden if activation == "swiglu" else hidden, bias)
        self.activation = ACTIVATIONS[activation]()
        self.dropout = Dropout(dropout)
        self.contract = nn.Linear(hidden, width, bias)

    @fuse_relu_and_dropout
    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.dropout(self.activation(self.expand(x))))


class RMSNorm(nn.RMSNorm):
    """Zhang and Sennrich 2019. Unlike torch's, it stays in float32 under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.type_as(self.weight))


class Residual(nn.Module):
    """A residual sublayer, Pre-LN or Post-LN. `branch` is the attention or the feed-forward network."""

    def __init__(self, branch: nn.Module, norm: nn.Module, dropout: float, *, pre_norm: bool) -> None:
        super().__init__()
        self.branch = branch
        self.norm = norm
        self.pre_norm = pre_norm
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, *context: object) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(self.branch(self.norm(x), *context))  # Pre-LN
        return self.norm(x + self.dropout(self.branch(x, *context)))  # Post-LN


class EncoderLayer(Block):
    def __init__(self, self_attention: Residual, feed_forward: Residual) -> None:
        super().__init__()
        self.self_attention = self_attention
        self.feed_forward = feed_forward

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return self.feed_forward(self.self_attention(x, layout))


class DecoderLayer(Block):
    """`cross_attention` is None in a language model, which has no source."""

    def __init__(self, self_attention: Residual, cross_attention: Residual | None, feed_forward: Residual) -> None:
        super().__init__()
        self.self_attention = self_attention
        self.cross_attention = cross_attention
        self.feed_forward = feed_forward

    def forward(self, y: Tensor, layout: Layout, memory: Memory | None, cache: Cache | None) -> Tensor:
        y = self.self_attention(y, layout, cache)
        if self.cross_attention is not None:
            y = self.cross_attention(y, layout, memory, cache)
        return self.feed_forward(y)


@dataclass(frozen=True, kw_only=True)
class TransformerLayers(PositionalNetwork):
    """The settings, which configs/model/transformer.yaml explains, and a method that builds each part.

    To try an idea, subclass `Transformer` and override the method for that part.
    """

    layers: Count
    decoder_layers: Count | None = None
    heads: Count
    kv_heads: Count | None = None
    qk_norm: bool = False
    ff_width: Count
    norm: Literal["pre", "post"]
    norm_type: Literal["layer", "rms"] = "layer"
    attention: Literal["full", "window", "block", "linear"]
    window: Count
    block_links: list[Count]
    scale_attention: bool
    activation: Literal["relu", "gelu", "swiglu", "relu2"]
    bias: bool
    dropout: Rate
    attention_dropout: Rate
    ff_dropout: Rate

    def encoder(self) -> nn.Module:
        layers = [self.encoder_layer(depth) for depth in range(self.layers)]
        return StackEncoder(self.stack(*layers))

    def decoder(self) -> nn.Module:
        layers = [self.decoder_layer(depth, has_source=True) for depth in range(self.decoder_layer_count)]
        return self.stack(*layers)

    def decoder_only(self) -> nn.Module:
        layers = [self.decoder_layer(depth, has_source=False) for depth in range(self.decoder_layer_count)]
        return self.stack(*layers)

    def stack(self, *layers: Block) -> Stack:
        # Post-LN ends every layer with a norm. Pre-LN needs one more after the last layer.
        final_norm = self.norm_layer(self.width) if self.norm == "pre" else nn.Identity()
        stack = Stack(self.position_encoding(), self.dropout, layers, final_norm)
        stack.expects_attention_positions = self.has_attention_positions
        if self.positions in ("alibi", "t5"):
            self._add_position_bias(stack)
        return stack

    def encoder_layer(self, depth: int) -> Block:
        return EncoderLayer(self.self_attention(causal=False), self.feed_forward())

    def decoder_layer(self, depth: int, has_source: bool) -> Block:
        self_attention = self.self_attention(causal=True)
        cross_attention = self.cross_attention() if has_source else None
        return DecoderLayer(self_attention, cross_attention, self.feed_forward())

    def self_attention(self, causal: bool) -> Residual:
        return self.residual(SelfAttention(self, causal))

    def cross_attention(self) -> Residual:
        return self.residual(CrossAttention(self))

    def feed_forward(self) -> Residual:
        return self.residual(FeedForward(self.width, self.ff_width, self.activation, self.ff_dropout, bias=self.bias))

    def residual(self, branch: nn.Module) -> Residual:
        return Residual(branch, self.norm_layer(self.width), self.dropout, pre_norm=self.norm == "pre")

    def norm_layer(self, width: int) -> nn.Module:
        if self.norm_type == "rms":
            return RMSNorm(width, eps=1e-6)
        return nn.LayerNorm(width, bias=self.bias)

    def kernel(self) -> Kernel:
        """Build the kernel of self-attention. Cross-attention always uses `FullAttention`."""
        match self.attention:
            case "full":
                return FullAttention(self.scale, self.attention_dropout)
            case "window":
                return WindowAttention(self.scale, self.attention_dropout, self.window)
            case "block":
                return BlockAttention(self.scale, self.attention_dropout, self.window, self.block_links)
            case "linear":
                return LinearAttention()

    def _add_position_bias(self, stack: Stack) -> None:
        """As in T5, the self-attention of all of a stack's layers shares one bias."""
        attentions = [module for module in stack.modules() if isinstance(module, SelfAttention)]
        causal = any(attention.causal for attention in attentions)
        bias = ALiBi(self.heads) if self.positions == "alibi" else T5Bias(self.heads, self.width**-0.5, causal)
        kernels = [attention.kernel for attention in attentions if isinstance(attention.kernel, FullAttention)]
        if not kernels or len(kernels) < len(attentions):
            raise SeqlabError(
                f"model.positions={self.positions} adds to the scores of softmax attention, so each stack needs "
                "self-attention whose kernel is a FullAttention. Choose other positions or another model.attention."
            )
        for kernel in kernels:
            kernel.position_bias = bias

    @property
    def decoder_layer_count(self) -> int:
        return self.layers if self.decoder_layers is None else self.decoder_layers

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def scale(self) -> float:
        return self.head_width**-0.5 if self.scale_attention else 1.0

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise SeqlabError(f"model.heads={self.heads} does not divide model.width={self.width}. Change one of them.")
        if self.kv_heads is not None and self.heads % self.kv_heads:
            raise SeqlabError(f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}.")
        if self.positions == "rotary" and self.head_width % 2:
            raise SeqlabError(
                f"With model.positions=rotary the head dimension must be even, but model.width={self.width} / "
                f"model.heads={self.heads} is {self.head_width}."
            )


@dataclass(frozen=True, kw_only=True)
class Transformer(TransformerLayers, Architecture, Generative):
    """The Transformer's config. Its methods build an encoder and a decoder, or either alone. It is no nn.Module."""

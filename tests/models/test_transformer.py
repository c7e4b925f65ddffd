"""The Transformer and each of its settings, compared with torch.nn or with a reference implementation."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from seqlab import SeqlabError
from seqlab.cache import Cache
from seqlab.layout import Layout

from helpers import build_model_config, get_model_overrides, load_experiment, skip_if_deleted


def build_random_stacks(model):
    """Return the encoder and the decoder of `model` in float64, with random gains and biases too."""
    encoder = model.encoder().double()
    decoder = model.decoder().double()
    for weight in (*encoder.parameters(), *decoder.parameters()):
        nn.init.normal_(weight, std=0.3)
    return encoder, decoder


# torch.nn.Transformer


def map_layer_weights(layer):
    """Map each parameter name of torch.nn's layer to the parameters of `layer` whose concatenation it is."""
    attentions = {"self_attn": layer.self_attention}
    if hasattr(layer, "cross_attention"):
        attentions["multihead_attn"] = layer.cross_attention
    weights = {}
    for kind in ("weight", "bias"):
        for name, residual in attentions.items():
            *inputs, output = [module for module in residual.branch.children() if isinstance(module, nn.Linear)]
            weights[f"{name}.in_proj_{kind}"] = [getattr(linear, kind) for linear in inputs]
            weights[f"{name}.out_proj.{kind}"] = [getattr(output, kind)]
        for number, residual in enumerate([*attentions.values(), layer.feed_forward], start=1):
            weights[f"norm{number}.{kind}"] = [getattr(residual.norm, kind)]
        weights[f"linear1.{kind}"] = [getattr(layer.feed_forward.branch.expand, kind)]
        weights[f"linear2.{kind}"] = [getattr(layer.feed_forward.branch.contract, kind)]
    return weights


def map_stack_weights(stack_name, stack):
    weights = {}
    for depth, layer in enumerate(stack.layers):
        for name, parts in map_layer_weights(layer).items():
            weights[f"{stack_name}.layers.{depth}.{name}"] = parts
    for name, weight in stack.norm.named_parameters():
        weights[f"{stack_name}.norm.{name}"] = [weight]
    return weights


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("norm", "norm_count", "activation"), [("post", 10, "relu"), ("pre", 12, "gelu")])
def test_outputs_and_gradients_equal_torch_nn(norm, norm_count, activation):
    overrides = [f"model.norm={norm}", f"model.activation={activation}", "model.layers=2", "model.bias=true"]
    model = dataclasses.replace(build_model_config(*get_model_overrides(), *overrides), positions="none", dropout=0.0)
    encoder, decoder = build_random_stacks(model)
    assert sum(isinstance(module, nn.LayerNorm) for module in (*encoder.modules(), *decoder.modules())) == norm_count

    reference = nn.Transformer(16, 2, 2, 2, 32, 0.0, activation, batch_first=True, norm_first=norm == "pre").double()
    if norm == "post":
        reference.encoder.norm = None
        reference.decoder.norm = None
    weights = map_stack_weights("encoder", encoder.stack) | map_stack_weights("decoder", decoder)
    reference.load_state_dict({name: torch.cat(parts) for name, parts in weights.items()})

    source_layout = Layout.of(torch.tensor([5, 2, 7]))
    target_layout = Layout.of(torch.tensor([3, 6, 4]))
    x = torch.randn(14, 16, dtype=torch.float64)
    y = torch.randn(13, 16, dtype=torch.float64)
    actual = decoder(y, target_layout, encoder(x, source_layout), None)
    padded_expected = reference(
        source_layout.pad(x),
        target_layout.pad(y),
        tgt_mask=torch.ones(6, 6, dtype=torch.bool).triu(1),
        src_key_padding_mask=~source_layout.mask,
        memory_key_padding_mask=~source_layout.mask,
    )
    expected = target_layout.unpad(padded_expected)
    assert_close(actual, expected)

    (actual + expected).backward(torch.randn_like(actual))
    for name, weight in reference.named_parameters():
        assert_close(torch.cat([part.grad for part in weights[name]]), weight.grad)


@pytest.fixture(scope="module")
def base2017():
    skip_if_deleted("translation")
    return load_experiment(["recipe=base2017", "data.train_pairs=200"])


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


def test_the_2017_recipe_has_the_papers_size(base2017):
    model = base2017.requested.model
    with torch.device("meta"):
        actual = count_parameters(model.encoder()) + count_parameters(model.decoder())
        reference = nn.Transformer(batch_first=True)
    reference.encoder.norm = None
    reference.decoder.norm = None
    assert actual == count_parameters(reference)


def test_the_2017_recipe_has_the_papers_schedule(base2017):
    for step in (1, 2000, 4000, 100_000):
        equation_3 = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        assert base2017.build_optimization().rate(step, 100_000) == pytest.approx(equation_3, rel=1e-4)


# The settings that torch.nn lacks


def compute_t5_bucket(offset, causal):
    """Raffel et al. 2020, with 32 buckets up to a distance of 128."""
    buckets_per_direction = 32 if causal else 16
    exact_count = buckets_per_direction // 2
    bucket = abs(offset)
    if bucket >= exact_count:
        bucket = exact_count + int(exact_count * math.log2(abs(offset) / exact_count) / math.log2(128 / exact_count))
    bucket = min(bucket, buckets_per_direction - 1)
    if offset > 0 and not causal:
        bucket += buckets_per_direction
    return bucket


class ReferenceStack:
    """Runs one sequence through a Pre-LN stack, one head at a time, with `stack`'s weights and the papers' formulas."""

    def __init__(self, model, stack, causal):
        self.model = model
        self.stack = stack
        self.causal = causal

    def __call__(self, x, source=None):
        width = self.model.width
        biases = self.compute_biases(len(x))
        for layer in self.stack.layers:
            attention = layer.self_attention.branch
            projected = self.normalize(layer.self_attention.norm, x) @ attention.query_key_value.weight.T
            x = x + self.attend(attention, projected[:, :width], projected[:, width:], biases)
            if source is not None:
                attention = layer.cross_attention.branch
                queries = self.normalize(layer.cross_attention.norm, x) @ attention.query.weight.T
                x = x + self.attend(attention, queries, source @ attention.key_value.weight.T, [0] * self.model.heads)
            x = x + self.apply_feed_forward(layer.feed_forward.branch, self.normalize(layer.feed_forward.norm, x))
        return self.normalize(self.stack.norm, x)

    def normalize(self, norm, x):
        if self.model.norm_type == "layer":
            return F.layer_norm(x, x.shape[-1:], norm.weight)
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm.weight

    def compute_biases(self, length):
        """Return the terms (H, T, T) that positions and masks add to the scores of self-attention."""
        model = self.model
        offsets = torch.arange(length) - torch.arange(length)[:, None]  # Key position minus query position.
        biases = torch.zeros(model.heads, length, length, dtype=torch.float64)
        if model.positions == "alibi":
            slope_exponents = torch.tensor({4: [2, 4, 6, 8], 6: [2, 4, 6, 8, 1, 3]}[model.heads])
            biases = -offsets.abs() * 2.0 ** -slope_exponents[:, None, None]
        if model.positions == "t5":
            table = self.stack.layers[0].self_attention.branch.kernel.position_bias.table.weight
            buckets = torch.tensor([compute_t5_bucket(offset, self.causal) for offset in range(-length, length)])
            biases = table[buckets[offsets + length]].permute(2, 0, 1)
        if model.attention == "window":
            biases = biases.masked_fill(offsets.abs() > model.window, -math.inf)
        if self.causal:
            biases = biases.masked_fill(offsets > 0, -math.inf)
        return biases

    def attend(self, attention, queries, keys_and_values, biases):
        head_width = self.model.width // self.model.heads
        group_size = 1 if self.model.kv_heads is None else self.model.heads // self.model.kv_heads
        keys, values = keys_and_values.chunk(2, -1)
        outputs = []
        for head, q in enumerate(queries.split(head_width, -1)):
            k = keys.split(head_width, -1)[head // group_size]
            v = values.split(head_width, -1)[head // group_size]
            if self.model.qk_norm:
                q = self.normalize(attention.query_norm, q)
                k = self.normalize(attention.key_norm, k)
            outputs.append((q @ k.T / head_width**0.5 + biases[head]).softmax(-1) @ v)
        return torch.cat(outputs, -1) @ attention.output.weight.T

    def apply_feed_forward(self, feed_forward, x):
        hidden = x @ feed_forward.expand.weight.T
        if self.model.activation == "swiglu":
            gate, value = hidden.split(self.model.ff_width, -1)
            hidden = gate * gate.sigmoid() * value
        elif self.model.activation == "relu2":
            hidden = hidden.clamp(min=0) ** 2
        else:
            hidden = hidden.clamp(min=0)
        return hidden @ feed_forward.contract.weight.T


def pack_sequences(sequences):
    return torch.cat(sequences), Layout.of(torch.tensor(list(map(len, sequences))))


@pytest.fixture(
    scope="module",
    params=[
        "norm_type=rms",
        "activation=swiglu",
        "activation=relu2",
        "kv_heads=2",
        "kv_heads=1",
        "qk_norm=true",
        "positions=alibi",
        "positions=alibi heads=6 attention=window window=5",
        "positions=t5",
        "positions=t5 attention=window window=20 norm_type=rms qk_norm=true kv_heads=2 activation=swiglu",
        "decoder_layers=1",
    ],
)
def case(request):
    """A Transformer with the settings in `request.param`, two sequence pairs, and the reference's outputs for them."""
    torch.manual_seed(0)
    settings = f"width=24 heads=4 ff_width=10 layers=2 positions=none dropout=0.0 {request.param}".split()
    model = build_model_config(*[f"model.{setting}" for setting in settings])
    encoder, decoder = build_random_stacks(model)
    sources = [torch.randn(length, 24).double() for length in (140, 3)]
    targets = [torch.randn(length, 24).double() for length in (9, 70)]
    expected = []
    for source, target in zip(sources, targets, strict=True):
        encoded = ReferenceStack(model, encoder.stack, causal=False)(source)
        expected.append(ReferenceStack(model, decoder, causal=True)(target, encoded))
    return SimpleNamespace(encoder=encoder, decoder=decoder, sources=sources, targets=targets, expected=expected)


def test_outputs_and_gradients_equal_the_reference(case):
    actual = case.decoder(*pack_sequences(case.targets), case.encoder(*pack_sequences(case.sources)), None)
    expected = torch.cat(case.expected)
    assert_close(actual, expected)
    weights = [*case.encoder.parameters(), *case.decoder.parameters()]
    assert_close(torch.autograd.grad(actual.sin().sum(), weights), torch.autograd.grad(expected.sin().sum(), weights))


def test_cached_steps_equal_the_reference(case):
    memory = case.encoder(*pack_sequences(case.sources[1:]))
    target = case.targets[1]
    cache = Cache()
    for start, end in [(0, 1), (1, 2), (2, 66), (66, 67), (67, 70)]:
        layout = Layout.uniform(1, end - start, target.device, start)
        assert_close(case.decoder(target[start:end], layout, memory, cache), case.expected[1][start:end])


@pytest.mark.parametrize(("decoder_layers", "expected_depth"), [("null", 2), ("1", 1)])
def test_decoder_layers_sets_only_the_decoders_depth(decoder_layers, expected_depth):
    model = build_model_config(*get_model_overrides(), "model.layers=2", f"model.decoder_layers={decoder_layers}")
    assert len(model.encoder().stack.layers) == 2
    assert len(model.decoder().layers) == expected_depth


def test_a_position_bias_needs_softmax_attention():
    with pytest.raises(SeqlabError, match="adds to the scores of softmax attention"):
        build_model_config("model.positions=alibi", "model.attention=linear").encoder()


def test_kv_heads_must_divide_heads():
    with pytest.raises(SeqlabError, match=r"kv_heads=3 does not divide model\.heads=4"):
        build_model_config("model.kv_heads=3")

"""`seqlab check` passes for every built-in model, and reports each contract violation with its cause."""

import re

import pytest

import seqlab
from seqlab.harness.checks import check, module_contracts
from seqlab.utils.config import get_package_resource

from helpers import USER_CODE, get_model_overrides, skip_if_deleted

BUILTIN_MODELS = sorted(path.stem for path in (get_package_resource("configs") / "model").glob("*.yaml"))
MODEL_VARIANTS = [
    ("seq2seq", "model.cell=lstm model.bidirectional=false"),
    ("seq2seq", "model.cell=rnn model.width=15"),
    ("bahdanau", "model.cell=lstm model.scoring=dot model.query_token=false"),
    ("bahdanau", "model.cell=rnn model.scoring=bilinear model.attention=hard"),
    ("convs2s", "model.kernel_size=4 model.positions=sinusoidal"),
    ("bytenet", "model.kernel_size=2 model.stretch=0.7"),
    ("transformer", "model.norm=post model.positions=learned model.activation=gelu model.bias=true"),
    ("transformer", "model.positions=rotary model.attention_dropout=0.1 model.ff_dropout=0.1"),
    ("transformer", "model.positions=none model.heads=1 model.scale_attention=false"),
    (
        "transformer",
        "model.norm_type=rms model.activation=swiglu model.kv_heads=1 model.qk_norm=true model.positions=rotary",
    ),
    ("transformer", "model.positions=alibi model.activation=relu2 model.decoder_layers=1 model.qk_norm=true"),
    ("transformer", "model.positions=t5 model.attention=window model.window=2"),
    ("transformer", "model.attention=window model.window=2"),
    ("transformer", "model.attention=block model.window=2 model.block_links=[2]"),
    ("transformer", "model.attention=linear model.positions=rotary"),
]
CACHE_CONTRACT = "The encoder-decoder gives the full pass's output from its cache"


def make_faulty_overrides(class_name):
    return [*get_model_overrides(), f"code={USER_CODE}", f"model._target_=faulty.{class_name}"]


@pytest.fixture
def select_contract(monkeypatch):
    """Return a function that restricts `seqlab check` to the contracts whose description starts with `prefix`."""
    generate_all_contracts = check.generate_contracts

    def restrict_contracts(prefix):
        def filter_contracts(model):
            return [contract for contract in generate_all_contracts(model) if contract.description.startswith(prefix)]

        monkeypatch.setattr(check, "generate_contracts", filter_contracts)

    return restrict_contracts


@pytest.mark.slow
@pytest.mark.parametrize(("model", "overrides"), [(model, "") for model in BUILTIN_MODELS] + MODEL_VARIANTS)
def test_builtin_model_satisfies_its_contracts(model, overrides):
    results = seqlab.check([*get_model_overrides(model), "model.layers=2", *overrides.split()])
    assert len(results) >= 2
    assert [str(result) for result in results if result.fault or result.performance_warning] == []


@pytest.mark.parametrize(
    ("class_name", "description", "message_pattern"),
    [
        ("AttendsToLaterTargets", "The encoder-decoder never lets later", r"position 0 changed when target 5 did"),
        ("AttendsToPadding", "The encoder gives the same output alone", r"sequence of length 2 changed .* padding"),
        ("IgnoresBeamOrder", CACHE_CONTRACT, r"correct until the beams were reordered before step 1"),
        ("HasUnusedParameter", "The encoder-decoder gives every parameter", r"No gradient reached decoder\.unused"),
        ("HasUnregisteredTensor", "The encoder-decoder reloads", r"Parameter or a buffer"),
        ("AppliesDropoutInEvalMode", "The encoder-decoder gives one finite vector", r"self\.training"),
        ("RaisesShapeError", "The encoder-decoder gives one finite vector", r"RuntimeError in .*faulty\.py, line \d+"),
        (
            "BypassesKernelWeights",
            "The encoder-decoder gives the same output by its fast paths",
            r"InconsistentAttention\.forward differs from `weights",
        ),
        ("FailsInBf16", "The encoder-decoder trains in bf16", r"RuntimeError in .*faulty\.py, line \d+"),
        pytest.param("HasNoAttention", "The encoder-decoder learns", r"did not learn", marks=pytest.mark.slow),
    ],
)
def test_violation_is_printed_with_its_cause(
    command, monkeypatch, select_contract, class_name, description, message_pattern
):
    monkeypatch.setattr(module_contracts, "_MAX_UPDATES", 150)
    select_contract(description)
    exit_code, stdout, _ = command("check", *make_faulty_overrides(class_name))
    assert exit_code == 1
    assert re.search(f"FAIL  {description}.*\n.*{message_pattern}", stdout), stdout


@pytest.mark.parametrize(
    ("class_name", "message_pattern"),
    [
        ("MixesBatchExamples", r"example 0 in a batch of 3 differs"),
        ("ReturnsWrongHorizon", r"shape \(64, 5, 2\), but .* = \(64, 4, 2\)"),
    ],
)
def test_forecaster_violation_is_reported_with_its_cause(select_contract, class_name, message_pattern):
    select_contract("The forecaster gives the same output alone")
    (result,) = seqlab.check(
        [f"model={skip_if_deleted('last_value')}", f"code={USER_CODE}", f"model._target_=faulty.{class_name}"]
    )
    assert re.search(message_pattern, result.fault)


@pytest.mark.slow
def test_exit_code_is_1_if_one_contract_fails_and_others_pass(command):
    exit_code, stdout, _ = command("check", *make_faulty_overrides("HasUnusedParameter"))
    assert exit_code == 1
    assert stdout.count("FAIL  ") == 1
    assert "ok    The encoder-decoder learns a tiny task" in stdout


@pytest.mark.slow
def test_decoder_that_ignores_the_cache_gets_a_warning_and_passes(command):
    exit_code, stdout, _ = command("check", *make_faulty_overrides("HasNoCache"))
    assert exit_code == 0
    assert re.search(f"slow  {CACHE_CONTRACT}.*\n.*At step 1, decoding with the cache differs", stdout)

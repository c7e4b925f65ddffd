"""Decoders with a cache, and without."""

import pytest
import torch
from torch.testing import assert_close

from seqlab.cache import Cache
from seqlab.layout import Layout
from seqlab.models.decoding import create_cache

from helpers import (
    USER_CODE,
    build_model_config,
    generate_waves,
    get_csv_overrides,
    get_eval_batches,
    get_model_overrides,
    get_toy_overrides,
    load_experiment,
    write_series,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "setting"),
    [
        *(("transformer", f"model.attention={kind}") for kind in ("full", "window", "block", "linear")),
        ("transformer", "model.positions=rotary"),
        *((model, "model.layers=2") for model in ("seq2seq", "bahdanau", "convs2s", "bytenet")),
    ],
)
def test_a_cached_step_may_take_several_tokens(model, setting):
    window = ["model.window=2"] if model == "transformer" else []
    architecture = build_model_config(*get_model_overrides(model), setting, *window)
    encoder = architecture.encoder().double().eval()
    decoder = architecture.decoder().double().eval()
    cpu = torch.device("cpu")
    memory = encoder(torch.randn(6, 16).double(), Layout.uniform(2, 3, cpu))
    y = torch.randn(2, 75, 16).double()
    expected = decoder(y.flatten(0, 1), Layout.uniform(2, 75, cpu), memory, None).view_as(y)
    cache = Cache()
    for start, end in [(0, 3), (3, 5), (5, 6), (6, 70), (70, 75)]:
        step = decoder(y[:, start:end].flatten(0, 1), Layout.uniform(2, end - start, cpu, start), memory, cache)
        assert_close(step, expected[:, start:end].flatten(0, 1))


@pytest.mark.parametrize("class_name", ["HasNoCache", "IgnoresBeamOrder"])
def test_a_decoder_whose_cache_is_missing_or_wrong_is_searched_without_one(class_name, capfd):
    experiment = load_experiment(get_toy_overrides(f"code={USER_CODE}", f"model._target_=faulty.{class_name}"))
    task = experiment.build_task().double().eval()
    batch = get_eval_batches(experiment.data, "val")[0]
    memory = task.encode(batch.source, batch.source_layout)
    assert task.find(memory, task.search, cached=True) == task.find(memory, task.search, cached=False)
    assert capfd.readouterr().err.count("without a cache") == 1


def test_a_cache_bug_is_detected_once_the_weights_expose_it():
    decoder = build_model_config(*get_model_overrides()).decoder_only().eval()
    assert isinstance(create_cache(decoder, None, 16), Cache)

    attention = decoder.layers[0].self_attention.branch
    attention.register_forward_pre_hook(lambda _, arguments: arguments[:2])  # It now ignores the cache.
    torch.nn.init.zeros_(attention.output.weight)
    assert isinstance(create_cache(decoder, None, 16), Cache)
    attention.output.weight.data.normal_()  # Like a fused optimiser, this does not increment the version.
    assert create_cache(decoder, None, 16) is None


def test_a_forecast_is_rolled_out_without_a_cache_too():
    write_series(**generate_waves())
    experiment = load_experiment(
        get_csv_overrides(f"code={USER_CODE}", "model._target_=faulty.HasNoCache", "task.head=rollout")
    )
    task, batch = experiment.build_task().eval(), get_eval_batches(experiment.data, "val")[0]
    forecast = task(batch.history, batch.calendar)
    assert_close(task(batch.history, batch.calendar, forecast), forecast, atol=1e-4, rtol=1e-4)

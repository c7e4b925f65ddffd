"""Every architecture inside the translation task."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import seqlab
from seqlab.data.batching import Sequences
from seqlab.data.tokenizer import END
from seqlab.fast.blocks import wrap_blocks
from seqlab.layers.stack import Block
from seqlab.search import BeamSearch
from seqlab.tasks.translation.data import PairBatch

from helpers import ARCHITECTURES, get_toy_overrides, load_experiment

VARIANTS = [
    *ARCHITECTURES,
    "bahdanau model.cell=lstm model.attention=hard",
    "transformer model.positions=rotary model.attention_dropout=0.1 model.ff_dropout=0.1",
    "transformer model.attention=window model.window=2 task.tie_embeddings=false",
]


@pytest.fixture(scope="module", params=VARIANTS)
def shared_task(request, tmp_path_factory):
    model, *overrides = request.param.split()
    out = tmp_path_factory.mktemp("architecture") / "run"
    experiment = load_experiment(get_toy_overrides("model.layers=2", *overrides, model=model, out=out))
    return experiment.build_task().double().eval()


@pytest.fixture
def task(shared_task):
    torch.manual_seed(0)
    return copy.deepcopy(shared_task)


def sample_sentences(*lengths):
    return [[*torch.randint(260, 400, (length - 1,)).tolist(), END] for length in lengths]


def pack_sequences(sequences):
    return Sequences.from_lists(sequences).gather(np.arange(len(sequences)))


def make_batch(sources, targets):
    return PairBatch(*pack_sequences(sources), *pack_sequences(targets))


def run_search(task, sources, search, cached=True):
    return task.find(task.encode(*pack_sequences(sources)), search, cached)


def test_a_target_token_affects_only_the_later_outputs_of_its_sentence(task):
    sources = sample_sentences(5, 7)
    targets = sample_sentences(8, 4)
    before = task(make_batch(sources, targets))
    targets[0][4] += 1
    is_changed = (task(make_batch(sources, targets)) != before).any(dim=1)
    assert not is_changed[:5].any()
    assert is_changed[5]
    assert not is_changed[8:].any()


@pytest.mark.parametrize("beam", [1, 3])
def test_search_is_the_same_alone_in_a_batch_and_without_a_cache(task, beam):
    search = BeamSearch(beam, length_penalty=1.0, max_ratio=0.5, max_extra=3, max_length=100)
    sources = sample_sentences(2, 40)
    batched = run_search(task, sources, search)
    uncached = run_search(task, sources, search, cached=False)
    for index, limit in enumerate([4, 23]):
        (alone,) = run_search(task, [sources[index]], search)
        for hypothesis in (alone, uncached[index]):
            assert hypothesis.tokens == batched[index].tokens
            assert hypothesis.score == pytest.approx(batched[index].score)
        length = len(batched[index].tokens) + 1
        assert length <= limit
        assert batched[index].is_truncated == (length == limit)


def test_a_beam_of_one_is_greedy(task):
    sources = sample_sentences(5)
    expected = []
    while len(expected) < 5:
        logits = task(make_batch(sources, [[*expected, END]]))[-1] @ task.output_weight.T
        logits[task.tokenizer.get_suppressed_token_ids()] = -torch.inf
        if logits.argmax() == END:
            break
        expected.append(int(logits.argmax()))
    (hypothesis,) = run_search(task, sources, BeamSearch(1, 1.0, max_ratio=0, max_extra=6, max_length=100))
    assert hypothesis.tokens == expected


def find_module(parent, module_class):
    return next(module for module in parent.modules() if isinstance(module, module_class))


def test_activation_checkpointing_recomputes_the_same_gradients_with_dropout(task):
    batch = make_batch(sample_sentences(4, 7), sample_sentences(5, 3))
    calls = []
    module = find_module(find_module(task.decoder, Block), nn.LayerNorm | nn.RNNBase | nn.RNNCellBase)
    module.register_forward_pre_hook(lambda *_: calls.append(None))

    def compute_gradients():
        calls.clear()
        torch.manual_seed(1)
        return torch.autograd.grad(task.train().loss(batch).objective, list(task.parameters()))

    expected = compute_gradients()
    forward_call_count = len(calls)
    wrap_blocks(task, compile=False, activation_checkpointing=True)
    assert_close(compute_gradients(), expected)
    assert len(calls) == 2 * forward_call_count


@pytest.mark.slow
@pytest.mark.parametrize("model", ARCHITECTURES)
def test_an_architecture_learns_to_translate_three_words(model):
    data = ["data.words=[3,3]", "data.train_pairs=1500", "data.vocab_size=1200", "data.batch_tokens=300"]
    training = ["model.width=48", "optim.lr=1e-2", "trainer.max_steps=150", "trainer.val_check_interval=150"]
    run = seqlab.train(get_toy_overrides(*data, *training, model=model))
    assert run.result["metrics"]["test/bleu"] > 70

"""Padding a batch to a bucket shape, and copying it to a device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import seqlab
from seqlab.data.stream import TrainingBatches
from seqlab.fast.batches import collect_tensors, copy_batch_to_device, pad_layouts_to_bucket, round_up_to_bucket
from seqlab.fast.training_step import MAX_SHAPES
from seqlab.layout import Layout

from helpers import (
    ARCHITECTURES,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
    remove_trainer_overrides,
    skip_if_deleted,
    write_labelled,
    write_text,
)

LENGTH_PAIRS = st.lists(st.tuples(st.integers(1, 300), st.integers(1, 40)), min_size=1, max_size=50)


def build_layouts(length_pairs):
    return [Layout.of(torch.tensor(lengths)) for lengths in zip(*length_pairs, strict=True)]


def test_an_octave_has_evenly_spaced_buckets():
    assert {round_up_to_bucket(size, 4) for size in range(17, 33)} == {20, 24, 28, 32}


@given(LENGTH_PAIRS)
def test_padding_sequences_follow_the_real_ones_on_both_sides(length_pairs):
    layouts = build_layouts(length_pairs)
    padded_layouts = pad_layouts_to_bucket(layouts, None)
    assert padded_layouts[0].count == padded_layouts[1].count > len(length_pairs)
    for layout, padded in zip(layouts, padded_layouts, strict=True):
        assert_close(padded.lengths[: len(length_pairs)], layout.lengths)
        assert 1 <= padded.lengths.min() <= padded.lengths.max() <= padded.padded_length <= 2 * layout.padded_length


@given(LENGTH_PAIRS)
def test_the_padded_length_stays_within_the_models_limit(length_pairs):
    length_limit = max(2, *map(max, length_pairs))
    for padded in pad_layouts_to_bucket(build_layouts(length_pairs), length_limit):
        assert padded.lengths.max() <= padded.padded_length <= length_limit


@given(LENGTH_PAIRS)
def test_a_padded_layout_equals_one_built_from_its_lengths(length_pairs):
    for actual in pad_layouts_to_bucket(build_layouts(length_pairs), None):
        expected = Layout.of(actual.lengths, actual.padded_length)
        x = torch.rand(len(actual.positions), 2)
        assert_close(actual.positions, expected.positions)
        assert_close(actual.pad(x), expected.pad(x))
        assert_close(actual.unpad(actual.pad(x)), x)


def build_task_and_batches(overrides):
    task, data = seqlab.build(remove_trainer_overrides(overrides))
    return task.double(), [TrainingBatches(data, 0)[index] for index in range(2)]


def compute_loss_and_gradients(task, batch):
    torch.manual_seed(batch.seed)
    loss = task.loss(batch)
    gradients = torch.autograd.grad(loss.objective, list(task.parameters()), allow_unused=True)
    return loss.objective, loss.reported, gradients


@pytest.mark.parametrize(
    ("get_overrides", "model"),
    [
        *((get_toy_overrides, model) for model in ARCHITECTURES),
        (get_text_overrides, "gpt"),
        (get_text_overrides, "bert"),
        (get_labelled_overrides, "transformer"),
    ],
)
def test_padding_changes_no_loss_or_gradient(get_overrides, model):
    write_text()
    write_labelled()
    task, batches = build_task_and_batches(get_overrides("model.dropout=0.0", model=model))
    for batch in batches:
        padded = task.with_fillers(batch)
        assert len(collect_tensors(padded)[0]) > len(collect_tensors(batch)[0])
        for name in ("update_item_count", "seed", "examples"):
            assert getattr(padded, name) == getattr(batch, name)
        assert_close(compute_loss_and_gradients(task, padded), compute_loss_and_gradients(task, batch))


@pytest.mark.real_data
def test_multi30k_has_few_shapes_and_little_padding():
    task, data = seqlab.build(["data=multi30k", f"model={skip_if_deleted('transformer')}", "data.vocab_size=8000"])
    shapes = set()
    real_token_count = padded_token_count = 0
    for indices in data.sample_epoch_batches(np.random.default_rng(0)):
        batch = data.collate(indices)
        padded = task.with_fillers(batch)
        shapes.add(tuple(tensor.shape for tensor in collect_tensors(padded)))
        real_token_count += len(batch.source) + len(batch.target)
        padded_token_count += len(padded.source) + len(padded.target)
    assert len(shapes) < MAX_SHAPES / 2
    assert padded_token_count < 1.2 * real_token_count


def test_a_batch_is_copied_as_one_block_of_memory():
    _, (batch, _) = build_task_and_batches(get_toy_overrides())
    batch = replace(batch, source=torch.rand(3, 5).T.half(), target=torch.tensor(True))
    copied = copy_batch_to_device(batch, torch.device("cpu"))
    assert_close(collect_tensors(copied), collect_tensors(batch), atol=0, rtol=0)
    assert len({tensor.untyped_storage().data_ptr() for tensor in collect_tensors(copied)}) == 1
    assert copied.seed == batch.seed
    assert copied.source_layout.padded_length == batch.source_layout.padded_length

"""A term that is added to the loss has one value for each item of the batch."""

import pytest
import torch
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.data.stream import TrainingBatches
from seqlab.tasks.base import Loss
from seqlab.training.cuda_graphs import CudaGraphs

from helpers import (
    build_user_trainer,
    generate_waves,
    get_csv_overrides,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
    read_history,
    remove_trainer_overrides,
    write_labelled,
    write_series,
    write_text,
    write_user_code,
)


def build_task(name):
    """Return a small task and its data. The Loss of "user" has no mask, as in a task that a user writes."""
    if name == "forecasting":
        write_series(**generate_waves())
        return seqlab.build(remove_trainer_overrides(get_csv_overrides()))
    if name == "classification":
        write_labelled()
        return seqlab.build(remove_trainer_overrides(get_labelled_overrides()))
    if name in ("gpt", "bert"):
        write_text()
        return seqlab.build(remove_trainer_overrides(get_text_overrides(model=name)))
    task, data = seqlab.build(remove_trainer_overrides(get_toy_overrides()))
    if name == "user":

        class Unmasked(type(task)):
            def loss(self, batch):
                loss = super().loss(batch)
                return Loss(loss.objective, loss.reported)

        task.__class__ = Unmasked
    return task, data


def add_term(task, compute_values):
    class WithTerm(type(task)):
        def loss(self, batch):
            return super().loss(batch).plus("balance", compute_values(batch))

    task.__class__ = WithTerm


@pytest.mark.parametrize("name", ["translation", "forecasting", "classification", "gpt", "bert", "user"])
def test_a_term_with_one_value_for_each_layer_names_both_lengths(name):
    task, data = build_task(name)
    add_term(task, lambda batch: torch.ones(3))
    expected_length = data.count_items(TrainingBatches(data, data.training_seed).get_example_indices(0))
    with pytest.raises(SeqlabError, match=f"'balance' has 3 values, but {expected_length:,} were expected"):
        build_user_trainer(max_steps=1, accumulate_grad_batches=2).fit(task, datamodule=data)


@pytest.mark.parametrize("name", ["translation", "user"])
def test_an_expanded_mean_keeps_its_value_under_accumulation(name):
    task, data = build_task(name)
    add_term(task, lambda batch: torch.tensor([1.0, 1.08]).mean().expand(len(batch.target)))
    trainer = build_user_trainer(max_steps=2, accumulate_grad_batches=3, limit_val_batches=0)
    trainer.fit(task, datamodule=data)
    assert trainer.callback_metrics["train/balance"] == pytest.approx(1.04)


@pytest.mark.parametrize("name", ["translation", "user"])
def test_a_term_of_the_wrong_length_raises_under_cuda_graphs(name, simulated_graphs):
    task, data = build_task(name)
    add_term(task, lambda batch: task.output_weight.new_ones(3))
    with pytest.raises(SeqlabError, match="'balance' has 3 values"):
        build_user_trainer(max_steps=1, callbacks=[CudaGraphs()]).fit(task, datamodule=data)


@pytest.mark.parametrize("name", ["translation", "user"])
def test_a_term_for_each_padded_item_is_replayed(name, simulated_graphs):
    task, data = build_task(name)
    add_term(task, lambda batch: (batch.target > 0).float())
    trainer = build_user_trainer(max_steps=1, callbacks=[CudaGraphs()], limit_val_batches=0)
    trainer.fit(task, datamodule=data)
    assert simulated_graphs.replays > 0
    assert_close(float(trainer.callback_metrics["train/balance"]), 1.0)


def test_token_losses_that_would_broadcast_raise():
    task, data = build_task("translation")

    class Summed(type(task)):
        def token_losses(self, logits, targets):
            return super().token_losses(logits, targets).sum()

    task.__class__ = Summed
    batch = TrainingBatches(data, 0)[0]
    with pytest.raises(SeqlabError, match=rf"shape \(\), but \({len(batch.target)},\) was expected"):
        task.loss(batch)


@pytest.mark.slow
def test_a_named_term_is_trained_with_its_weight_and_logged_as_a_mean_over_tokens():
    code = write_user_code("""
        class Task(Translation):
            def output_loss(self, states, targets):
                loss = super().output_loss(states, targets)
                loss.plus("again", self.token_losses(states @ self.output_weight.T, targets), weight=2.0)
                return loss.plus("three", torch.tensor(3.0).expand(len(targets)))
    """)
    overrides = ["trainer.max_steps=1", "trainer.accumulate_grad_batches=2", "task.label_smoothing=0"]
    seqlab.train(get_toy_overrides(*overrides, out="base"))
    seqlab.train(get_toy_overrides(*overrides, code, "task._target_=mine.Task"))
    (base_row,) = read_history("base")
    (row,) = read_history("run")
    assert row["train/loss"] == base_row["train/loss"]
    assert row["train/three"] == 3
    assert row["train/again"] == pytest.approx(base_row["train/loss"])
    assert row["train/grad_norm"] == pytest.approx(3 * base_row["train/grad_norm"], rel=1e-4)

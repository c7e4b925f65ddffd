"""A task in a user's Trainer: overridden hooks, mismatched data, and checkpoints that were saved at any time."""

import copy
import random

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.trainer.connectors import data_connector
from torch import nn
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError

from helpers import (
    build_user_trainer,
    generate_waves,
    get_csv_overrides,
    get_toy_overrides,
    load_weights,
    remove_trainer_overrides,
    write_series,
    write_user_code,
)

USER_TASK = "task._target_=mine.Task"


def build_toy_task(*overrides):
    return seqlab.build(remove_trainer_overrides(get_toy_overrides(*overrides)))


# Overridden hooks


@pytest.mark.slow
def test_a_task_may_override_the_epoch_hooks_without_calling_super():
    code = write_user_code("""
        class Task(Translation):
            def __init__(self, size: float = 2.0, **settings):
                super().__init__(**settings)
                self.save_hyperparameters()
            def on_test_epoch_end(self):
                self.log("test/custom", self.hparams.size * self.scores.count)
            def on_validation_epoch_start(self): pass
            def on_validation_epoch_end(self): pass
            def on_save_checkpoint(self, checkpoint): pass
    """)
    base_run = seqlab.train(get_toy_overrides(out="base"))
    run = seqlab.train(get_toy_overrides(code, USER_TASK))
    assert run.result["metrics"] == base_run.result["metrics"] | {"test/custom": 24}
    assert type(run.task).load_from_checkpoint("run/checkpoints/last.ckpt").hparams.size == 2


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def test_step(self, batch, index): pass", "must call `super"),
        ("def configure_callbacks(self): return []", "must also return `super"),
        ("def loss(self, batch): return super().loss(batch).plus('x', self(batch).mean())", "no sum or mean"),
        ("def loss(self, batch): return super().loss(batch) + self(batch).mean()", "loss.plus"),
    ],
)
def test_an_invalid_override_raises_with_the_remedy(method, message):
    task, data = build_toy_task(write_user_code(f"class Task(Translation):\n    {method}"), USER_TASK)
    with pytest.raises(SeqlabError, match=message):
        build_user_trainer().test(task, datamodule=data)


TWO_OPTIMIZERS = """
    class Task(Translation):
        automatic_optimization = False
        batch_seeds = []
        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters()) for _ in range(2)]
        def training_step(self, batch, index):
            self.batch_seeds.append(batch.seed)
            for optimizer in self.optimizers():
                optimizer.step()
"""


def test_manual_optimization_with_two_optimizers_sees_every_batch():
    task, data = build_toy_task(write_user_code(TWO_OPTIMIZERS), USER_TASK)
    loader = data.train_dataloader()
    expected_seeds = [batch.seed for _ in range(2) for batch in loader]
    build_user_trainer(max_epochs=2, gradient_clip_val=None, limit_val_batches=0).fit(task, datamodule=data)
    assert task.batch_seeds == expected_seeds


def test_seqlab_train_rejects_two_optimizers():
    with pytest.raises(SeqlabError, match="returned 2 optimisers"):
        seqlab.train(get_toy_overrides(write_user_code(TWO_OPTIMIZERS), USER_TASK, "trainer.gradient_clip_val=null"))


# Side effects of `fit`


def test_lightning_does_not_warn_about_the_batch_transfer_hook(recwarn):
    data_connector.warning_cache.clear()
    task, data = build_toy_task()
    build_user_trainer(max_steps=1, limit_val_batches=0).fit(task, datamodule=data)
    assert not [warning for warning in recwarn if "on_before_batch_transfer" in str(warning.message)]


def seed_global_generators():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def draw_from_global_generators():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def test_training_restores_the_global_generators():
    seed_global_generators()
    expected = draw_from_global_generators()
    seed_global_generators()
    seqlab.train(get_toy_overrides())
    assert draw_from_global_generators() == expected


def test_fit_undoes_eval_on_the_task_but_not_on_its_teacher():
    state_dicts = []
    for starts_in_eval_mode in (False, True):
        task, data = build_toy_task("model.dropout=0.5")
        task.teacher = nn.Dropout().eval()
        if starts_in_eval_mode:
            task.eval()
        build_user_trainer(max_steps=2, limit_val_batches=0).fit(task, datamodule=data)
        assert not task.teacher.training
        state_dicts.append(task.state_dict())
    assert_close(*state_dicts, atol=0, rtol=0)


def test_a_deep_copy_for_weight_averaging_shares_the_data_module():
    task, data = build_toy_task()
    build_user_trainer(max_steps=2, callbacks=[EMAWeightAveraging()]).fit(task, datamodule=data)
    clone = copy.deepcopy(task)
    assert clone.data is data
    assert clone.output_weight is not task.output_weight
    assert_close(clone.state_dict(), task.state_dict())


# Data and checkpoints that do not match the task


@pytest.fixture(scope="module")
def series_directory(isolated, tmp_path_factory):
    """It holds a run on a.csv, and b.csv with the same series at another scale."""
    directory = tmp_path_factory.mktemp("series")
    frame = write_series(directory / "a.csv", **generate_waves())
    (100 * frame).to_csv(directory / "b.csv")
    seqlab.train(get_csv_overrides(f"data.path={directory / 'a.csv'}", out=directory / "run"))
    return directory


def build_rescaled_task(series_directory):
    return seqlab.build(remove_trainer_overrides(get_csv_overrides(f"data.path={series_directory / 'b.csv'}")))


@pytest.mark.parametrize("method", ["fit", "test", "predict"])
def test_data_with_another_scaling_raises(series_directory, method):
    task = seqlab.load(series_directory / "run").task
    _, rescaled_data = build_rescaled_task(series_directory)
    with pytest.raises(SeqlabError, match="this data have a different series"):
        getattr(build_user_trainer(max_steps=1), method)(task, datamodule=rescaled_data)


def test_a_checkpoint_with_another_scaling_raises(series_directory):
    task, data = build_rescaled_task(series_directory)
    with pytest.raises(SeqlabError, match="this checkpoint have a different series"):
        build_user_trainer().test(task, datamodule=data, ckpt_path=series_directory / "run/checkpoints/best.ckpt")


def test_accumulation_with_a_bare_loader_raises():
    task, data = build_toy_task()
    with pytest.raises(SeqlabError, match="another accumulation"):
        build_user_trainer(max_steps=2, accumulate_grad_batches=4).fit(task, data.train_dataloader())


def test_an_accumulation_scheduler_raises():
    task, data = build_toy_task()
    with pytest.raises(SeqlabError, match="another accumulation"):
        build_user_trainer(max_steps=2, callbacks=[GradientAccumulationScheduler({0: 4})]).fit(task, datamodule=data)


@pytest.fixture(scope="module")
def two_head_checkpoint(isolated, tmp_path_factory):
    """Return the checkpoint's path and its test scores."""
    path = tmp_path_factory.mktemp("checkpoint") / "two_heads.ckpt"
    task, data = build_toy_task()
    trainer = build_user_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(task, datamodule=data)
    trainer.save_checkpoint(path)
    return path, trainer.test(task, datamodule=data, verbose=False)


@pytest.mark.parametrize("method", ["fit", "test", "predict"])
def test_a_checkpoint_with_other_model_settings_raises_and_names_them(two_head_checkpoint, method):
    path, _ = two_head_checkpoint
    task, data = build_toy_task("model.heads=4", "model.positions=rotary")
    message = r"model.heads=2 \(the task has 4\), model.positions=sinusoidal \(the task has rotary\)"
    with pytest.raises(SeqlabError, match=message):
        getattr(build_user_trainer(max_steps=2), method)(task, datamodule=data, ckpt_path=path)


def test_a_checkpoint_with_other_training_only_settings_loads(two_head_checkpoint):
    path, expected_scores = two_head_checkpoint
    task, data = build_toy_task("model.dropout=0.4", "task.label_smoothing=0")
    assert build_user_trainer().test(task, datamodule=data, ckpt_path=path, verbose=False) == expected_scores


# Resuming


@pytest.mark.slow
def test_uneven_epochs_give_the_weights_of_seqlab_train_also_after_a_resume():
    overrides = ["trainer.max_steps=null", "trainer.max_epochs=6", "trainer.accumulate_grad_batches=4"]
    expected_steps = seqlab.train(get_toy_overrides(*overrides)).result["steps"]
    for checkpoint_path in (None, "step=4.ckpt", "step=15.ckpt", "step=16.ckpt"):
        task, data = build_toy_task()
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        trainer = build_user_trainer(
            max_epochs=6, accumulate_grad_batches=4, callbacks=[saver], enable_checkpointing=True
        )
        trainer.fit(task, datamodule=data, ckpt_path=checkpoint_path)
        assert trainer.global_step == expected_steps, checkpoint_path
        assert_close(task.state_dict(), load_weights("run"), atol=0, rtol=0)


class SaveEveryMicroBatch(Callback):
    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        trainer.save_checkpoint(f"start{trainer.fit_loop.total_batch_idx}.ckpt")

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        trainer.save_checkpoint(f"end{trainer.fit_loop.total_batch_idx}.ckpt")


def fit_with_accumulation(*callbacks, checkpoint_path=None, has_buffer=False, **trainer_arguments):
    """Train for 4 updates of 3 micro-batches, and return the weights."""
    task, data = build_toy_task("data.train_pairs=60")
    if has_buffer:
        task.register_buffer("running_mean", torch.zeros(1))
    trainer = build_user_trainer(
        max_steps=4, accumulate_grad_batches=3, limit_val_batches=0, callbacks=list(callbacks), **trainer_arguments
    )
    trainer.fit(task, datamodule=data, ckpt_path=checkpoint_path)
    return task.state_dict()


@pytest.mark.slow
def test_resuming_in_the_middle_of_an_accumulated_update_gives_the_same_weights():
    expected = fit_with_accumulation(SaveEveryMicroBatch())
    for name in ("end0", "end3", "end4", "end5", "start6", "start7", "end10"):
        assert_close(fit_with_accumulation(checkpoint_path=f"{name}.ckpt"), expected, atol=0, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"has_buffer": True}, "running_mean"), ({"limit_train_batches": 3}, "limit_train_batches")],
)
def test_resuming_a_partial_update_that_cannot_be_repeated_raises(arguments, cause):
    fit_with_accumulation(SaveEveryMicroBatch(), **arguments)
    with pytest.raises(SeqlabError, match=f"in the middle of update 2 .*{cause}"):
        fit_with_accumulation(checkpoint_path="end3.ckpt", **arguments)

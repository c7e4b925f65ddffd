"""The task and the DataModule from `seqlab.build`, in a Trainer that the user creates."""

import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close
from torch.utils.data import DataLoader

import seqlab
from seqlab import SeqlabError
from seqlab.harness import processes
from seqlab.tasks.base import Task
from seqlab.utils.provenance.code_directory import user_code

from helpers import (
    USER_CODE,
    build_user_trainer,
    fit_on_two_ranks,
    generate_waves,
    get_csv_overrides,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
    load_weights,
    read_history,
    remove_trainer_overrides,
    wait_for_exit_status,
    write_labelled,
    write_series,
    write_text,
    write_user_code,
)


class EpochRecorder(Callback):
    """Records the target tokens of each epoch, and the epochs that were validated."""

    def __init__(self):
        self.tokens_by_epoch = {}
        self.validated_epochs = []

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.tokens_by_epoch.setdefault(trainer.current_epoch, []).extend(batch.target.tolist())

    def on_validation_end(self, trainer, task):
        self.validated_epochs.append(trainer.current_epoch)


def build_toy(*overrides):
    return seqlab.build(remove_trainer_overrides(get_toy_overrides(*overrides)))


def get_sorted_target_tokens(data):
    _, target_side = data.corpus.sides
    return sorted(target_side.tokens)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A task that was trained with Lightning's callbacks and logger until it stopped early, and was then tested."""
    task, data = build_toy("optim.lr=2e-2")
    checkpoint_callback = ModelCheckpoint(monitor="val/loss")
    recorder = EpochRecorder()
    trainer = Trainer(
        max_epochs=9,
        accelerator="cpu",
        logger=CSVLogger(tmp_path_factory.mktemp("logs")),
        callbacks=[checkpoint_callback, recorder, EarlyStopping("val/loss", min_delta=9, patience=2)],
        log_every_n_steps=5,
    )
    trainer.fit(task, datamodule=data)
    (scheduler_config,) = trainer.lr_scheduler_configs
    (test_metrics,) = trainer.test(task, datamodule=data, ckpt_path="best")
    return SimpleNamespace(
        task=task,
        data=data,
        epoch_tokens=list(recorder.tokens_by_epoch.values()),
        scheduler=scheduler_config.scheduler,
        test_metrics=test_metrics,
        logged=pd.read_csv(Path(trainer.logger.log_dir, "metrics.csv")),
        checkpoint_path=checkpoint_callback.best_model_path,
    )


def test_build_returns_standard_lightning_objects(fitted):
    assert isinstance(fitted.task, LightningModule)
    assert isinstance(fitted.data, LightningDataModule)
    assert isinstance(fitted.scheduler, torch.optim.lr_scheduler.LRScheduler)


def test_each_epoch_has_every_training_token_once(fitted):
    assert [sorted(tokens) for tokens in fitted.epoch_tokens] == [get_sorted_target_tokens(fitted.data)] * 3


def test_epochs_are_shuffled_differently(fitted):
    assert fitted.epoch_tokens[0] != fitted.epoch_tokens[1]


def test_early_stopping_and_the_logger_receive_the_validation_loss(fitted):
    assert fitted.logged["val/loss"].count() == 3


def test_the_logged_training_loss_decreases(fitted):
    losses = fitted.logged["train/loss"].dropna()
    assert losses.iloc[-1] < losses.iloc[0] - 0.5


def test_a_task_loaded_from_a_checkpoint_gives_the_same_outputs(fitted):
    task = type(fitted.task).load_from_checkpoint(fitted.checkpoint_path)
    sources = [source for source, _ in fitted.data.examples["test"]]
    assert task.translate(sources) == fitted.task.scores.predictions
    assert task.training
    assert build_user_trainer().test(task, datamodule=fitted.data) == [fitted.test_metrics]


def test_load_from_checkpoint_replaces_a_task_setting(fitted):
    assert Task.load_from_checkpoint(fitted.checkpoint_path, label_smoothing=0.3).label_smoothing == 0.3


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_user_trainer_ends_on_the_weights_of_seqlab_train_also_after_a_restart(accumulation):
    arguments = {"max_steps": 17, "accumulate_grad_batches": accumulation, "log_every_n_steps": 17}
    overrides = ["data.scored_pairs=2", "search.max_length=2"]  # Every epoch validates.
    seqlab.train(get_toy_overrides(*overrides, *(f"trainer.{name}={value}" for name, value in arguments.items())))
    for checkpoint_path in (None, "step=2.ckpt", "step=6.ckpt"):
        task, data = build_toy(*overrides)
        callback = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)
        trainer = build_user_trainer(**arguments, callbacks=[callback], enable_checkpointing=True)
        trainer.fit(task, datamodule=data, ckpt_path=checkpoint_path)
        assert_close(task.state_dict(), load_weights("run"), atol=0, rtol=0)
        assert trainer.callback_metrics["train/loss"] == read_history("run")[-1]["train/loss"]


@pytest.mark.slow
def test_epochs_match_passes_over_the_data_when_an_update_spans_two():
    task, data = build_toy("data.scored_pairs=2", "search.max_length=2")
    assert data.batches_per_epoch() % 4 != 0
    recorder = EpochRecorder()
    build_user_trainer(max_epochs=4, accumulate_grad_batches=4, callbacks=[recorder]).fit(task, datamodule=data)
    assert recorder.validated_epochs == [0, 1, 2, 3]
    trained_tokens = [token for tokens in recorder.tokens_by_epoch.values() for token in tokens]
    assert sorted(trained_tokens) == sorted(get_sorted_target_tokens(data) * 4)


def test_the_training_loader_reshuffles_without_a_trainer():
    _, data = build_toy()
    loader = data.train_dataloader()
    assert isinstance(loader, DataLoader)
    first_pass = torch.cat([batch.target for batch in loader]).tolist()
    second_pass = torch.cat([batch.target for batch in loader]).tolist()
    assert first_pass != second_pass
    assert sorted(first_pass) == sorted(second_pass) == get_sorted_target_tokens(data)


def test_a_trainer_accepts_the_loaders_without_their_data_module():
    task, data = build_toy()
    trainer = build_user_trainer(max_epochs=1)
    trainer.fit(task, data.train_dataloader(), data.val_dataloader())
    (loader_metrics,) = trainer.validate(task, data.test_dataloader())
    (module_metrics,) = trainer.test(task, datamodule=data)
    assert loader_metrics["val/chrf"] == module_metrics["test/chrf"]


def fit_and_predict(overrides):
    """Fit and test with Lightning's defaults, check the checkpoint, and return the task and its flat predictions."""
    task, data = seqlab.build(remove_trainer_overrides(overrides))
    trainer = Trainer(max_steps=3, accelerator="cpu", limit_val_batches=1)
    trainer.fit(task, datamodule=data)
    trainer.test(task, datamodule=data)
    predictions = [item for batch in trainer.predict(task, datamodule=data) for item in batch]
    assert_close(Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict(), task.state_dict())
    return task, predictions


@pytest.mark.slow
def test_predict_returns_translations_in_order():
    task, predictions = fit_and_predict(get_toy_overrides())
    assert predictions == task.scores.predictions


@pytest.mark.slow
def test_predict_returns_unscaled_forecasts_in_order():
    write_series(**generate_waves())
    task, predictions = fit_and_predict(get_csv_overrides())
    expected = task.series.inverse_transform(task.scores.predictions.numpy())
    assert_close(torch.stack(predictions).numpy(), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_predict_returns_class_names_in_order():
    write_labelled()
    task, predictions = fit_and_predict(get_labelled_overrides())
    assert predictions == [task.classes[index] for index in task.scores.predictions.classes]


@pytest.mark.slow
def test_predict_returns_log_probabilities_in_order():
    write_text()
    task, predictions = fit_and_predict(get_text_overrides())
    assert predictions == pytest.approx(-task.scores.predictions[:, 0], rel=1e-4)


@pytest.mark.slow
def test_lightnings_ddp_launcher_gives_the_weights_and_scores_of_seqlab_train():
    overrides = get_toy_overrides("data.scored_pairs=700", "search.max_length=3", "trainer.max_steps=16")
    process = processes.start_process(partial(fit_on_two_ranks, remove_trainer_overrides(overrides), 16), 1, {}, 9)
    assert wait_for_exit_status(process) == 0
    run = seqlab.train([*overrides, "trainer.accumulate_grad_batches=2"])
    outcome = torch.load("ranks.pt")
    assert_close(outcome["weights"], load_weights("run"), atol=1e-3, rtol=0)
    assert outcome["count"] == 700
    assert outcome["validations"] == 2
    assert outcome["test/loss"] == pytest.approx(run.result["metrics"]["test/loss"], rel=1e-3)


@pytest.mark.slow
def test_a_runs_checkpoint_loads_outside_its_directory(trained):
    shutil.copy(trained.path / "checkpoints/best.ckpt", "moved.ckpt")
    sources = ["The dog sleeps."]
    assert Task.load_from_checkpoint("moved.ckpt").translate(sources) == trained.translate(sources)


@pytest.mark.slow
def test_a_user_trainer_tests_a_runs_checkpoint(trained):
    task = Task.load_from_checkpoint(trained.path / "checkpoints/last.ckpt")
    (metrics,) = build_user_trainer().test(task, datamodule=task.data, ckpt_path=trained.path / "checkpoints/best.ckpt")
    assert metrics["test/bleu"] == trained.result["metrics"]["test/bleu"]


@pytest.mark.slow
def test_a_checkpoint_imports_a_user_class_only_from_a_named_directory():
    code = write_user_code("""
        class Task(Translation):
            def __init__(self, extra: int = 1, **settings):
                super().__init__(**settings)
                self.save_hyperparameters()
                self.extra = extra
    """)
    seqlab.train(get_toy_overrides(code, "task._target_=mine.Task", "+task.extra=5"))
    user_code.activate(USER_CODE)
    with pytest.raises(SeqlabError, match="not part of seqlab"):
        Task.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert Task.load_from_checkpoint("run/checkpoints/last.ckpt", code="code").extra == 5


@pytest.mark.parametrize(("overrides", "expected_seed"), [([], 7), (["seed=3"], 3)])
def test_the_seed_defaults_to_that_of_seed_everything(monkeypatch, overrides, expected_seed):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    _, data = build_toy(*overrides)
    assert data.training_seed == expected_seed


@pytest.mark.parametrize("override", ["trainer.max_steps=3", "+callbacks.a._target_=x.Y", "model.window=3"])
def test_build_rejects_a_setting_that_it_would_ignore(override):
    with pytest.raises(SeqlabError, match="would have no effect"):
        seqlab.build([*remove_trainer_overrides(get_toy_overrides()), override])


def test_the_default_schedule_requires_a_finite_run():
    with pytest.raises(SeqlabError, match="needs the length of the run"):
        build_user_trainer(max_epochs=-1).fit(*build_toy())


def build_linear_baseline():
    write_series(**generate_waves())
    return seqlab.build(remove_trainer_overrides(get_csv_overrides(model="linear")))


@pytest.mark.slow
def test_a_baseline_is_returned_fitted():
    task, data = build_linear_baseline()
    (metrics,) = build_user_trainer().test(task, datamodule=data)
    assert metrics["test/mse"] == seqlab.train(get_csv_overrides(model="linear")).result["metrics"]["test/mse"]


def test_fitting_a_baseline_raises():
    with pytest.raises(SeqlabError, match="takes no updates"):
        build_user_trainer(max_steps=1).fit(*build_linear_baseline())

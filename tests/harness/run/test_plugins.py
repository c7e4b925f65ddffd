"""The callbacks and loggers that a config adds to `seqlab train`."""

import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError

from helpers import (
    USER_CODE,
    get_toy_overrides,
    load_weights,
    read_history,
    write_user_code,
)

NOISY_CALLBACK = ["+callbacks.noisy._target_=watchers.Noisy", "+callbacks.noisy.size=0.001"]
USER_CALLBACK_CODE = """
    from lightning import Callback

    class ReadsTable(Callback):
        def __init__(self, table: str = ""): pass
"""


def get_plugin_overrides(class_name, **arguments):
    """Return the overrides that add one of Lightning's callbacks or loggers."""
    section = "loggers" if class_name.endswith("Logger") else "callbacks"
    settings = {"_target_": f"lightning.pytorch.{section}.{class_name}", **arguments}
    return [f"+{section}.{class_name}.{key}={value}" for key, value in settings.items()]


@pytest.fixture(scope="module")
def plugin_run(isolated, tmp_path_factory):
    overrides = [
        *get_plugin_overrides("EarlyStopping", monitor="val/loss", min_delta=9, patience=1),
        *get_plugin_overrides("ModelCheckpoint", save_weights_only="true"),
        *get_plugin_overrides("CSVLogger"),
        "trainer.val_check_interval=2",
        "trainer.average_decay=0.5",
    ]
    return seqlab.train(get_toy_overrides(*overrides, out=tmp_path_factory.mktemp("plugins") / "run"))


def test_early_stopping_ends_the_run_with_a_note(plugin_run):
    assert plugin_run.result["steps"] == 4
    assert plugin_run.result["best_step"] == 4
    assert "stopped early, after 4 of 6" in " ".join(plugin_run.result["notes"])


def test_a_further_logger_receives_the_metrics(plugin_run):
    (path,) = (plugin_run.path / "loggers").rglob("metrics.csv")
    logged = pd.read_csv(path)
    for name in ("train/loss", "val/loss"):
        expected = [row[name] for row in read_history(plugin_run.path)]
        assert list(logged[name].dropna()) == pytest.approx(expected, rel=1e-12)
    assert list(logged["test/loss"].dropna()) == pytest.approx([plugin_run.result["metrics"]["test/loss"]], rel=1e-12)


def test_a_model_checkpoint_saves_the_averaged_weights_that_were_scored(plugin_run):
    (path,) = (plugin_run.path / "callbacks/ModelCheckpoint").iterdir()
    assert_close(torch.load(path)["state_dict"], load_weights(plugin_run.path, "best"))


def test_changing_a_file_that_a_callback_setting_names_makes_the_run_stale():
    callback = ["+callbacks.a._target_=mine.ReadsTable", "+callbacks.a.table=table.txt"]
    overrides = get_toy_overrides(write_user_code(USER_CALLBACK_CODE), *callback, "trainer.max_steps=1")
    Path("table.txt").write_text("1")
    seqlab.train(overrides)
    Path("table.txt").write_text("2")
    with pytest.raises(SeqlabError, match=r"callbacks\.a\.table"):
        seqlab.train(overrides)


def test_an_importable_user_callback_still_needs_the_code_setting():
    callback = "+callbacks.a._target_=mine.ReadsTable"
    seqlab.train(get_toy_overrides(write_user_code(USER_CALLBACK_CODE), callback, "trainer.max_steps=1"))
    with pytest.raises(SeqlabError, match="code=DIR"):
        seqlab.train(get_toy_overrides(callback, out="unrecorded"))


@pytest.fixture(scope="module")
def callback_run_directory(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("callback") / "run"
    seqlab.train(get_toy_overrides(f"code={USER_CODE}", *NOISY_CALLBACK, out=directory))
    return directory


@pytest.mark.slow
def test_plugins_and_directories_in_a_stored_config_are_never_built_or_used(callback_run_directory):
    shutil.copytree(callback_run_directory, "run")
    config_path = Path("run/config.yaml")
    config = yaml.safe_load(config_path.read_text())
    # Each of these would create the path "sprung".
    config["callbacks"] = {"trap": {"_target_": "watchers.Trap"}}
    config["loggers"] = {"csv": {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "sprung"}}
    config["trainer"] |= {"default_root_dir": "sprung", "enable_checkpointing": True, "profiler": "pytorch"}
    config_path.write_text(yaml.safe_dump(config))

    run = seqlab.load("run", code=USER_CODE)
    assert run.evaluate()["counts"] == {"test": 12}
    with pytest.raises(SeqlabError, match="only if you name them"):
        run.reproduce()
    with pytest.raises(SeqlabError, match="only if you name them"):
        run.extend(9)
    assert not Path("sprung").exists()


@pytest.mark.slow
def test_reproduce_prints_the_overrides_that_restore_the_callbacks(callback_run_directory, command):
    shutil.copytree(callback_run_directory, "run")
    arguments = ["reproduce", "run", "wandb.mode=disabled", "--code", USER_CODE]
    _, _, error = command(*arguments)
    _, _, printed_overrides = error.partition("exactly these:")
    _, output, _ = command(*arguments, *shlex.split(printed_overrides))
    assert output.startswith("Identical")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+callbacks.a.monitor=x"], "needs a class"),
        (["+callbacks.a._target_=os.PathLike"], "must be a subclass"),
        (get_plugin_overrides("EarlyStopping", monitr="val/loss"), "Did you mean monitor?"),
        (get_plugin_overrides("EMAWeightAveraging"), "Use trainer.average_decay"),
    ],
)
def test_an_invalid_plugin_is_explained_and_leaves_no_directory(command, overrides, message):
    status, _, error = command("train", *get_toy_overrides(*overrides))
    assert status == 2
    assert message in error
    assert not Path("run").exists()

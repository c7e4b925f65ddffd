"""From overrides to a requested config, and from that to a resolved one."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from seqlab.harness.config.compose import add_trial_overrides, compose
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.resolution import resolve_experiment, resolve_hardware
from seqlab.utils.config import get_package_resource, parse_overrides, quote_value

from helpers import get_toy_overrides, is_available, skip_if_deleted
from stored_names import DATA_NAMES


def get_run_directory(*overrides):
    skip_if_deleted("translation")
    return Experiment(compose(overrides)).get_run_directory()


def test_the_default_run_directory_names_the_data_model_and_seed():
    assert get_run_directory().name.startswith("toy-transformer-seed0-")


def test_runtime_settings_and_explicit_defaults_keep_the_run_directory():
    overrides = ["wandb.mode=disabled", "optim.lr=0.003", "trainer.log_every_n_steps=1"]
    assert get_run_directory(*overrides) == get_run_directory()


def test_each_setting_that_affects_the_result_changes_the_run_directory():
    overrides = ["seed=0", "optim.lr=1e-3", "seed=1", "trainer.accumulate_grad_batches=2"]
    assert len(set(map(get_run_directory, overrides))) == len(overrides)


def test_resolving_fills_in_a_copy_of_the_requested_config():
    experiment = Experiment(compose(get_toy_overrides("trainer.max_steps=null", "trainer.max_epochs=1")))
    requested_config = copy.deepcopy(experiment.config)
    resolved = resolve_experiment(experiment, resolve_hardware(experiment))
    assert resolved.config["trainer"]["max_steps"] == resolved.data.batches_per_epoch()
    assert experiment.config == requested_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.widht=8", "Did you mean model.width?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("+typo=1", "no setting typo"),
        ("+trainer.max_step=1", "Did you mean max_steps?"),
        ("model=bahdanau model.heads=2", "model=bahdanau has no setting model.heads"),
        ("model=transfomer", "Did you mean transformer?"),
        ("recipe=nothing", "There is no recipe=nothing"),
        ("model.width=wide", "model.width='wide' is not valid: expected a valid integer"),
        ("model.width=true", "model.width=True is not valid"),
        ("model.dropout=1.5", "less than 1"),
        ("optim.lr=nan", "optim.lr=nan is not valid"),
        ("model.norm=middle", "'pre' or 'post'"),
        ("model.width=30 model.heads=4", "model.heads=4 does not divide model.width=30"),
        ("model.width=12 model.positions=rotary", "must be even"),
        ("model.positions=learned model.max_positions=4", "Raise model.max_positions"),
        ("optim.lr=1,2", "axis of a study"),
        ("width", "KEY=VALUE"),
        ("trainer=3", "trainer"),
        ("trainer.monitor=test/bleu", "must be one of val/bleu"),
        ("trainer.accelerator=cuda trainer.devices=[99]", "needs 100 GPU"),
        ("data=parallel", "Name the training text"),
        ("data=parallel data.train=nowhere.tsv", "nowhere.tsv, which is not a file"),
        ("data=multi30k data.tgt_lang=es", "one of en, de, fr"),
        ("data=multi30k data.test_set=test2016", "test_2016_flickr"),
        ("data.vocab_size=100", "too small"),
    ],
)
def test_an_invalid_override_gives_a_short_error_before_training(command, overrides, message):
    skip_if_deleted("translation")
    status, output, error = command("train", *overrides.split())
    assert status == 2
    assert output == ""
    assert message in error
    assert len(error.splitlines()) <= 4
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "path", sorted(get_package_resource("configs").glob("[dor]*/*.yaml")), ids=lambda path: path.stem
)
def test_every_builtin_config_passes_its_schema(path):
    group = path.parent.name
    overrides = [f"{group}={path.stem}"]
    if group == "optim" and not is_available("translation"):
        overrides.append(f"data={DATA_NAMES[0]}")
    assert Experiment(compose(overrides)).config["chosen"][group] == path.stem


def test_a_path_needs_no_quotes():
    assert compose(["out=läufe/a (1)"])["out"] == "läufe/a (1)"


def test_paths_in_a_list_need_no_quotes():
    config = compose(get_toy_overrides("data.train=[训练.en,it's.de]"))
    assert config["data"]["train"] == ["训练.en", "it's.de"]


@given(st.text("a\\'\" ,", max_size=6))
def test_a_quoted_value_is_parsed_unchanged(text):
    (override,) = parse_overrides([f"key={quote_value(text)}"])
    assert override.value() == text


# The overrides that `wandb agent` passes to a trial

TRIAL_ENVIRONMENT = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
ITEMS = SCALARS | st.text("aN one,'=", max_size=5)


@given(SCALARS | st.lists(ITEMS, max_size=3) | st.dictionaries(st.sampled_from(["hours", "days"]), ITEMS))
@example([None, "None"])
def test_a_trial_value_is_parsed_as_the_sweep_specified_it(value):
    with mock.patch.dict(os.environ, TRIAL_ENVIRONMENT):
        overrides = add_trial_overrides([f"key={value}"])  # The agent formats it in this way.
    values = {override.key_or_group: override.value() for override in parse_overrides(overrides)}
    assert values["key"] == value


def test_none_is_a_string_outside_a_trial():
    assert add_trial_overrides(["wandb.name=None"]) == ["wandb.name=None"]


def test_none_is_null_in_a_trial():
    with mock.patch.dict(os.environ, TRIAL_ENVIRONMENT):
        assert compose(add_trial_overrides(["trainer.patience=None"]))["trainer"]["patience"] is None

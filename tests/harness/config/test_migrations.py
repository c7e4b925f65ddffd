"""Stored runs still open after a class, a setting or a weight is added or renamed."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.migrations import Renames, SettingsMigration
from seqlab.models import transformer

import stored_names
from helpers import (
    USER_CODE,
    get_toy_overrides,
    load_experiment,
    load_weights,
    read_file_tree,
    skip_if_deleted,
    start_command,
    wait_for_exit_status,
    write_study,
    write_user_code,
)

BEFORE = """
from dataclasses import dataclass
from torch import nn
from seqlab.models.base import Memory
from seqlab.models.seq2seq import Seq2Seq

class Encoder(nn.Module):
    def __init__(self, width, gain):
        super().__init__()
        self.mix = nn.Linear(width, width)
        self.second = nn.Linear(width, width)
        self.gain = gain

    def forward(self, x, layout):
        x = self.second(self.mix(x).tanh()) * self.gain
        return Memory(x, layout, layout.mean(x))

@dataclass(frozen=True, kw_only=True)
class Mine(Seq2Seq):
    size: float

    def encoder(self):
        return Encoder(self.width, self.size)
"""
MIX_LINE = "        self.mix = nn.Linear(width, width)\n"
SECOND_LINE = "        self.second = nn.Linear(width, width)\n"
# The class moves, a setting is renamed and one is added, and a weight is renamed and built later.
AFTER = (
    BEFORE.replace(MIX_LINE + SECOND_LINE, SECOND_LINE + MIX_LINE)
    .replace("self.mix", "self.blend")
    .replace("size: float", "gain: float\n    boost: float = 1.0")
    .replace("self.size", "self.gain * self.boost")
)
MIGRATIONS = {
    "targets": {"before": "after"},
    "settings": {"after.Mine": {"size": "gain"}},
    "weights": {r"\bmix\b": "blend"},
}


def write_code_directory(module_name, source, settings, migrations=None):
    """Write a directory that is named after its one module, with the config model=mine."""
    Path(module_name, "configs/model").mkdir(parents=True)
    Path(module_name, f"{module_name}.py").write_text(source)
    model_config = {"defaults": ["seq2seq", "_self_"], "_target_": f"{module_name}.Mine", **settings}
    Path(module_name, "configs/model/mine.yaml").write_text(yaml.safe_dump(model_config))
    Path(module_name, "configs/migrations.yaml").write_text(yaml.safe_dump(migrations))
    shutil.copy(USER_CODE / "probes.py", module_name)


def get_overrides(*overrides):
    common = ["task._target_=probes.Probe", "trainer.average_decay=0.9", "optim=adamw"]
    return get_toy_overrides(*common, *overrides, model="mine", out="null")


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    """A directory with the code `before` and `after`, and with the run `finished`, which `before` trained."""
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr("sys.path", list(sys.path))
        write_code_directory("before", BEFORE, {"size": 2.0})
        write_code_directory("after", AFTER, {"gain": 2.0, "boost": 1.0}, MIGRATIONS)
        seqlab.train(get_overrides("code=before", "out=finished"))
    return directory


@pytest.fixture
def project(project_template):
    shutil.copytree(project_template, ".", dirs_exist_ok=True)


@pytest.mark.slow
def test_a_migrated_run_gives_its_stored_scores_and_is_not_modified(project):
    files = read_file_tree("finished")
    run = seqlab.load("finished", code="after")
    assert run.evaluate()["metrics"].items() <= run.result["metrics"].items()
    assert read_file_tree("finished") == files


@pytest.mark.slow
def test_a_migrated_run_resumes_in_its_directory_with_its_optimizer_state_and_average(project):
    assert wait_for_exit_status(start_command("train", *get_overrides("code=before"), PROBE_SIGNAL="3 SIGTERM")) == 143
    (run_directory,) = Path("runs").iterdir()
    for _ in range(2):  # The second call finds it finished.
        assert seqlab.train(get_overrides("code=after"), "keep").path == run_directory
    for checkpoint_name in ("last", "best"):
        weights = load_weights("finished", checkpoint_name)
        expected = {re.sub(r"^encoder\.mix\.", "encoder.blend.", name): weight for name, weight in weights.items()}
        assert_close(load_weights(run_directory, checkpoint_name), expected, atol=1e-6, rtol=0)


@pytest.mark.slow
def test_init_loads_renamed_weights(project):
    files = read_file_tree("finished")
    run = seqlab.train(get_overrides("code=after", "init=finished", "out=child"))
    assert run.result["init"]["fresh"] == []
    assert read_file_tree("finished") == files


@pytest.mark.slow
def test_a_study_reuses_a_migrated_run_only_while_a_new_setting_is_at_its_default(project, command):
    command("study", write_study(get_overrides()), "code=before")
    files = read_file_tree("runs/s/runs")
    _, output, _ = command("study", "s.yaml", "code=after", "--dry-run")
    assert "1 done, 0 to do" in output
    _, output, _ = command("study", "s.yaml", "code=after", "model.boost=2", "--dry-run")
    assert "0 done, 1 to do" in output
    assert read_file_tree("runs/s/runs") == files


@pytest.mark.slow
@pytest.mark.parametrize(("part", "remedy"), [("targets", "--code DIR"), ("weights", r"'\\bmix\\b': blend")])
def test_opening_a_run_without_its_migration_names_the_remedy(project, part, remedy):
    Path("after/configs/migrations.yaml").write_text(yaml.safe_dump(MIGRATIONS | {part: None}))
    with pytest.raises(SeqlabError, match=remedy):
        seqlab.load("finished", code="after").evaluate()


# The records in stored/names.jsonl


@pytest.mark.slow
@pytest.mark.parametrize("choice", stored_names.list_choices())
def test_runs_stored_with_the_recorded_settings_and_weights_still_open(choice):
    records = stored_names.read_records(choice)
    assert records, f"Run `make names`, which records the settings and weights of {choice}."
    messages = {message for record in records for message in stored_names.find_incompatibilities(record)}
    remedy = f"If no stored run matters, delete the lines of {choice} in {stored_names.RECORDS_PATH}."
    assert not messages, "\n".join([*sorted(messages), remedy])


@dataclass(frozen=True, kw_only=True)
class RequiredGate(transformer.Transformer):
    gate: bool


@dataclass(frozen=True, kw_only=True)
class OptionalGate(transformer.Transformer):
    gate: bool = False
    module_name = "gate"

    def encoder(self):
        encoder = super().encoder()
        encoder.add_module(self.module_name, torch.nn.Linear(1, 1) if self.gate else None)
        return encoder


@dataclass(frozen=True, kw_only=True)
class ChangedDefault(OptionalGate):
    gate: bool = True


class RenamedGate(OptionalGate):
    module_name = "door"


class RenamedNorm(transformer.Transformer):
    def stack(self, *layers):
        stack = super().stack(*layers)
        stack.top = stack._modules.pop("norm")
        return stack


@pytest.fixture(scope="module")
def transformer_records():
    """The released record of model=transformer, and those of a later version that has the setting `gate`."""
    skip_if_deleted("translation")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer, "Transformer", OptionalGate)
        later_records = list(stored_names.make_current_records("model=transformer"))
    return {
        "released": stored_names.read_records("model=transformer")[0],
        "gate off": later_records[0],
        "gate on": later_records[-1],
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "record_name", "pattern"),
    [
        (RequiredGate, "released", r"model\.gate needs a value.* a default in RequiredGate"),
        (ChangedDefault, "gate off", r"default of model\.gate in Python was False"),
        (RenamedGate, "gate on", r"'\\bgate\\b': door"),
        (RenamedNorm, "gate off", r"no setting model\.gate.* under `settings`"),
        (RenamedNorm, "released", r"configs/migrations\.yaml: '\\bnorm\\b': top"),
    ],
)
def test_a_change_without_a_migration_is_reported_with_its_remedy(
    transformer_records, monkeypatch, model_class, record_name, pattern
):
    monkeypatch.setattr(transformer, "Transformer", model_class)
    messages = stored_names.find_incompatibilities(transformer_records[record_name])
    assert re.search(pattern, " ".join(messages))


@pytest.mark.slow
def test_a_new_setting_with_a_default_needs_no_migration(transformer_records, monkeypatch):
    monkeypatch.setattr(transformer, "Transformer", OptionalGate)
    assert stored_names.find_incompatibilities(transformer_records["released"]) == []


# Entries of migrations.yaml


def write_migrated_model(migrations, class_name):
    """Write user code with `migrations`, and return the overrides that select its class `class_name`."""
    code = write_user_code("""
        class MineV1(Transformer): ...

        Alias = MineV1

        @dataclass(frozen=True, kw_only=True)
        class Mine(Transformer):
            size: int = 1
            gain: int = 2
    """)
    Path("code/configs/migrations.yaml").write_text(yaml.safe_dump(migrations))
    return get_toy_overrides(code, f"model._target_=mine.{class_name}")


@pytest.mark.parametrize(
    ("migrations", "class_name", "message"),
    [
        (
            {"targets": {"mine.Mine": "mine.MineV1"}},
            "Mine",
            "maps mine.Mine to mine.MineV1, but mine.Mine still exists",
        ),
        ({"targets": {"mine.Mine": "mine.MineV1"}}, "MineV1", "but mine.Mine still exists"),
        ({"settings": {"mine.Mine": {"size": "gain"}}}, "Mine", "maps model.size to gain, but model.size still exists"),
        ({"settings": {"mine.Mine": {"size": None}}}, "Mine", "maps model.size to null"),
    ],
)
def test_a_migration_whose_old_name_is_in_use_is_rejected(migrations, class_name, message):
    with pytest.raises(SeqlabError, match=message):
        seqlab.train(write_migrated_model(migrations, class_name))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "migrations",
    [
        {"targets": {"mine.Alias": "mine.MineV1"}},
        {"settings": {"mine.Mine": {"gain": "size", "size": "gain", "old": "size"}}},
    ],
)
def test_a_migration_from_an_alias_or_for_another_class_is_accepted(migrations):
    resolved = load_experiment(write_migrated_model(migrations, "MineV1"))
    assert type(resolved.requested.model).__name__ == "MineV1"


@pytest.fixture
def package_migration():
    renames = Renames(targets={"nets": "nets.attention"}, settings={"nets.attention.Net": {"vec": "vectors"}})
    return SettingsMigration(renames, {})


@pytest.mark.parametrize("target", ["nets.Net", "nets.attention.Net"])
def test_a_module_may_become_a_package(package_migration, target):
    assert package_migration({"model._target_": target}) == {"model._target_": "nets.attention.Net"}


@pytest.mark.parametrize("target", ["nets.Net", "nets.attention.Net"])
def test_an_input_checksum_follows_its_renamed_setting(package_migration, target):
    provenance = {"settings": {"model._target_": target}, "inputs": {"model.vec": "checksum"}}
    assert package_migration.migrate_input_checksums(provenance) == {"model.vectors": "checksum"}


def test_a_new_path_setting_keeps_the_run_directory():
    skip_if_deleted("forecasting")
    header = "from seqlab.tasks.forecasting.sine import Sine\n@dataclass(kw_only=True, eq=False)\nclass Mine(Sine):"
    write_user_code(f"{header} pass", "before")
    write_user_code(f"{header} extra: str | None = None; path_settings = (*Sine.path_settings, 'extra')", "after")
    overrides = ["data=sine", "data._target_=mine.Mine", "model=last_value", "wandb.mode=disabled"]
    stored_run = seqlab.train([*overrides, "code=before"])
    assert seqlab.train([*overrides, "code=after"], "keep").path == stored_run.path

"""Corrupt files are detected, and stored names and links never lead out of a run or study directory."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from seqlab import SeqlabError
from seqlab.data.work_cache import get_cache_directory
from seqlab.harness.cli import main
from seqlab.harness.run.directory import RunDirectory

from helpers import PROBE, get_toy_overrides, list_run_directories, load_experiment, read_file_tree, write_study

OUTSIDE_FILES = {Path("outside/test.txt"): b"private\n" * 12}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_bit(path):
    """Change one byte that holds data, and keep a JSON file valid."""
    content = bytearray(path.read_bytes())
    index = len(content) // 2
    if path.suffix == ".jsonl":
        while content[index] not in b"2468":
            index += 1
    elif path.suffix == ".ckpt":  # Its middle may be padding.
        with zipfile.ZipFile(path) as archive:
            largest_member = max(map(archive.read, archive.namelist()), key=len)
        index = content.index(largest_member) + 9
    content[index] ^= 1
    path.write_bytes(content)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
def test_a_corrupt_cache_entry_is_rebuilt(monkeypatch):
    monkeypatch.setenv("SEQLAB_CACHE", "cache")
    experiment = load_experiment(get_toy_overrides())
    expected = read_file_tree(get_cache_directory())
    for corrupt in (truncate_file, flip_bit, Path.unlink):
        for name in ("0.tokens", "corpus.json", "test.reference"):
            (path,) = get_cache_directory().rglob(name)
            corrupt(path)
            experiment.build_data().setup()
            assert read_file_tree(get_cache_directory()) == expected, (corrupt, name)


@pytest.mark.parametrize("corrupt", [truncate_file, flip_bit])
@pytest.mark.parametrize(
    ("name", "command_line"),
    [
        ("checkpoints/best.ckpt", "evaluate run"),
        ("checkpoints/last.ckpt", "extend run --steps 200"),
        ("metrics.jsonl", "extend run --steps 200"),
        ("data/test.reference.txt", "evaluate run"),
    ],
)
def test_the_error_names_a_corrupt_file_of_a_finished_run(trained, command, corrupt, name, command_line):
    shutil.copytree(trained.path, "run")
    corrupt(Path("run", name))
    status, _, error = command(*command_line.split())
    assert status == 2
    assert f"{name} is corrupt" in error


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("result", "steps", "many"),
        ("result", "metrics", {"test/bleu": "high"}),
        ("provenance", "source", {}),
        ("provenance", "restarts", [{"step": 3}]),
    ],
)
def test_the_error_names_an_invalid_key_of_a_stored_record(trained, name, key, value):
    run = RunDirectory(shutil.copytree(trained.path, "run"))
    update_json(run.path / f"{name}.json", **{key: value})
    with pytest.raises(SeqlabError, match=rf"{name}\.json is corrupt \({key}"):
        getattr(run, f"read_{name}")()


def run_main(patch, *arguments):
    """Like the `command` fixture, for module-scoped fixtures. Return the exit status."""
    patch.setattr(sys, "argv", ["seqlab", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code


def get_stopped_overrides():
    return get_toy_overrides(*PROBE, "trainer.log_every_n_steps=1")


@pytest.fixture(scope="module")
def stopped_run(isolated, tmp_path_factory):
    """The directory of a run that SIGTERM stopped at update 4."""
    directory = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("PROBE_SIGNAL", "4 SIGTERM")
        assert run_main(patch, "train", *get_stopped_overrides()) == 143
    return directory / "run"


@pytest.mark.parametrize("corrupt", [truncate_file, flip_bit])
@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/last.ckpt"])
def test_the_error_names_a_corrupt_file_of_a_stopped_run(stopped_run, command, name, corrupt):
    shutil.copytree(stopped_run, "run")
    corrupt(Path("run", name))
    status, _, error = command("train", *get_stopped_overrides())
    assert status == 2
    assert str(Path("run", name)) in error


def test_a_stopped_run_resumes_without_its_deleted_history(stopped_run, command):
    shutil.copytree(stopped_run, "run")
    Path("run/metrics.jsonl").unlink()
    status, _, progress = command("train", *get_stopped_overrides())
    assert status == 0
    assert "history will begin after update 4" in progress


@pytest.fixture(scope="module")
def study_template(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert run_main(patch, "study", write_study()) == 0
    return directory


@pytest.fixture
def study_run(study_template):
    """Copy a finished study into the working directory, beside `OUTSIDE_FILES`, and return its run's directory."""
    shutil.copytree(study_template / "runs", "runs")
    write_study(get_toy_overrides("wandb.mode=offline"))
    for path, content in OUTSIDE_FILES.items():
        path.parent.mkdir()
        path.write_bytes(content)
    (run_directory,) = list_run_directories()
    return run_directory


def assert_command_fails(command, arguments, expected_error):
    status, _, error = command(*arguments)
    assert status == 2
    assert expected_error in error
    assert read_file_tree("outside") == OUTSIDE_FILES


@pytest.mark.slow
@pytest.mark.parametrize("path", ["runs/s/study.json", "{run}/provenance.json"])
def test_a_stored_id_must_not_be_a_path(study_run, command, path):
    update_json(Path(path.format(run=study_run)), id="x/../../../../outside")
    assert_command_fails(command, ["study", "s.yaml"], "letters, digits and underscores")


@pytest.mark.slow
def test_a_stored_run_name_must_not_be_a_path(study_run, command):
    path = Path("runs/s/study.json")
    path.write_text(path.read_text().replace(study_run.name, ".."))
    assert_command_fails(command, ["report", "runs/s"], "outside its directory")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("link", "command_line"),
    [
        ("runs/s/figures", "report runs/s"),
        ("{run}/predictions", "report runs/s"),
        ("{run}/wandb", "study s.yaml"),
        ("{run}/inspect", "inspect {run}"),
        ("{run}/data", "evaluate {run}"),
        ("{run}/figures", "train {overrides}"),
    ],
)
def test_a_link_must_not_lead_out_of_the_directory(study_run, command, link, command_line):
    link_path = Path(link.format(run=study_run))
    shutil.rmtree(link_path, ignore_errors=True)
    link_path.symlink_to(Path("outside").absolute())
    arguments = command_line.format(run=study_run, overrides=" ".join(get_toy_overrides(out=study_run))).split()
    assert_command_fails(command, arguments, "is a link that leads out")

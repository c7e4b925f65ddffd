"""Use a stored run, which may come from an untrusted author."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import seqlab
from seqlab import SeqlabError

from helpers import get_toy_overrides, read_file_tree, write_user_code

USER_MODEL = "class Mine(Transformer): pass"
MARKER_NAME = "executed"  # A file that untrusted code would create.


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.width=8", "fixed by training"),
        ("search.bean=2", "Did you mean search.beam"),
        ("search.beam=0", "greater than 0"),
        ("data.vocab_size=9", "training alone"),
        ("data.val=x.tsv", "--split"),
    ],
)
def test_evaluate_rejects_an_invalid_or_ineffective_override(trained, override, message):
    with pytest.raises(SeqlabError, match=message):
        trained.evaluate([override])


def write_predictions(run, max_length):
    run.evaluate(["search.beam=1", f"search.max_length={max_length}"], predictions="output")


def test_predictions_replace_earlier_predictions(trained):
    write_predictions(trained, max_length=2)
    earlier_text = Path("output/test.txt").read_text()
    write_predictions(trained, max_length=3)
    assert Path("output/test.txt").read_text() != earlier_text


def test_predictions_do_not_replace_an_edited_file(trained):
    write_predictions(trained, max_length=2)
    Path("output/test.txt").write_text("mine")
    files_before = read_file_tree("output")
    with pytest.raises(SeqlabError, match="not on record as seqlab's output"):
        write_predictions(trained, max_length=3)
    assert read_file_tree("output") == files_before


def test_predictions_are_not_written_into_the_run_directory(trained):
    with pytest.raises(SeqlabError, match="inside the run directory"):
        trained.evaluate(predictions=trained.path / "predictions")


@pytest.mark.slow
def test_an_inspection_does_not_replace_a_user_file(trained):
    Path("output").mkdir()
    Path("output/inspect.html").write_text("mine")
    with pytest.raises(SeqlabError, match="not on record as seqlab's output"):
        trained.inspect("A dog.", attribution=False).write("output")
    assert read_file_tree("output") == {Path("output/inspect.html"): b"mine"}


@pytest.mark.parametrize(
    "target", ["os.system", "untrusted.Model", "seqlab.harness.run.distributed.os", "seqlab.harness.run.directory.Path"]
)
def test_a_stored_config_builds_only_trusted_classes(trained, target, monkeypatch):
    shutil.copytree(trained.path, "run")
    Path("run/untrusted.py").write_text(f"open('{MARKER_NAME}', 'w')")
    monkeypatch.syspath_prepend("run")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["code"] = "run"
    config["model"]["_target_"] = target
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    run = seqlab.load("run")
    for use_run in (lambda: run.translate(["a"]), run.evaluate, run.reproduce):
        with pytest.raises(SeqlabError, match=r"not part of seqlab|must be a subclass|must define the method"):
            use_run()
    assert not Path(MARKER_NAME).exists()


class CreatesMarkerWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path(MARKER_NAME),)


def test_a_stored_checkpoint_executes_no_code(trained):
    shutil.copytree(trained.path, "run")
    torch.save({"format": 1, "metadata": CreatesMarkerWhenUnpickled()}, "run/checkpoints/best.ckpt")
    with pytest.raises(SeqlabError, match="more than tensors"):
        seqlab.load("run").translate(["a"])
    assert not Path(MARKER_NAME).exists()


@pytest.fixture(scope="module")
def user_model_run(isolated, tmp_path_factory):
    """The directory of a finished run of `USER_MODEL`."""
    directory = tmp_path_factory.mktemp("user_model")
    code = write_user_code(USER_MODEL, directory / "code")
    return seqlab.train(get_toy_overrides(code, "model._target_=mine.Mine", out=directory / "run")).path


def test_user_code_is_not_loaded_unless_the_caller_names_it(user_model_run):
    with pytest.raises(SeqlabError, match="--code DIR"):
        seqlab.load(user_model_run).translate(["a"])


@pytest.mark.parametrize(("suffix", "is_reported"), [("", False), ("  # A comment.", False), ("\nedited = True", True)])
def test_inference_reports_edited_user_code(user_model_run, capfd, suffix, is_reported):
    write_user_code(USER_MODEL + suffix)
    translations = seqlab.load(user_model_run, "code").translate(["The dog."])
    assert len(translations) == 1
    assert ("mine.py changed after training" in capfd.readouterr().err) == is_reported

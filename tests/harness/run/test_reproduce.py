"""Reproduce, extend and resume a stored run."""

import json
import shutil
from pathlib import Path

import pytest

import seqlab
from seqlab import SeqlabError

from helpers import (
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    have_same_weights,
    read_file_tree,
    read_history,
    read_run_json,
    write_tsv,
    write_user_code,
)

DATA_WITH_A_SHORTENED_SPLIT = """
    from seqlab.tasks.translation.toy import Toy

    class Data(Toy):
        def read(self, split):
            examples = list(super().read(split))
            return iter(examples[1:] if split == {!r} else examples)
"""


@pytest.fixture(scope="module")
def run_template(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parallel")
    seqlab.train(get_parallel_overrides(f"data.train={write_pairs(directory / 'a.tsv', 60)}", out=directory / "run"))
    return directory


@pytest.fixture
def run(run_template):
    """A finished run of 6 updates on the 60 pairs in a.tsv, both in the working directory."""
    shutil.copytree(run_template, ".", dirs_exist_ok=True)
    return seqlab.load("run")


def write_pairs(path, pair_count):
    return write_tsv(path, generate_toy_pairs(pair_count))


def test_an_unchanged_run_reproduces_identically(run, command):
    status, output, _ = command("reproduce", "run", "wandb.mode=disabled")
    assert status == 0
    assert output.startswith("Identical:")
    assert have_same_weights("run", "run.reproduced1")


def test_a_different_reproduction_lists_the_causes(run, command):
    write_pairs("a.tsv", 70)
    record = read_run_json("run", "provenance.json")
    record["versions"]["torch"] = "1.0"
    Path("run/provenance.json").write_text(json.dumps(record))
    shutil.copytree("run", "run.reproduced1")  # A finished reproduction is not reused.
    status, output, _ = command("reproduce", "run", "data.train=a.tsv", "wandb.mode=disabled")
    assert status == 1
    for expected in ("Not identical", "data: train.tsv", "versions: torch: 1.0 ->", "code: the same", "reproduced2"):
        assert expected in output


def test_training_a_finished_run_for_longer_suggests_an_extension(run):
    with pytest.raises(SeqlabError, match="seqlab extend run"):
        seqlab.train(get_parallel_overrides("data.train=a.tsv", "trainer.max_steps=10"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 10, "overrides": ["optim.lr=1"]}, r"optim\.lr"),
        ({"steps": 6}, "already has 6 updates"),
        ({"steps": 10, "out": "run/longer"}, "needs a separate directory"),
    ],
)
def test_an_invalid_extension_raises_an_error(run, arguments, message):
    with pytest.raises(SeqlabError, match=message):
        run.extend(**arguments)


def test_an_extension_continues_from_its_unchanged_parent(run, command):
    parent_files = read_file_tree("run")
    status, _, progress = command("extend", "run", "--steps", 10, "wandb.mode=disabled")
    assert status == 0
    assert read_file_tree("run") == parent_files
    assert "update 6 " not in progress
    assert [row["step"] for row in read_history("run.to10")] == [6, 10]


@pytest.mark.slow
def test_an_extension_can_be_reproduced(run):
    assert run.extend(10, ["wandb.mode=disabled"]).reproduce(["wandb.mode=disabled"]).identical


def write_data_code(shortened_split):
    """Write a `code` directory whose data omits the first example of `shortened_split`, and return its name."""
    directory = f"code_{shortened_split}"
    write_user_code(DATA_WITH_A_SHORTENED_SPLIT.format(shortened_split), directory)
    return directory


@pytest.mark.slow
def test_a_run_continues_with_edited_code_only_if_it_reads_the_same_examples():
    overrides = get_toy_overrides("data._target_=mine.Data", "trainer.max_steps=2")
    seqlab.train([*overrides, f"code={write_data_code('no_split')}"])
    for split in ("train", "val"):
        with pytest.raises(SeqlabError, match=f"reads other examples for {split} than"):
            seqlab.load("run", write_data_code(split)).extend(3, ["wandb.mode=disabled"], stale="keep")

    Path("run/result.json").unlink()  # As after an interruption before the test.
    files_before = read_file_tree("run")
    with pytest.raises(SeqlabError, match="reads other examples for test than"):
        seqlab.train([*overrides, f"code={write_data_code('test')}"], "keep")
    assert read_file_tree("run") == files_before

    resumed = seqlab.train([*overrides, f"code={write_data_code('other_split')}"], "keep")
    expected_note = "Training continued from update 2 with other code (mine.py)."
    assert expected_note in resumed.result["notes"]
    assert expected_note in resumed.evaluate()["notes"]

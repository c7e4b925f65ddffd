"""A score on items that a model was trained or selected on is marked wherever it appears."""

from contextlib import chdir
from pathlib import Path

import pytest

import seqlab
from seqlab import SeqlabError
from seqlab.data.overlap import TrainingFingerprints

from helpers import (
    generate_toy_pairs,
    get_labelled_overrides,
    get_parallel_overrides,
    get_text_overrides,
    load_experiment,
    write_labelled,
    write_study,
    write_tsv,
)

PAIRS = list(dict(generate_toy_pairs(200)).items())
OVERLAPPING_SPLITS = {"train": PAIRS[:60], "val": PAIRS[62:70], "test": PAIRS[53:63]}
NOTE = "7 of 10 items also occur in the training data; 1 of 10 items also occur in the validation data"
ONE_STEP = "trainer.max_steps=1"


def write_splits(**pairs_by_split):
    """Write a TSV file for each split, and return the overrides that name them."""
    return [f"data.{split}={write_tsv(f'{split}.tsv', pairs)}" for split, pairs in pairs_by_split.items()]


@pytest.mark.parametrize("command_name", ["train", "study"])
def test_validation_on_the_test_pairs_is_an_error_before_any_output(command, command_name):
    arguments = get_parallel_overrides(*write_splits(train=PAIRS[:60], val=PAIRS[60:71][::-1], test=PAIRS[60:70]))
    if command_name == "study":
        arguments = [write_study(arguments)]
    status, _, error = command(command_name, *arguments)
    assert status == 2
    assert "would be chosen on the test set" in error
    assert not list(Path().glob("run*"))


def test_validation_on_the_labelled_test_texts_is_an_error():
    write_labelled()
    with pytest.raises(SeqlabError, match="would be chosen on the test set"):
        seqlab.train(get_labelled_overrides("data.val=a.csv", "data.test=a.csv"))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "leaked_pairs",
    [
        pytest.param([(f"synthetic {index}", PAIRS[index][1]) for index in range(7)], id="references as targets"),
        pytest.param([(target, source) for source, target in PAIRS[:7]], id="reversed pairs"),
    ],
)
def test_either_side_of_a_test_pair_is_found_in_either_side_of_training(leaked_pairs):
    splits = write_splits(train=PAIRS[50:], val=PAIRS[10:20], test=PAIRS[:10])
    write_tsv("b.tsv", leaked_pairs)
    data = load_experiment(get_parallel_overrides(*splits, "+data.more_train.b=b.tsv")).data
    TrainingFingerprints.from_data(data, None).save(Path("seen.npz"))
    fingerprints = TrainingFingerprints.load(Path("seen.npz"))
    assert fingerprints.count_overlap(data, "val") == {}
    assert fingerprints.count_overlap(data, "test") == {"train": 7}


@pytest.mark.slow
def test_overlap_is_marked_in_every_form_of_a_report(command):
    _, output, _ = command("study", write_study(get_parallel_overrides(*write_splits(**OVERLAPPING_SPLITS), ONE_STEP)))
    for name in ("report.md", "report.html", "table.tex", "results.csv", "summary.csv"):
        assert NOTE in Path("runs/s", name).read_text(), name
    assert "0‡" in output
    assert r"$^\ddagger$ &" in Path("runs/s/table.tex").read_text()


@pytest.fixture(scope="module")
def overlapping_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overlap")
    with chdir(directory):
        return seqlab.train(
            get_parallel_overrides(*write_splits(**OVERLAPPING_SPLITS), ONE_STEP, out=directory / "run")
        )


@pytest.mark.slow
def test_overlap_is_stored_in_the_result(overlapping_run):
    assert overlapping_run.result["overlap"] == {"val": {}, "test": {"train": 7, "val": 1}}
    assert f"test: {NOTE}." in overlapping_run.result["notes"]


@pytest.mark.slow
def test_evaluate_counts_the_overlap_of_the_exported_test_split(overlapping_run):
    assert overlapping_run.evaluate()["overlap"] == {"test": {"train": 7, "val": 1}}


@pytest.mark.slow
@pytest.mark.parametrize(("pairs", "expected"), [(PAIRS[:60], {"train": 60}), (PAIRS[100:110], {})])
def test_evaluate_counts_the_overlap_of_a_new_test_file(overlapping_run, pairs, expected):
    assert overlapping_run.evaluate(write_splits(test=pairs))["overlap"] == {"test": expected}


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    """A directory with the run `first`, on the first 40 targets, and the run `second`, which starts from it."""
    directory = tmp_path_factory.mktemp("pretrained")
    with chdir(directory):
        Path("a.txt").write_text("".join(f"{target}\n" for _, target in PAIRS[:40]))
        Path("b.txt").write_text("".join(f"{target}\n" for _, target in PAIRS[100:150]))
        seqlab.train(
            get_text_overrides("data.val=b.txt", "data.test=a.txt", ONE_STEP, model="transformer", out="first")
        )
        seqlab.train(get_text_overrides("data.train=b.txt", "init=first", ONE_STEP, model="transformer", out="second"))
    return directory


@pytest.mark.slow
def test_overlap_is_counted_for_a_language_model(pretrained_directory):
    assert seqlab.load(pretrained_directory / "first").result["overlap"]["test"] == {"train": 40}


@pytest.mark.slow
def test_overlap_with_the_init_of_init_is_counted(pretrained_directory):
    overrides = [*write_splits(train=PAIRS[50:100], test=PAIRS[35:45]), f"init={pretrained_directory / 'second'}"]
    run = seqlab.train(get_parallel_overrides(*overrides, "data.vocab_size=800", ONE_STEP))
    assert run.result["overlap"]["test"] == {"init": 5}


@pytest.mark.slow
def test_a_vocab_size_that_differs_from_that_of_init_is_an_error(pretrained_directory):
    overrides = [*write_splits(train=PAIRS[50:100]), f"init={pretrained_directory / 'second'}"]
    with pytest.raises(SeqlabError, match=r"data\.vocab_size=500 would have no effect"):
        seqlab.train(get_parallel_overrides(*overrides))

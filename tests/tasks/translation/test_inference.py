"""N-best lists, samples, ensembles and the scores of sentence pairs."""

import copy
import math
from itertools import batched
from pathlib import Path

import pytest
import torch

import seqlab
from seqlab import SeqlabError
from seqlab.data.tokenizer import END

from helpers import generate_toy_pairs, get_parallel_overrides, remove_trainer_overrides, write_tsv

SOURCES = [source for source, _ in generate_toy_pairs(6, seed=3)]


@pytest.fixture
def untrained_task():
    """A task whose vocabulary differs from that of `trained`."""
    write_tsv("train.tsv", generate_toy_pairs(200))
    task, _ = seqlab.build(remove_trainer_overrides(get_parallel_overrides("data.train=train.tsv")))
    return task


@pytest.fixture
def modified_task(trained):
    """A copy of the trained task with other weights."""
    task = copy.deepcopy(trained.task)
    with torch.no_grad():
        task.output_weight.mul_(0.5)
    return task


def generate_texts(run, n, **options):
    texts = []
    for candidates in run.n_best(SOURCES, n, **options):
        texts.append([candidate.text for candidate in candidates])
    return texts


def score_pair(run, source, target, ensemble=()):
    return next(run.score_pairs([(source, target)], ensemble))


def read_test_pairs(run):
    sources = (run.path / "data/test.source.txt").read_text().splitlines()
    references = (run.path / "data/test.reference.txt").read_text().splitlines()
    return list(zip(sources, references, strict=True))


# N-best lists


@pytest.fixture
def printed_n_best(trained, command):
    """The (score, text) rows that `translate --nbest 3` prints for each of `SOURCES`, and for a blank line at index 3."""
    Path("in.txt").write_text("\n".join([*SOURCES[:3], "", *SOURCES[3:]]))
    _, output, _ = command("translate", trained.path, "--input", "in.txt", "--nbest", 3, "--beam", 4, "--scores")
    return list(batched([line.split("\t") for line in output.splitlines()], 3))


def test_an_n_best_list_begins_with_the_translation_of_its_line(trained, printed_n_best):
    first_texts = [text for (_, text), *_ in printed_n_best]
    assert first_texts == trained.translate([*SOURCES[:3], "", *SOURCES[3:]], beam=4)


def test_the_scores_of_an_n_best_list_decrease(printed_n_best):
    for rows in printed_n_best[:3] + printed_n_best[4:]:
        first, second, third = (float(score) for score, _ in rows)
        assert first > second > third


def test_the_n_best_list_of_a_blank_line_is_blank(printed_n_best):
    assert list(printed_n_best[3]) == [["-inf", ""]] * 3


def test_two_segmentations_of_one_text_are_listed_once(untrained_task):
    tokenizer = untrained_task.tokenizer
    # With only these tokens, "a" and "e" each have two segmentations: a subword and a byte.
    allowed_ids = {END, *tokenizer._pieces.piece_to_id(["a", "e", "<0x61>", "<0x65>"])}
    tokenizer.get_suppressed_token_ids = lambda: sorted(set(range(len(tokenizer))) - allowed_ids)
    for candidates in untrained_task.n_best(["The dog sleeps.", "A cat."], 10):
        texts = [text for text, score in candidates if score > -math.inf]
        assert len(texts) > 1
        assert len(set(texts)) == len(texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 5, "beam": 2}, "nbest=5 .* the beam size, which is 2"),
        ({"n": 1_001, "temperature": 1.0}, "nbest=1001"),
        ({"beam": 1_001}, "beam=1001"),
        ({"temperature": 1.0, "beam": 3}, "beam=3 cannot be combined with sampling"),
        ({"seed": 1}, "only on sampling"),
        ({"temperature": 1.0, "seed": -1}, "seed=-1"),
        ({"temperature": 0.0}, "temperature=0"),
        ({"top_p": 1.5}, r"top_p=1\.5"),
    ],
)
def test_invalid_options_raise_an_error(trained, options, message):
    with pytest.raises(SeqlabError, match=message):
        trained.n_best(SOURCES, **options)


# Sampling


def test_the_seed_determines_the_samples(trained):
    default_samples = generate_texts(trained, 5, temperature=1.5)
    assert generate_texts(trained, 5, temperature=1.5, seed=0) == default_samples
    assert generate_texts(trained, 5, temperature=1.5, seed=1) != default_samples


def test_the_samples_of_one_line_differ(trained):
    for samples in generate_texts(trained, 5, temperature=1.5):
        assert len(set(samples)) > 1


@pytest.mark.parametrize("options", [{"top_p": 1e-6}, {"temperature": 1e-4}])
def test_sampling_from_one_token_equals_greedy_search(trained, options):
    assert generate_texts(trained, 1, **options) == [[text] for text in trained.translate(SOURCES, beam=1)]


# Scores of pairs


def test_the_scores_of_pairs_sum_to_the_test_loss(trained):
    pairs = read_test_pairs(trained)
    token_count = sum(map(len, trained.task.tokenizer.encode([target for _, target in pairs])))
    loss = -sum(trained.score_pairs(pairs)) / token_count
    assert loss == pytest.approx(trained.result["metrics"]["test/loss"], rel=1e-3)


def test_score_prints_what_each_pair_scores_alone(trained, command):
    pairs = read_test_pairs(trained)
    _, output, _ = command("score", trained.path, "--input", write_tsv("pairs.tsv", pairs))
    expected = [score_pair(trained, source, target) for source, target in pairs]
    assert list(map(float, output.splitlines())) == pytest.approx(expected, abs=1e-3)


def test_score_reads_two_aligned_files_like_one_table(trained, command):
    _, expected, _ = command("score", trained.path, "--input", write_tsv("pairs.tsv", read_test_pairs(trained)))
    options = ["--input", trained.path / "data/test.source.txt", "--input", trained.path / "data/test.reference.txt"]
    _, actual, _ = command("score", trained.path, *options)
    assert actual == expected


@pytest.mark.parametrize("blank_row", ["", "\t"])
def test_score_prints_a_blank_line_for_a_blank_row(blank_row, trained, command):
    first, last = generate_toy_pairs(2)
    Path("pairs.tsv").write_text("\n".join(["\t".join(first), blank_row, "\t".join(last), ""]))
    _, output, _ = command("score", trained.path, "--input", "pairs.tsv")
    first_line, blank_line, last_line = output.splitlines()
    assert blank_line == ""
    assert [float(first_line), float(last_line)] == pytest.approx(list(trained.score_pairs([first, last])), abs=1e-3)


# Ensembles


def test_an_ensemble_of_one_run_twice_translates_like_that_run(trained, command):
    Path("in.txt").write_text("\n".join(SOURCES))
    _, output, _ = command("translate", trained.path, trained.path, "--input", "in.txt")
    assert output.splitlines() == trained.translate(SOURCES)


def test_an_ensemble_averages_probabilities(trained, modified_task):
    # An empty target has only the end token, so its probability is the mean of the members'.
    member_probabilities = [math.exp(score_pair(task, SOURCES[0], "")) for task in (trained, modified_task)]
    actual = math.exp(score_pair(trained, SOURCES[0], "", [modified_task]))
    assert actual == pytest.approx(sum(member_probabilities) / 2, rel=1e-4)


def test_an_ensembles_search_and_pair_scores_agree(trained, modified_task):
    (candidate,) = next(trained.n_best(SOURCES[:1], ensemble=[modified_task]))
    length = len(trained.task.tokenizer.encode([candidate.text])[0])
    expected = score_pair(trained, SOURCES[0], candidate.text, [modified_task])
    assert candidate.score * length == pytest.approx(expected, abs=1e-3)


def test_an_ensemble_needs_one_vocabulary(trained, untrained_task):
    with pytest.raises(SeqlabError, match="one vocabulary"):
        trained.n_best(SOURCES, ensemble=[untrained_task])

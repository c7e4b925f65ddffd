"""Translating and evaluating with a trained run. Each input line gives exactly one output line."""

import copy
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch

import seqlab
from seqlab import SeqlabError

from helpers import (
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    read_file_tree,
    remove_trainer_overrides,
    write_tsv,
)

# Output lines


@pytest.mark.slow
def test_translate_prints_one_line_for_each_input_line(trained):
    lines = ["The dog sleeps.", "", "my cat sees the bird " * 400, "No kings laugh."]
    command = [sys.executable, "-m", "seqlab", "translate", trained.path]
    output = subprocess.run(command, input="\r\n".join(lines).encode(), capture_output=True, check=True).stdout
    expected = [trained.translate([line])[0] for line in lines]
    assert output.decode().split("\n") == [*expected, ""]
    assert list(map(bool, expected)) == [True, False, True, True]


def translate_with_dominant_token(task, token):
    """Translate a sentence with a decoder whose output makes `token` the most probable at every step."""
    task.decode = lambda previous, *_: 1000 * task.output_weight[token].expand(len(previous), -1)
    (output,) = task.translate(["The dog sleeps."])
    return output


def test_the_line_feed_byte_is_suppressed(trained):
    task = copy.deepcopy(trained.task)
    token = task.tokenizer._pieces.piece_to_id("<0x0A>")
    assert task.tokenizer.decode([token]) == "\n"
    assert "\n" not in translate_with_dominant_token(task, token)


@pytest.mark.parametrize("text", ["\n", ".\n", "\r"])
def test_a_user_defined_token_with_a_line_break_is_suppressed(text):
    pairs = generate_toy_pairs(200)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(" ".join, pairs),
        model_writer=model,
        vocab_size=100,
        user_defined_symbols=[text],
        normalization_rule_name="identity",
        minloglevel=2,
    )
    Path("lines.model").write_bytes(model.getvalue())
    write_tsv("pairs.tsv", pairs)
    overrides = remove_trainer_overrides(get_parallel_overrides("data.train=pairs.tsv", "data.tokenizer=lines.model"))
    task, _ = seqlab.build([override for override in overrides if "vocab_size" not in override])
    token = task.tokenizer._pieces.piece_to_id(text)
    assert task.tokenizer.decode([token]) == text
    assert set(translate_with_dominant_token(task, token)).isdisjoint("\n\r")


def test_translating_in_several_threads_gives_the_same_lines(trained, monkeypatch):
    lines = [source for source, _ in generate_toy_pairs(30)]
    expected = trained.translate(lines)
    monkeypatch.setattr("seqlab.tasks.translation.inference._BATCH_TOKENS", 20)
    torch.set_num_threads(2)
    try:
        assert trained.translate(lines) == expected
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("output_name", ["out.txt", "in.txt"])
def test_a_failed_translation_leaves_the_files_unchanged(trained, command, output_name):
    Path("in.txt").write_bytes(b"valid\n\xff\n")
    Path("out.txt").write_text("earlier")
    status, _, _ = command("translate", trained.path, "--input", "in.txt", "--output", output_name)
    assert status == 2
    assert Path("in.txt").read_bytes() == b"valid\n\xff\n"
    assert Path("out.txt").read_text() == "earlier"


# The length limit


def test_truncated_outputs_are_reported(capfd):
    run = seqlab.train(get_toy_overrides("search.max_length=2"))
    assert "ended by the length limit" in run.result["notes"][0]
    capfd.readouterr()
    run.translate(["The dog sleeps."])
    assert "1 of 1 outputs were ended by the length limit" in capfd.readouterr().err


def test_references_over_the_default_length_limit_raise_an_error_whose_remedy_fits_them():
    write_tsv("pairs.tsv", [(source, " ".join([target] * 6)) for source, target in generate_toy_pairs(200)])
    overrides = remove_trainer_overrides(get_parallel_overrides("data.train=pairs.tsv", "search.max_length=1024"))
    with pytest.raises(SeqlabError, match="validation references have more tokens than the length limit") as raised:
        seqlab.build(overrides)
    remedy = re.search(r"Set (search\.max_ratio=\d+)", str(raised.value))[1]
    task, data = seqlab.build([*overrides, remedy])
    for pair in data.examples["val"]:
        source, reference = task.tokenizer.encode(list(pair))
        assert len(reference) <= task.search.compute_length_limits(torch.tensor([len(source)]))


# Evaluation


@pytest.fixture
def moved_run(trained, monkeypatch):
    """A copy of the trained run, with no cache of its data. The commands of a test must not modify it."""
    shutil.copytree(trained.path, "moved")
    monkeypatch.setenv("SEQLAB_CACHE", "empty")
    files = read_file_tree("moved")
    yield Path("moved")
    assert read_file_tree("moved") == files


def test_a_moved_run_translates_as_it_did_in_its_test(moved_run, command):
    source_path = moved_run / "data/test.source.txt"
    status, _, _ = command("translate", moved_run, "--input", source_path, "--output", "out.txt")
    assert status == 0
    assert Path("out.txt").read_bytes() == (moved_run / "predictions/test.txt").read_bytes()


def test_a_moved_run_evaluates_to_its_stored_result(trained, moved_run, command):
    _, output, _ = command("evaluate", moved_run)
    result = json.loads(output)
    expected = {name: value for name, value in trained.result["metrics"].items() if name.startswith("test/")}
    assert result["metrics"] == pytest.approx(expected)
    assert result.keys() >= trained.result.keys()


def test_greedy_evaluation_reproduces_the_validation_score(trained, moved_run, command):
    _, output, _ = command("evaluate", moved_run, "search.beam=1", "--split", "val")
    assert json.loads(output)["metrics"]["val/bleu"] == pytest.approx(trained.result["metrics"]["val/bleu"])


def test_predictions_do_not_depend_on_the_references(trained):
    pairs = generate_toy_pairs(15, seed=3)
    noise_pairs = [(source, "xq " * index) for index, (source, _) in enumerate(pairs)]
    for name, test_pairs in [("true", pairs), ("noise", noise_pairs)]:
        path = write_tsv(f"{name}.tsv", test_pairs)
        trained.evaluate([f"data.test={path}", "data.header=false"], predictions=name)
    assert Path("true/test.txt").read_bytes() == Path("noise/test.txt").read_bytes()


def test_perplexity_does_not_depend_on_label_smoothing(trained):
    unsmoothed = trained.evaluate(["task.label_smoothing=0"])["metrics"]["test/perplexity"]
    smoothed = trained.evaluate(["task.label_smoothing=0.1"])["metrics"]["test/perplexity"]
    assert unsmoothed > 1
    assert smoothed == unsmoothed

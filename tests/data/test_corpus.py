"""The cached corpus: what is held out from the training text, and which notes the scores get."""

import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import seqlab
from seqlab.data.corpus import Corpus, CorpusSettings, TrainingText
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

from helpers import (
    get_labelled_overrides,
    get_parallel_overrides,
    get_text_overrides,
    load_experiment,
    write_labelled,
    write_tsv,
)

PAIRS = [(f"source number {number}", f"Ziel Nummer {number}") for number in range(200)]
DOCUMENTS = [f"def f{number}(x):\n    if x > {number}:\n        return {number}\n" for number in range(100)]


def load_pairs(*overrides):
    return load_experiment(get_parallel_overrides("data.train=a.tsv", *overrides)).data


def write_documents():
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return "data.train=a.jsonl"


def decode_training_side(data, side_index):
    sequences = data.corpus.sides[side_index]
    return [data.loaded_tokenizer.decode(sequences[index]) for index in range(data.count("train"))]


def split_documents(segments):
    return [f"def{rest}" for rest in "".join(segments).split("def")[1:]]


def test_a_cached_corpus_is_memory_mapped_without_reading_the_text(tmp_path):
    settings = CorpusSettings(held_out_splits=[], max_length=99, vocab_size=400)
    first = Corpus.load_or_build(TrainingText(lambda: iter(PAIRS)), str(tmp_path), settings)
    second = Corpus.load_or_build(TrainingText(lambda: pytest.fail("The text was read.")), str(tmp_path), settings)
    assert isinstance(second.sides[0].tokens, np.memmap)
    assert second.sides[0].tokens.filename == first.sides[0].tokens.filename


def test_the_corpus_is_rebuilt_when_the_content_of_its_file_changes():
    write_tsv("a.tsv", PAIRS[:40])
    load_pairs()
    write_tsv("a.tsv", PAIRS[40:80])
    assert set(decode_training_side(load_pairs(), 0)) < set(dict(PAIRS[40:80]))


def test_splits_are_held_out_only_from_data_train():
    write_tsv("a.tsv", PAIRS[:100])
    expected = load_pairs().examples
    write_tsv("b.tsv", [(f"synthetic {index}", target) for index, (_, target) in enumerate(PAIRS)])
    data = load_pairs("+data.more_train.b=b.tsv")
    assert data.examples == expected
    held_out_targets = {target for _, target in expected["val"] + expected["test"]}
    assert set(decode_training_side(data, 1)) == {target for _, target in PAIRS} - held_out_targets
    assert data.corpus.counts == {"kept": 280, "blank": 0, "too_long": 0, "held_out": 10, "repeats_held_out": 10}


@pytest.mark.parametrize("max_length", [1024, 32])
def test_a_document_is_held_out_whole_with_its_whitespace(max_length):
    data = load_experiment(get_text_overrides(write_documents(), f"data.max_length={max_length}")).data
    train = split_documents(decode_training_side(data, 0))
    val = split_documents(text for (text,) in data.examples["val"])
    test = split_documents(text for (text,) in data.examples["test"])
    assert len(val) == 5
    assert len(test) == 5
    assert sorted(train + val + test) == sorted(DOCUMENTS)
    assert data.lengths("train").max() <= max_length
    assert data.metadata()["is_multiline"]


def test_the_segments_of_any_document_concatenate_to_it():
    data = Experiment(compose(get_text_overrides("data.max_length=14"))).data

    @given(st.text("aä \n\t\r", min_size=1).filter(str.strip))
    def check_document(document):
        segments = [text for (text,) in data.segment_example((document,))]
        assert "".join(segments) == document
        for segment in segments:
            assert segment.strip()
            if "\n" in segment.strip():
                assert len(segment.encode()) <= 12

    check_document()


@pytest.fixture(scope="module")
def document_run(tmp_path_factory):
    """A run on `DOCUMENTS` whose data file has been deleted."""
    directory = tmp_path_factory.mktemp("documents")
    with chdir(directory):
        run = seqlab.train(get_text_overrides(write_documents(), out=directory / "run"))
    (directory / "a.jsonl").unlink()
    return run


@pytest.mark.slow
def test_each_exported_document_has_one_prediction(document_run):
    lines = (document_run.path / "data/test.text.jsonl").read_text().splitlines()
    documents = [json.loads(line)["text"] for line in lines]
    assert len(set(documents) & set(DOCUMENTS)) == 5
    assert document_run.result["counts"]["test"] == 5
    predictions = np.genfromtxt(document_run.path / "predictions/test.lines.csv", delimiter=",", names=True)
    assert predictions["tokens"].tolist() == list(map(len, document_run.task.tokenizer.encode(documents)))


@pytest.mark.slow
def test_exported_documents_give_the_stored_score(document_run):
    result = document_run.evaluate()
    assert result["data_digests"]["test"] == document_run.result["data_digests"]["test"]
    assert result["metrics"]["test/loss"] == pytest.approx(document_run.result["metrics"]["test/loss"])


def test_a_large_fraction_of_dropped_training_pairs_is_a_note_on_the_score():
    long_pairs = [(f"{number} " + "word " * 40, "Wort") for number in range(10)]
    write_tsv("a.tsv", PAIRS[:40] + long_pairs)
    data = load_pairs("data.val=a.tsv", "data.test=a.tsv", "data.max_length=30")
    assert data.get_score_notes("test") == ["Training dropped 10 of 50 pairs as longer than data.max_length=30."]


def test_truncated_texts_are_a_note_on_the_score():
    write_labelled()
    result = seqlab.train(get_labelled_overrides("data.max_length=2", "trainer.max_steps=1")).result
    count = result["counts"]["test"]
    assert f"test: {count} of {count} texts reach data.max_length=2." in result["notes"]


def test_unknown_pieces_are_a_note_on_the_score():
    lines = (text for pair in PAIRS for text in pair)
    SentencePieceTrainer.train(sentence_iterator=lines, model_prefix="user", vocab_size=40, minloglevel=2)
    write_tsv("a.tsv", PAIRS)
    write_tsv("b.tsv", [("source", "Ziel ☃")])
    data = load_pairs("data.test=b.tsv", "data.tokenizer=user.model")
    piece_count = len(SentencePieceProcessor("user.model").encode("Ziel ☃")) + 1
    assert data.get_score_notes("test") == [f"1 of {piece_count} scored pieces are <unk>, which lowers the loss."]
    assert data.get_score_notes("val") == []

"""Several references, the direction of a corpus, several training corpora, and a user's tokeniser."""

import json
from itertools import chain
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import seqlab
from seqlab import SeqlabError
from seqlab.data.tokenizer import END, Tokenizer

from helpers import generate_toy_pairs, get_parallel_overrides, load_experiment, run_sacrebleu, write_tsv

PAIRS = generate_toy_pairs(200)
LINES = list(chain.from_iterable(PAIRS))
ONE_STEP = "trainer.max_steps=1"


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def load_data(*overrides):
    return load_experiment(get_parallel_overrides(*overrides)).data


def reverse_pairs(pairs):
    return [(target, source) for source, target in pairs]


# Several references


@pytest.fixture
def multi_reference_files():
    """Write one test set with two references in three forms, and return the value of `data.test` for each."""
    rows = []
    for source, target in generate_toy_pairs(30, seed=5):
        rows.append((source, target, target.replace("er ", "ie ").replace(".", "!")))
    for path, lines in zip(["source", "first", "second"], zip(*rows, strict=True), strict=True):
        write_lines(path, lines)
    write_lines("test.tsv", ["source\ttarget\ttarget_2", *map("\t".join, rows)])
    write_lines("test.jsonl", (json.dumps({"source": source, "references": targets}) for source, *targets in rows))
    return ["[source,first,second]", "test.tsv", "test.jsonl"]


def test_every_form_of_a_test_set_gives_the_same_references(multi_reference_files):
    write_tsv("a.tsv", PAIRS[:60])
    aligned, tsv, json_lines = (load_data("data.train=a.tsv", f"data.test={files}") for files in multi_reference_files)
    assert tsv.examples["test"] == aligned.examples["test"]
    assert json_lines.examples["test"] == aligned.examples["test"]


@pytest.mark.slow
@pytest.mark.usefixtures("multi_reference_files")
def test_several_references_score_as_in_the_sacrebleu_command(trained):
    result = trained.evaluate(["data.test=[source,first,second]"], predictions="out")
    expected_bleu, expected_chrf = run_sacrebleu(["first", "second"], "out/test.txt")
    assert result["metrics"]["test/bleu"] == pytest.approx(expected_bleu, abs=1e-5)
    assert result["metrics"]["test/chrf"] == pytest.approx(expected_chrf, abs=1e-5)
    assert "nrefs:2" in result["signatures"]["test/bleu"]
    assert trained.evaluate(["data.test=[source,first]"])["metrics"]["test/bleu"] != pytest.approx(expected_bleu)


@pytest.mark.slow
@pytest.mark.usefixtures("multi_reference_files")
def test_the_export_keeps_several_references():
    write_tsv("a.tsv", PAIRS[:60])
    run = seqlab.train(get_parallel_overrides("data.train=a.tsv", "data.test=test.tsv", ONE_STEP))
    result = run.evaluate()
    assert result["signatures"]["test/bleu"].startswith("nrefs:2")
    assert result["data_digests"]["test"] == run.result["data_digests"]["test"]


@pytest.mark.slow
def test_a_blank_further_reference_does_not_remove_the_brevity_penalty(trained):
    pairs = [(source, f"{target} {target}") for source, target in generate_toy_pairs(20, seed=5)]
    expected = trained.evaluate([f"data.test={write_tsv('one.tsv', pairs)}"])["metrics"]["test/bleu"]
    assert expected > 0
    write_lines("two.tsv", ["source\ttarget\ttarget_2", *(f"{source}\t{target}\t" for source, target in pairs)])
    assert trained.evaluate(["data.test=two.tsv"])["metrics"]["test/bleu"] == expected


# The direction


@pytest.fixture
def files_with_language_codes():
    """Write a.jsonl, with the keys en and de, and test.tsv, with the columns de and en."""
    write_lines("a.jsonl", (json.dumps({"translation": {"en": en, "de": de}}) for en, de in PAIRS[:60]))
    write_tsv("test.tsv", [("de", "en"), *reverse_pairs(PAIRS[60:80])])


@pytest.mark.usefixtures("files_with_language_codes")
def test_the_column_order_of_the_training_file_gives_the_direction_of_the_test_file():
    write_tsv("a.tsv", [("en", "de"), *PAIRS[:60]])
    assert load_data("data.train=a.tsv", "data.test=test.tsv").examples["test"] == PAIRS[60:80]


@pytest.mark.usefixtures("files_with_language_codes")
def test_the_column_order_of_a_test_file_gives_no_direction():
    write_tsv("a.tsv", PAIRS[:60])
    with pytest.raises(SeqlabError, match=r"'de', 'en'.*data\.src_lang"):
        load_data("data.train=a.tsv", "data.test=test.tsv")


@pytest.mark.usefixtures("files_with_language_codes")
@pytest.mark.parametrize("language_override", ["data.src_lang=de", "data.tgt_lang=en"])
def test_one_language_gives_the_direction_of_every_file(language_override):
    data = load_data("data.train=a.jsonl", "data.test=test.tsv", language_override)
    assert data.examples["test"] == reverse_pairs(PAIRS[60:80])


@pytest.mark.slow
@pytest.mark.usefixtures("files_with_language_codes")
def test_a_run_keeps_its_direction_without_its_training_file():
    run = seqlab.train(get_parallel_overrides("data.train=a.jsonl", "data.test=test.tsv", "data.src_lang=en", ONE_STEP))
    assert Path("run/data/test.source.txt").read_text().splitlines() == [source for source, _ in PAIRS[60:80]]
    Path("a.jsonl").unlink()
    assert run.evaluate(["data.test=test.tsv"])["data_digests"]["test"] == run.result["data_digests"]["test"]


@pytest.mark.slow
def test_evaluating_on_other_data_keeps_the_direction_of_the_run(trained):
    write_lines("a.jsonl", (json.dumps({"de": de, "en": en}) for en, de in PAIRS[:4]))
    expected = trained.evaluate([f"data.test={write_tsv('a.tsv', PAIRS[:4])}"])["data_digests"]
    assert trained.evaluate(["data=parallel", "data.test=a.jsonl"])["data_digests"] == expected


def test_data_columns_selects_columns_by_name_in_any_letter_case():
    write_tsv("a.tsv", [("English", "German"), *PAIRS[:60]])
    data = load_data("data.train=a.tsv", "data.columns=[german,english]")
    assert list(data.read("train")) == reverse_pairs(PAIRS[:60])


@pytest.mark.slow
def test_evaluate_accepts_data_header_for_a_first_row_with_a_blank_reference(trained):
    write_tsv("test.tsv", [("The dog sleeps.", ""), *PAIRS[:3]])
    assert trained.evaluate(["data.test=test.tsv", "data.header=false"])["counts"]["test"] == 4


# Several training corpora


@pytest.fixture
def three_corpora():
    """Write the first 90 pairs as three corpora, and return the overrides that train on them."""
    write_tsv("a.tsv", PAIRS[:30])
    write_lines("b.en", [source for source, _ in PAIRS[30:60]])
    write_lines("b.de", [target for _, target in PAIRS[30:60]])
    write_tsv("c.tsv", PAIRS[60:90])
    return ["data.train=a.tsv", "+data.more_train.c=c.tsv", "+data.more_train.b=[b.en,b.de]"]


@pytest.mark.slow
def test_further_corpora_train_like_their_concatenation(three_corpora):
    write_tsv("all.tsv", PAIRS[:90])
    splits = [f"data.val={write_tsv('val.tsv', PAIRS[90:99])}", f"data.test={write_tsv('test.tsv', PAIRS[99:108])}"]
    expected = seqlab.train(get_parallel_overrides(*splits, "data.train=all.tsv", out="all")).result["metrics"]
    assert seqlab.train(get_parallel_overrides(*splits, *three_corpora)).result["metrics"] == expected


@pytest.mark.slow
def test_a_changed_further_corpus_is_detected(three_corpora):
    overrides = get_parallel_overrides(*three_corpora, ONE_STEP)
    seqlab.train(overrides)
    write_tsv("c.tsv", PAIRS[61:90])
    with pytest.raises(SeqlabError, match=r"other data \(more_train\.c"):
        seqlab.train(overrides)


@pytest.mark.usefixtures("three_corpora")
@pytest.mark.parametrize("files", ["[a.tsv,c.tsv]", "[b.en,b.de,b.de]"])
def test_a_list_of_corpora_in_data_train_suggests_more_train(files):
    with pytest.raises(SeqlabError, match=r"data\.more_train"):
        load_data(f"data.train={files}")


# A user's tokeniser


def train_sentencepiece(**options):
    SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_prefix="user", vocab_size=90, minloglevel=2, **options
    )


OTHER_SPECIAL_IDS = {"model_type": "bpe", "bos_id": -1, "eos_id": 1, "unk_id": 5, "pad_id": 0}


@pytest.mark.parametrize("options", [{}, OTHER_SPECIAL_IDS])
def test_a_sentencepiece_model_keeps_its_segmentation(options):
    train_sentencepiece(**options)
    original = SentencePieceProcessor("user.model")
    tokenizer = Tokenizer.from_file(Path("user.model"))
    converted = SentencePieceProcessor(model_proto=tokenizer.model)
    for line, tokens in zip(LINES, tokenizer.encode(LINES), strict=True):
        expected_tokens = original.encode(line)
        assert tokens[-1] == END
        assert converted.id_to_piece(tokens[:-1]) == original.id_to_piece(expected_tokens)
        assert tokenizer.decode(tokens) == original.decode(expected_tokens)


@pytest.mark.slow
def test_a_run_uses_the_model_in_data_tokenizer():
    train_sentencepiece(**OTHER_SPECIAL_IDS)
    overrides = get_parallel_overrides(f"data.train={write_tsv('a.tsv', PAIRS)}", "data.tokenizer=user.model", ONE_STEP)
    run = seqlab.train([override for override in overrides if "vocab_size" not in override])
    assert run.task.tokenizer.model == Tokenizer.from_file(Path("user.model")).model


def test_a_data_tokenizer_that_is_not_a_model_is_an_error():
    train_sentencepiece()
    with pytest.raises(SeqlabError, match="not a sentencepiece"):
        load_data(f"data.train={write_tsv('a.tsv', PAIRS)}", "data.tokenizer=user.vocab")

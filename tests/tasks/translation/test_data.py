"""Loading, splitting and auditing sentence pairs."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import seqlab
from seqlab import SeqlabError
from seqlab.data.text import MAX_LINE_BYTES
from seqlab.tasks.translation.bleu_tokenizer import select_bleu_tokenizer
from seqlab.tasks.translation.metrics import CorpusScores
from seqlab.tasks.translation.toy_grammar import (
    Clause,
    Noun,
    NounPhrase,
    Preposition,
    PrepositionalPhrase,
    Verb,
    Word,
)

from helpers import (
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    load_experiment,
    run_sacrebleu,
    write_tsv,
)

CHINESE = ["你好，世界！", "我们今天去学校。", "他不喜欢这本书。"]
ONE_STEP = "trainer.max_steps=1"


def load_pairs(*overrides):
    return load_experiment(get_parallel_overrides("data.train=a.tsv", *overrides)).data


@pytest.fixture
def overrides_with_blank_pairs():
    Path("source").write_text("one\n\nthree\nfour\n")
    Path("target").write_text("eins\nzwei\n \nvier\n")
    write_tsv("val.tsv", [("five", "fünf")])
    return ["data.train=[source,target]", "data.val=val.tsv", "data.test=[source,target]"]


def test_blank_pairs_are_dropped_from_training(overrides_with_blank_pairs):
    data = load_pairs(*overrides_with_blank_pairs)
    batch = data.collate(np.arange(data.count("train")))
    assert data.loaded_tokenizer.decode(batch.source.tolist()) == "one four"
    assert data.loaded_tokenizer.decode(batch.target.tolist()) == "eins vier"


def test_blank_pairs_are_scored(overrides_with_blank_pairs):
    result = seqlab.train(get_parallel_overrides(*overrides_with_blank_pairs, ONE_STEP)).result
    assert result["audit"]["train"] == {"kept": 2, "blank": 2, "too_long": 0, "held_out": 0}
    assert result["counts"]["test"] == 4


@pytest.mark.parametrize("split", ["train", "test"])
def test_misaligned_files_are_an_error_before_training(split, command):
    Path("four.en").write_text("a\nb\nc\nd\n")
    Path("three.de").write_text("A\nB\nC\n")
    write_tsv("a.tsv", generate_toy_pairs(50))
    status, _, error = command("train", *get_parallel_overrides("data.train=a.tsv", f"data.{split}=[four.en,three.de]"))
    assert status == 2
    assert "four.en has 4 lines" in error
    assert "three.de has 3 lines" in error
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\nä\tö\n".encode("latin-1"), "line 2, is not UTF-8"),
        ("a\tb\n".encode("utf-16"), "line 1, is not UTF-8"),
        ("a\tb\n".encode("utf-16-le"), r"line 1, is not UTF-8.*data\.encoding"),
        (b"a b\n", "not clear where.*data.columns"),
        (b"a\tb\nc\td\te\n", "line 2, has 3 cell"),
        (b"a\tb\nc\t" + b"x" * (MAX_LINE_BYTES + 1), "line 2, is longer than the limit"),
        (b"a\tb\rc\td\r", "CR alone"),
        (b"\n\n", "holds no text"),
        (b"a\tb\n", "too few to hold out"),
        (b"1\ta\tb\n2\tc\td\n", "data.columns"),
    ],
    ids=range(10),
)
def test_the_error_for_a_malformed_file_names_the_cause(content, message):
    Path("a.tsv").write_bytes(content)
    with pytest.raises(SeqlabError, match=message):
        load_pairs()


@pytest.mark.slow
def test_the_score_equals_that_of_the_sacrebleu_command(trained):
    pairs = [*generate_toy_pairs(20, seed=5), ("The dog sleeps.", "Der Hund schläft ☃ 5 m² …")]
    Path("references").write_text("".join(f"{target}\n" for _, target in pairs), encoding="utf-8")
    metrics = trained.evaluate([f"data.test={write_tsv('test.tsv', pairs)}"], predictions="out")["metrics"]
    expected_bleu, expected_chrf = run_sacrebleu("references", "out/test.txt")
    assert expected_bleu > 1
    assert metrics["test/bleu"] == pytest.approx(expected_bleu, abs=1e-5)
    assert metrics["test/chrf"] == pytest.approx(expected_chrf, abs=1e-5)


@pytest.mark.parametrize(
    ("language", "references"), [("zh", ["abc"]), ("zh-CN", ["abc"]), ("ZH_tw", ["a"]), (None, CHINESE)]
)
def test_chinese_selects_its_bleu_tokenizer(language, references):
    assert select_bleu_tokenizer(None, language, references) == "zh"


def test_the_selected_bleu_tokenizer_is_in_the_signature():
    write_tsv("a.tsv", [(source, CHINESE[index % 3]) for index, (source, _) in enumerate(generate_toy_pairs(60))])
    result = seqlab.train(get_parallel_overrides("data.train=a.tsv", ONE_STEP)).result
    assert "tok:zh" in result["signatures"]["test/bleu"]


@pytest.mark.skipif(any(map(importlib.util.find_spec, ["MeCab", "mecab_ko"])), reason="an extra is installed")
@pytest.mark.parametrize(
    ("language", "target", "extra"), [("ja", "x", "ja"), ("null", "私は猫です。", "ja"), ("null", "안녕하세요", "ko")]
)
def test_japanese_and_korean_require_their_extras(language, target, extra):
    write_tsv("a.tsv", [(source, target) for source, _ in generate_toy_pairs(60)])
    with pytest.raises(SeqlabError, match=rf"sacrebleu\[{extra}\]"):
        load_pairs(f"data.tgt_lang={language}")


@pytest.mark.parametrize(
    ("language", "letters"),
    [
        ("th-TH", "กขคงจฉชซญดตถทนบปผฝพฟ"),
        ("khm", "កខគឃងចឆជឈញដឋឌឍណតថទធន"),
        ("lo", "ກຂຄງຈຊຍດຕຖທນບປຜຝພຟມຢ"),
        ("my", "ကခဂဃငစဆဇဈညဋဌဍဎဏတထဒဓန"),
    ],
)
def test_a_script_without_spaces_is_scored_by_its_characters(language, letters):
    references = [letters[start:] + letters[:start] for start in range(10)]
    assert select_bleu_tokenizer(None, language, ["any"]) == "char"
    assert select_bleu_tokenizer(None, None, references) == "char"
    scores = CorpusScores([references], "char")
    scores.update(range(10), [line[1] + line[1:] for line in references])
    assert scores.compute()["results"]["bleu"].value > 90
    assert "tok:char" in scores.compute()["results"]["bleu"].signature


def test_overlap_is_printed_before_training_and_stored_in_the_audit(command):
    pairs = generate_toy_pairs(109)
    write_tsv("a.tsv", pairs[:100])
    write_tsv("test.tsv", pairs[99:])
    _, _, log = command("train", *get_parallel_overrides("data.train=a.tsv", "data.val=a.tsv", "data.test=test.tsv"))
    assert log.index("test: 1 of 10 items also occur in the training data") < log.index("update")
    assert seqlab.load("run").result["audit"]["test"]["pairs_in_train"] == 1


def test_held_out_splits_do_not_depend_on_the_seed():
    write_tsv("a.tsv", generate_toy_pairs(100))
    assert load_pairs("seed=0").examples == load_pairs("seed=1").examples


def test_duplicate_sources_stay_in_one_split():
    pairs = []
    for source, target in generate_toy_pairs(100):
        pairs += [(source, target), (source, target), (source.upper(), target)]
    write_tsv("a.tsv", pairs)
    data = load_pairs()
    training_sources = data.corpus.sides[0]
    train = {data.loaded_tokenizer.decode(training_sources[index]).lower() for index in range(data.count("train"))}
    val = {source.lower() for source, _ in data.examples["val"]}
    test = {source.lower() for source, _ in data.examples["test"]}
    assert list(map(len, [train, val, test])) == [90, 5, 5]
    assert len(train | val | test) == 100


def test_the_vocabulary_is_fitted_only_on_training_text():
    write_tsv("a.tsv", generate_toy_pairs(50))
    write_tsv("test.tsv", [("zzzzqq " * 5, "zzzzqq")] * 500)
    (tokens,) = load_pairs("data.test=test.tsv").loaded_tokenizer.encode(["zzzzqq"])
    assert len(tokens) > 5


def test_a_small_corpus_trains_with_a_smaller_vocabulary():
    write_tsv("a.tsv", generate_toy_pairs(200))
    result = seqlab.train(get_parallel_overrides("data.train=a.tsv", "data.vocab_size=8000", ONE_STEP)).result
    assert result["status"] == "finished"
    assert 300 < result["audit"]["vocabulary"] < 8000


def test_pairs_over_the_length_limit_are_counted():
    write_tsv("a.tsv", [*generate_toy_pairs(50), ("word " * 400, "Wort")])
    assert load_pairs("data.val=a.tsv", "data.test=a.tsv").corpus.counts["too_long"] == 1


DOG = NounPhrase("my", Noun("dog", "dogs", "m", "Hund", "Hunde"), False, [Word("old", "alt")])
CHILDREN = NounPhrase("the", Noun("child", "children", "n", "Kind", "Kinder"), True, [Word("small", "klein")])
WITH_CHILDREN = PrepositionalPhrase(Preposition("with", "mit", "dative"), CHILDREN)
SEE = Verb("sees", "see", "sieht", "sehen")


def test_the_toy_grammar_declines_each_noun_phrase():
    words = Clause(None, DOG, SEE, DOG, WITH_CHILDREN).get_german_words()
    assert " ".join(words) == "mein alter Hund sieht meinen alten Hund mit den kleinen Kindern"


def test_the_toy_grammar_puts_the_verb_last_in_a_subordinate_clause():
    words = Clause(Word("because", "weil"), CHILDREN, SEE, DOG, WITH_CHILDREN).get_german_words()
    assert " ".join(words) == "weil die kleinen Kinder meinen alten Hund mit den kleinen Kindern sehen"


def test_toy_sentences_have_the_configured_lengths():
    data = load_experiment(get_toy_overrides("data.words=[5,9]", "data.test_words=[30,30]")).data
    assert {len(source.split()) for source, _ in data.examples["test"]} == {30}
    assert {len(source.split()) for source, _ in data.examples["val"]} <= {5, 6, 7, 8, 9}


def test_toy_validation_pairs_do_not_occur_in_training():
    data = load_experiment(get_toy_overrides("data.words=[3,3]", "data.scored_pairs=100")).data
    assert data.audit()["val"]["pairs_in_train"] == 0


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("overrides", "training_count", "test_count", "bleu_tokenizer"),
    [
        ("data=multi30k data.src_lang=de data.tgt_lang=en", 29_000, 1000, "13a"),
        ("data=multi30k_tok", 29_000, 1000, "none"),
        ("data=mafand", 30_782, 1835, "13a"),
    ],
)
def test_presets_load_every_pair(overrides, training_count, test_count, bleu_tokenizer):
    data = load_experiment([*overrides.split(), "data.vocab_size=1000"]).data
    assert sum(data.corpus.counts.values()) == training_count
    assert len(data.examples["test"]) == test_count
    assert data.bleu_tokenizers["test"] == bleu_tokenizer


@pytest.mark.real_data
def test_a_tatoeba_file_trains_without_conversion(real_data):
    overrides = get_parallel_overrides(f"data.train={real_data}/tatoeba/cmn.txt", "data.vocab_size=8000")
    result = seqlab.train(overrides).result
    assert "tok:zh" in result["signatures"]["test/bleu"]
    assert result["audit"]["test"]["sources_in_train"] == 0
    assert "CC-BY" not in Path("run/data/test.reference.txt").read_text(encoding="utf-8")

"""BLEU, chrF and TER, also for scripts that have no spaces between words."""

import pytest
import sacrebleu

from seqlab import SeqlabError
from seqlab.data.text import read_lines
from seqlab.tasks.metrics import References
from seqlab.tasks.translation.bleu_tokenizer import check_one_tokenizer
from seqlab.tasks.translation.integration import Plugin
from seqlab.tasks.translation.metrics import CorpusScores, SacreBleuScorer
from seqlab.tasks.translation.output_metrics import Ter

from helpers import generate_toy_pairs, get_parallel_overrides, load_experiment, write_tsv

HYPOTHESES = ["the cat sat on a mat", "dogs bark at night"]
REFERENCES = [["the cat sat on the mat", "dogs bark at the moon at night"], ["a cat sat on mats", "dogs howl"]]
THAI_LETTERS = "กขคงจฉชซญดตถทนบปผฝพฟภมยรลวศษสห"


@pytest.mark.parametrize("indices", [[0], [0, 0], [0, 1, 1], [0, 1, 2]])
def test_a_missing_or_repeated_hypothesis_is_an_error(indices):
    metric = CorpusScores([["a b c d", "e f g h"]], "13a")
    metric.update(indices, ["a b c d"] * len(indices))
    with pytest.raises(ValueError, match="exactly one hypothesis"):
        metric.compute()


def test_hypotheses_are_returned_in_corpus_order():
    metric = CorpusScores(REFERENCES, "13a")
    metric.update([1, 0], HYPOTHESES[::-1])
    assert metric.compute()["hypotheses"] == HYPOTHESES


@pytest.mark.parametrize(
    ("name", "reference_metric"),
    [
        ("bleu", sacrebleu.BLEU()),
        ("chrf", sacrebleu.CHRF()),
        ("chrf++", sacrebleu.CHRF(word_order=2)),
        ("ter", sacrebleu.TER()),
    ],
)
def test_the_score_and_the_sum_of_its_statistics_equal_sacrebleus_corpus_score(name, reference_metric):
    expected = reference_metric.corpus_score(HYPOTHESES, REFERENCES).score
    result = SacreBleuScorer(name).score_corpus(HYPOTHESES, REFERENCES)
    assert result.value == expected
    assert result.signature == str(reference_metric.get_signature())
    assert Plugin().get_corpus_metrics()[name].compute_score(result.item_statistics.sum(axis=0)) == expected


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("pair", "system", "reference_names", "tokenize", "official_scores"),
    [
        ("en-de", "OpenNMT", "A", "13a", {"bleu": 35.6851, "chrf": 62.1349}),
        ("en-de", "OpenNMT", "AB", "13a", {"bleu": 48.3994}),
        ("en-zh", "Lan-Bridge", "A", "zh", {"bleu": 48.2704}),
    ],
)
def test_scores_equal_the_official_ones_of_wmt22(real_data, pair, system, reference_names, tokenize, official_scores):
    def read_file(name):
        path = real_data / "wmt22" / f"generaltest2022.{pair}.{name}.{pair[-2:]}"
        if not path.exists():
            pytest.skip(f"{path} does not exist")
        return list(read_lines(path))

    hypotheses = read_file(f"hyp.{system}")
    metric = CorpusScores([read_file(f"ref.{name}") for name in reference_names], tokenize)
    for start in range(7):
        metric.update(range(start, len(hypotheses), 7), hypotheses[start::7])
    results = metric.compute()["results"]
    for name, expected in official_scores.items():
        assert round(results[name].value, 4) == expected


def test_ter_counts_characters_in_a_script_without_spaces():
    references = [[THAI_LETTERS[start:] + THAI_LETTERS[:start]] for start in range(5)]
    outputs = [f"{reference[:-1]}ฮ" for (reference,) in references]
    result = Ter().compute_result(outputs, References(references, "", {"tokenize": "char"}))
    assert result.value == pytest.approx(100 / len(THAI_LETTERS))
    assert "tok:char" in result.signature
    assert Ter()(outputs, references) == result.value


def test_references_in_two_scripts_need_an_explicit_tokenizer():
    pairs = generate_toy_pairs(60)
    chinese_pairs = [(source, "我们今天去学校。") for source, _ in pairs[10:20]]
    write_tsv("train.tsv", pairs[20:])
    write_tsv("test.tsv", pairs[:10] + chinese_pairs)
    overrides = get_parallel_overrides("data.train=train.tsv", "data.test=test.tsv")
    with pytest.raises(SeqlabError, match=r"10 need 13a, 10 need zh.*data\.bleu_tokenizer"):
        load_experiment(overrides)
    assert load_experiment([*overrides, "data.bleu_tokenizer=zh"]).data.bleu_tokenizers["test"] == "zh"


@pytest.mark.parametrize(
    "references", [["私は猫です。"] * 5 + ["東京大学"] * 5, ["我们去学校。"] * 19 + ["OK", "2024"]]
)
def test_names_and_han_only_sentences_do_not_count_as_a_second_script(references):
    check_one_tokenizer(None, references, "test")
    with pytest.raises(SeqlabError, match="mix scripts"):
        check_one_tokenizer(None, [*references, *["Der Hund schläft."] * 5], "test")

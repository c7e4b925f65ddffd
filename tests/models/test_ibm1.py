import math
from collections import defaultdict
from pathlib import Path

import pytest

import seqlab
from seqlab.models.ibm1 import IBM1

from helpers import (
    generate_toy_pairs,
    get_toy_overrides,
    run_sacrebleu,
)


def run_textbook_em(pairs, iterations):
    t = defaultdict(lambda: 1.0)
    for _ in range(iterations):
        counts, totals = defaultdict(float), defaultdict(float)
        for source, target in pairs:
            for word in target:
                normalizer = sum(t[word, origin] for origin in [None, *source])
                for origin in [None, *source]:
                    counts[word, origin] += t[word, origin] / normalizer
                    totals[origin] += t[word, origin] / normalizer
        t = defaultdict(float, {(word, origin): count / totals[origin] for (word, origin), count in counts.items()})
    return t


def test_the_likelihood_equals_that_of_a_textbook_em():
    pairs = [tuple(side.replace(",", "").rstrip(".") for side in pair) for pair in generate_toy_pairs(60)]
    table, words = IBM1(iterations=3).table(), [(source.split(), target.split()) for source, target in pairs]
    table.solve([pairs[:25], pairs[25:]])
    t = run_textbook_em(words, 3)
    losses = []
    for source, target in words:
        for word in target:
            probability = sum(t[word, origin] for origin in [None, *source]) / (len(source) + 1)
            losses.append(-math.log(probability))
    assert table.loss(pairs) == pytest.approx((sum(losses), len(losses)))


def test_it_learns_word_pairs_and_is_scored_like_any_translator():
    run = seqlab.train(
        get_toy_overrides("data.train_pairs=3000", "data.words=[3,9]", "trainer.devices=1", model="ibm1")
    )
    assert run.translate(["cat house sleeps because", "", "Zork, 7"]) == ["Katze Haus schläft weil", "", "Zork, 7"]
    scores = [run.result["metrics"][f"test/{name}"] for name in ("bleu", "chrf")]
    assert run_sacrebleu("run/data/test.reference.txt", "run/predictions/test.txt") == pytest.approx(scores)
    assert run.result["steps"] == 0
    assert run.result["signatures"]["test/loss"] == "words"
    assert run.evaluate()["metrics"]["test/loss"] == pytest.approx(run.result["metrics"]["test/loss"])
    assert not Path("run/checkpoints/last.ckpt").exists()


def test_chinese_is_cut_into_characters_and_joined_without_spaces():
    table = IBM1(iterations=20).table()
    table.solve([[("I come", "我来"), ("I go", "我去"), ("you come", "你来"), ("go", "去")]])
    assert table.translate("you come") == "你来"

"""`inspect` shows the word alignment that a model has learnt."""

from random import Random

import pytest

import seqlab
from seqlab.tasks.translation.toy_grammar import generate_sentence_pair

from helpers import get_toy_overrides, write_tsv

pytestmark = pytest.mark.slow

WORD_PAIRS = [("dog", "Hund"), ("woman", "Frau"), ("sees", "sieht"), ("house", "Haus")]


@pytest.fixture(scope="module")
def inspection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alignment")
    pairs = []
    for seed in range(30_000):
        source, target = generate_sentence_pair(Random(seed), 9)
        _, _, second_clause = target.partition(",")
        if len(second_clause.split()) == 6:
            pairs.append((source, target))
    train_path = write_tsv(directory / "a.tsv", pairs)
    data = [f"data.train={train_path}", "data.words=[9,9]", "data.vocab_size=1200", "data.batch_tokens=400"]
    training = ["model.width=48", "optim.lr=1e-2", "trainer.max_steps=200", "trainer.val_check_interval=200"]
    overrides = get_toy_overrides(*data, *training, "search.max_length=30", model="bahdanau", out=directory / "run")
    return seqlab.train(overrides).inspect("The dog sleeps because the woman sees the house.")


def find_top_source_token(inspection, weights, output_token):
    output_index = inspection.subject.outputs.index(output_token)
    return inspection.subject.inputs[weights[output_index].argmax()]


def test_the_output_moves_the_verb_to_the_end_of_its_clause(inspection):
    outputs = inspection.subject.outputs
    assert outputs.index("sieht") > outputs.index("Haus")


def test_the_alignment_links_each_word_to_its_source(inspection):
    for english, german in WORD_PAIRS:
        assert find_top_source_token(inspection, inspection.alignment, german) == english


def test_the_attribution_links_each_word_to_its_source(inspection):
    for english, german in WORD_PAIRS:
        assert find_top_source_token(inspection, inspection.attribution.values, german) == english


def test_the_attribution_sums_to_the_change_in_score(inspection):
    assert inspection.attribution.error < 0.02

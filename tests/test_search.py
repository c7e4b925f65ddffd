"""Beam search, sampling and ensembles, compared with exhaustive search over a vocabulary of four tokens."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqlab import SeqlabError
from seqlab.search import BeamSearch, Ensemble, Sampling, sample_next_tokens

END = 0
START = 9
VOCAB_SIZE = 4
EXHAUSTIVE_BEAM = 50

# Each example is a source's id and its length limit.
batches = st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 4)), min_size=1, max_size=3)
penalties = st.sampled_from([0.0, 0.6, 1.0, 2.0])


def compute_log_probs(source, prefix):
    """Return a next-token distribution that is an arbitrary function of `source` and the whole `prefix`."""
    generator = torch.Generator().manual_seed(hash((source, *prefix)) % 2**32)
    return (2 * torch.randn(VOCAB_SIZE, generator=generator, dtype=torch.float64)).log_softmax(0)


class RandomScorer:
    def __init__(self, sources):
        self.sources = list(sources)

    def __call__(self, prefixes):
        beam_size = len(prefixes) // len(self.sources)
        rows = enumerate(prefixes[:, 1:].tolist())
        return torch.stack([compute_log_probs(self.sources[row // beam_size], prefix) for row, prefix in rows])

    def reorder(self, rows, sources):
        if sources is not None:
            self.sources = [self.sources[index] for index in sources]


class ConstantScorer:
    """Gives the end token and the tokens 1 and 2 the same probabilities at every step."""

    log_probs = torch.tensor([0.5, 0.3, 0.2]).log()

    def __call__(self, prefixes):
        return self.log_probs.repeat(len(prefixes), 1)

    def reorder(self, rows, sources):
        pass


def compute_score(source, tokens, penalty):
    log_prob = 0.0
    for position, token in enumerate([*tokens, END]):
        log_prob += compute_log_probs(source, tokens[:position])[token].item()
    return log_prob / (len(tokens) + 1) ** penalty


def create_search(beam, penalty=0.0):
    return BeamSearch(beam, penalty, max_ratio=0, max_extra=0, max_length=1)  # The tests pass their own limits.


def run_search(batch, beam, penalty):
    sources, limits = zip(*batch, strict=True)
    return create_search(beam, penalty)(RandomScorer(sources), torch.tensor(limits), START, END)


def list_outputs(limit):
    outputs = []
    for length in range(limit):
        outputs += map(list, itertools.product(range(1, VOCAB_SIZE), repeat=length))
    return outputs


def rank_outputs(source, limit, penalty):
    return sorted(list_outputs(limit), key=lambda tokens: -compute_score(source, tokens, penalty))


@given(batches, penalties)
def test_a_wide_beam_equals_exhaustive_search(batch, penalty):
    for (source, limit), hypothesis in zip(batch, run_search(batch, EXHAUSTIVE_BEAM, penalty), strict=True):
        assert hypothesis.tokens == rank_outputs(source, limit, penalty)[0]


@given(batches, penalties)
def test_a_beam_of_one_is_greedy_for_any_length_penalty(batch, penalty):
    for (source, limit), hypothesis in zip(batch, run_search(batch, 1, penalty), strict=True):
        expected = []
        while len(expected) + 1 < limit:
            token = int(compute_log_probs(source, expected).argmax())
            if token == END:
                break
            expected.append(token)
        assert hypothesis.tokens == expected
        assert hypothesis.is_truncated == (len(expected) + 1 == limit)


@given(batches, st.integers(1, 5), penalties)
def test_a_hypothesis_has_the_models_score(batch, beam, penalty):
    for (source, _), hypothesis in zip(batch, run_search(batch, beam, penalty), strict=True):
        assert hypothesis.score == pytest.approx(compute_score(source, hypothesis.tokens, penalty))


@given(batches, st.integers(1, 5), penalties)
def test_a_hypothesis_does_not_depend_on_the_rest_of_the_batch(batch, beam, penalty):
    for example, hypothesis in zip(batch, run_search(batch, beam, penalty), strict=True):
        assert hypothesis.tokens == run_search([example], beam, penalty)[0].tokens


@given(batches, penalties, st.integers(2, 6))
def test_the_n_best_of_a_wide_beam_equal_those_of_exhaustive_search(batch, penalty, n):
    sources, limits = zip(*batch, strict=True)
    search = create_search(EXHAUSTIVE_BEAM, penalty)
    n_best_lists = search.find_n_best(RandomScorer(sources), torch.tensor(limits), START, END, n)
    for (source, limit), hypotheses in zip(batch, n_best_lists, strict=True):
        actual = [hypothesis.tokens for hypothesis in hypotheses if hypothesis.score > -math.inf]
        assert actual == rank_outputs(source, limit, penalty)[:n]


def test_hypotheses_with_one_key_count_once_with_their_best_score():
    (hypotheses,) = create_search(4).find_n_best(ConstantScorer(), torch.tensor([9]), START, END, 4, get_key=len)
    expected = [[], [1], [1, 1], [1, 1, 1]]  # Token 1 is more probable than token 2.
    assert [hypothesis.tokens for hypothesis in hypotheses] == expected
    for hypothesis, tokens in zip(hypotheses, expected, strict=True):
        assert hypothesis.score == pytest.approx(float(ConstantScorer.log_probs[[*tokens, END]].sum()))


def test_a_search_that_suppresses_the_end_token_ends_at_the_limit():
    class EndlessSearch(BeamSearch):
        def adjust(self, log_probs, prefixes):
            return log_probs.index_fill_(1, torch.tensor([END]), -math.inf)

    (hypothesis,) = EndlessSearch(2, 0.0, 0, 0, 1)(RandomScorer([1]), torch.tensor([4]), START, END)
    assert len(hypothesis.tokens) == 3
    assert hypothesis.is_truncated


@pytest.mark.parametrize("beam", [0, 1_001, 2.5, True])
def test_an_invalid_beam_size_is_an_error(beam):
    with pytest.raises(SeqlabError, match=rf"search\.beam={beam} is invalid"):
        create_search(5).replace_beam(beam)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (2.0, 1.0), (2.0, 0.7)])
def test_samples_follow_the_models_distribution_and_have_its_scores(temperature, top_p):
    source = 7
    sample_count = 2000

    def compute_sampling_probability(tokens):
        probability = 1.0
        for position, token in enumerate([*tokens, END][:2]):  # The limit forces the third token.
            probabilities = (compute_log_probs(source, tokens[:position]) / temperature).softmax(0)
            is_in_nucleus = [probabilities[probabilities > value].sum() < top_p for value in probabilities]
            nucleus = probabilities * torch.tensor(is_in_nucleus)
            probability *= float(nucleus[token] / nucleus.sum())
        return probability

    sampling = Sampling(1, 0.0, 0, 0, 1, temperature, top_p)
    samples = sampling(RandomScorer([source] * sample_count), torch.full([sample_count], 3), START, END)
    for tokens in list_outputs(3):
        scores = [sample.score for sample in samples if sample.tokens == tokens]
        expected_fraction = compute_sampling_probability(tokens)
        tolerance = 0.03 if expected_fraction else 0
        assert len(scores) / sample_count == pytest.approx(expected_fraction, abs=tolerance)
        assert scores == pytest.approx([compute_score(source, tokens, 0.0)] * len(scores))


def test_sampling_equals_torch_multinomial_with_the_same_seed():
    log_probs = torch.randn(200, 30, generator=torch.Generator().manual_seed(0)).log_softmax(dim=1)
    actual = sample_next_tokens(log_probs, 0.8, torch.Generator().manual_seed(1)).argmax(dim=1)
    expected = torch.multinomial((log_probs / 0.8).softmax(dim=1), 1, generator=torch.Generator().manual_seed(1))
    assert torch.equal(actual, expected.flatten())


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_an_ensemble_searches_the_mean_of_its_members_probabilities(source, limit):
    member_sources = [source, source + 1]

    def compute_probability(tokens):
        probability = 1.0
        for position, token in enumerate([*tokens, END]):
            log_probs = torch.stack([compute_log_probs(member, tokens[:position]) for member in member_sources])
            probability *= float(log_probs[:, token].exp().mean())
        return probability

    ensemble = Ensemble([RandomScorer([member]) for member in member_sources])
    (hypothesis,) = create_search(EXHAUSTIVE_BEAM)(ensemble, torch.tensor([limit]), START, END)
    assert hypothesis.tokens == max(list_outputs(limit), key=compute_probability)
    assert math.exp(hypothesis.score) == pytest.approx(compute_probability(hypothesis.tokens))

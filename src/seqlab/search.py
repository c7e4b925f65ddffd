"""Batched beam search and sampling, for any model that can score the next token.

Shapes: B sources that are still searched, K hypotheses for each, T tokens so far, and V tokens in the vocabulary.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Annotated, NamedTuple, Protocol, Self

import torch
from annotated_types import Le
from torch import Tensor

from seqlab.bounds import Count, NonNegative, Positive, Whole
from seqlab.errors import SeqlabError
from seqlab.fast.topk import topk

MAX_BEAM_SIZE = 1_000


class StepScorer(Protocol):
    """The interface between a model and the search. The hypotheses of one source are adjacent rows."""

    def __call__(self, prefixes: Tensor) -> Tensor:
        """Map `prefixes` (B * K, T) to log-probabilities (B * K, V) of the next token. Search may overwrite them."""

    def reorder(self, rows: Tensor, sources: Tensor | None) -> None:
        """Continue the hypotheses `rows`, and only the `sources` if some have finished."""


class Hypothesis(NamedTuple):
    tokens: list[int]  # Without the start and end tokens.
    score: float
    is_truncated: bool  # Whether the length limit forced the end token.


class _FinishedHypotheses:
    """The finished hypotheses of one source. Of those whose tokens have the same `get_key`, it keeps the best."""

    def __init__(self, get_key: Callable[[list[int]], Hashable]) -> None:
        self.get_key = get_key
        self.by_key: dict[Hashable, Hypothesis] = {}

    def __len__(self) -> int:
        return len(self.by_key)

    def add(self, hypothesis: Hypothesis) -> None:
        key = self.get_key(hypothesis.tokens)
        if key not in self.by_key or hypothesis.score > self.by_key[key].score:
            self.by_key[key] = hypothesis

    def get_best(self, count: int) -> list[Hypothesis]:
        """Return up to `count` hypotheses, best first, or an empty output with the score -inf if there is none."""
        if not self.by_key:
            return [Hypothesis([], -math.inf, is_truncated=False)]
        return sorted(self.by_key.values(), key=lambda hypothesis: -hypothesis.score)[:count]


@dataclass(frozen=True)
class BeamSearch:
    """Ranks outputs by log-probability / length ** `length_penalty`. A `beam` of 1 is greedy search."""

    beam: Annotated[Count, Le(MAX_BEAM_SIZE)]
    length_penalty: NonNegative
    max_ratio: NonNegative
    max_extra: Whole
    max_length: Count

    def adjust(self, log_probs: Tensor, prefixes: Tensor) -> Tensor:
        """A logits processor. Override it to change the next token's `log_probs` (B * K, V) after `prefixes`."""
        return log_probs

    def replace_beam(self, beam: int | None) -> Self:
        """Return a copy with the beam size `beam`, or this search if that is None."""
        if beam is None:
            return self
        if isinstance(beam, bool) or not isinstance(beam, Integral) or not 1 <= beam <= MAX_BEAM_SIZE:
            raise SeqlabError(f"search.beam={beam!r} is invalid. Expected an integer from 1 to {MAX_BEAM_SIZE:,}.")
        return replace(self, beam=beam)

    def compute_length_limits(self, source_lengths: Tensor) -> Tensor:
        """Return the maximum length (B,) of each output, including its end token."""
        return (source_lengths * self.max_ratio + self.max_extra).long().clamp(1, self.max_length)

    def __call__(self, scorer: StepScorer, limits: Tensor, start: int, end: int) -> list[Hypothesis]:
        """Return the best hypothesis of each source. See `find_n_best` for the parameters."""
        return [hypotheses[0] for hypotheses in self.find_n_best(scorer, limits, start, end, 1)]

    def find_n_best(
        self,
        scorer: StepScorer,
        limits: Tensor,
        start: int,
        end: int,
        n: int,
        get_key: Callable[[list[int]], Hashable] = tuple,
    ) -> list[list[Hypothesis]]:
        """Return the `n` best hypotheses of each source, best first.

        `limits` (B,) are the maximum output lengths, and `start` and `end` are token ids. Of hypotheses whose tokens
        have the same `get_key`, such as two segmentations of one text, only the best counts.
        """
        device = limits.device
        source_count = len(limits)
        finished = [_FinishedHypotheses(get_key) for _ in range(source_count)]
        sources = torch.arange(source_count, device=device)  # (B,) indices into `finished`
        prefixes = torch.full((source_count, 1), start, device=device)  # (B * K, T)
        scores = torch.zeros(source_count, 1, device=device)  # (B, K)
        best_finished_scores = torch.full((source_count,), -math.inf, device=device)  # (B,)
        finished_counts = torch.zeros_like(limits)  # (B,)

        while len(sources):
            length = prefixes.shape[1]
            penalty = length**self.length_penalty
            is_at_limit = limits <= length  # (B,)
            log_probs = self._score_next_tokens(scorer, prefixes, is_at_limit, end)
            scores, rows, tokens = self._select_candidates(log_probs, scores)  # (B, 2K) each

            # Finish the candidates that emit the end token, if they rank among the first K.
            end_scores = scores.masked_fill(tokens != end, -math.inf)[:, : self.beam] / penalty  # (B, K)
            finished_counts += (end_scores > -math.inf).sum(dim=1)
            min_score = best_finished_scores[:, None] if n == 1 else -math.inf
            batch_indices, beam_indices = (end_scores > min_score).nonzero().unbind(dim=1)
            if len(batch_indices):
                for source, output_tokens, score, is_truncated in zip(
                    sources[batch_indices].tolist(),
                    prefixes[rows[batch_indices, beam_indices], 1:].tolist(),
                    end_scores[batch_indices, beam_indices].tolist(),
                    is_at_limit[batch_indices].tolist(),
                    strict=True,
                ):
                    finished[source].add(Hypothesis(output_tokens, score, is_truncated))
                best_finished_scores = torch.maximum(best_finished_scores, end_scores.amax(dim=1))

            # The K best of the other candidates continue.
            beam_size = min(self.beam, scores.shape[1])
            scores, beam_indices = scores.masked_fill(tokens == end, -math.inf).topk(beam_size)  # (B, K)
            rows = rows.gather(1, beam_indices)
            tokens = tokens.gather(1, beam_indices)

            # Remove the sources whose search is done.
            best_active_scores = scores[:, 0]
            is_done = (finished_counts >= self.beam) & (best_finished_scores >= best_active_scores / penalty)
            if n > 1:
                is_done &= torch.tensor([len(finished[source]) >= n for source in sources.tolist()], device=device)
            is_done |= is_at_limit | (best_active_scores == -math.inf)
            remaining = None
            if is_done.any():
                remaining = (~is_done).nonzero().flatten()
                sources = sources[remaining]
                limits = limits[remaining]
                best_finished_scores = best_finished_scores[remaining]
                finished_counts = finished_counts[remaining]
                scores = scores[remaining]
                rows = rows[remaining]
                tokens = tokens[remaining]

            prefixes = torch.cat([prefixes[rows.flatten()], tokens.reshape(-1, 1)], dim=1)
            if len(sources) and (self.beam > 1 or remaining is not None):  # A beam of 1 is never reordered.
                scorer.reorder(rows.flatten(), remaining)
        return [hypotheses.get_best(n) for hypotheses in finished]

    def _score_next_tokens(self, scorer: StepScorer, prefixes: Tensor, is_at_limit: Tensor, end: int) -> Tensor:
        """Return the adjusted log-probabilities (B * K, V). A source that `is_at_limit` can emit only `end`."""
        log_probs = scorer(prefixes)
        if not is_at_limit.any():
            return self.adjust(log_probs, prefixes)
        # A hypothesis at its limit must end, so the model's score is used if `adjust` has suppressed the end token.
        unadjusted_end_log_probs = log_probs[:, end].clone()
        log_probs = self.adjust(log_probs, prefixes)
        end_log_probs = log_probs[:, end].where(log_probs[:, end] > -math.inf, unadjusted_end_log_probs)
        must_end = is_at_limit.repeat_interleave(len(prefixes) // len(is_at_limit))  # (B * K,)
        log_probs[must_end] = -math.inf
        log_probs[must_end, end] = end_log_probs[must_end]
        return log_probs

    def _select_candidates(self, log_probs: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, parent rows and tokens (B, 2K) of each source's best continuations.

        There are 2K, so that K remain if K of them end.
        """
        source_count, beam_size = scores.shape
        # One hypothesis can contribute at most K continuations and one end token.
        tokens_per_row = min(self.beam + 1, log_probs.shape[1])
        log_probs, tokens = topk(log_probs, tokens_per_row)  # (B * K, K + 1)
        total_scores = (log_probs + scores.view(-1, 1)).view(source_count, -1)  # (B, K * (K + 1))
        scores, indices = total_scores.topk(min(2 * self.beam, total_scores.shape[1]))
        first_rows = beam_size * torch.arange(source_count, device=scores.device)[:, None]
        return scores, first_rows + indices // tokens_per_row, tokens.view(source_count, -1).gather(1, indices)


@dataclass(frozen=True)
class Sampling(BeamSearch):
    """Nucleus sampling (Holtzman et al. 2020). `beam` must be 1."""

    temperature: Positive = 1.0
    top_p: Annotated[Positive, Le(1)] = 1.0
    seed: Whole = 0

    def adjust(self, log_probs: Tensor, prefixes: Tensor) -> Tensor:
        step_seed = hash((self.seed, prefixes.shape[1])) % 2**32
        generator = torch.Generator(log_probs.device).manual_seed(step_seed)
        return sample_next_tokens(log_probs, self.temperature, generator, self.top_p)


def sample_next_tokens(
    log_probs: Tensor, temperature: float, generator: torch.Generator, top_p: float | None = None
) -> Tensor:
    """Sample a token for each row of `log_probs` (B, V), and return a copy in which all other tokens are -inf.

    With `top_p`, sample from the smallest set of most probable tokens whose total probability reaches it.
    """
    candidate_log_probs = log_probs
    if top_p is not None:
        probabilities, sorted_tokens = (log_probs / temperature).softmax(dim=1).sort(descending=True)
        is_outside_nucleus = probabilities.cumsum(dim=1) - probabilities >= top_p
        candidate_log_probs = log_probs.gather(1, sorted_tokens).masked_fill(is_outside_nucleus, -math.inf)
    # The Gumbel-max trick: with Gumbel noise added, the argmax is a sample.
    exponentials = torch.empty(log_probs.shape, device=generator.device).exponential_(generator=generator)
    noise = -exponentials.clamp(min=1e-20).log().to(log_probs.device)
    tokens = (candidate_log_probs + temperature * noise).argmax(dim=1, keepdim=True)
    if top_p is not None:
        tokens = sorted_tokens.gather(1, tokens)
    return torch.full_like(log_probs, -math.inf).scatter(1, tokens, log_probs.gather(1, tokens))


@dataclass
class Ensemble:
    """A `StepScorer` whose probabilities are the mean of those of its `members`."""

    members: list[StepScorer]

    def __call__(self, prefixes: Tensor) -> Tensor:
        return average_probabilities([scorer(prefixes) for scorer in self.members])

    def reorder(self, rows: Tensor, sources: Tensor | None) -> None:
        for scorer in self.members:
            scorer.reorder(rows, sources)


def average_probabilities(log_probs: list[Tensor]) -> Tensor:
    """Return the logarithm of the mean of the probabilities whose logarithms are `log_probs`."""
    return torch.stack(log_probs).logsumexp(dim=0) - math.log(len(log_probs))

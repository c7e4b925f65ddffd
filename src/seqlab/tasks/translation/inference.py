"""Batched inference on new text: translations, n-best lists, samples, ensembles, and the scores of sentence pairs."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqlab.data.batching import Sequences, make_sorted_batches
from seqlab.data.sentences import EVAL_BATCH_TOKENS
from seqlab.data.stream import Indices
from seqlab.data.tokenizer import END, START
from seqlab.errors import SeqlabError
from seqlab.layout import Layout
from seqlab.search import BeamSearch, Ensemble, Hypothesis, Sampling, StepScorer, average_probabilities
from seqlab.tasks.tokens import IncrementalDecoder
from seqlab.tasks.translation.data import PairBatch
from seqlab.tasks.translation.translator import CHUNK_LINES, describe_truncation, strip_input_line, strip_input_lines
from seqlab.utils.console import console
from seqlab.utils.hardware import map_in_threads, to_float64

if TYPE_CHECKING:
    from seqlab.tasks.translation.task import Translation

# A batch's size is its source tokens times the beam size.
_BATCH_TOKENS = 5_000
_GPU_BYTES_PER_TOKEN = 2**20  # A generous bound. A step takes a GPU about as long for a large batch as for a small one.
_MAX_SAMPLE_COUNT = 1_000


class Candidate(NamedTuple):
    text: str
    score: float  # The log-probability / length ** search.length_penalty.


def find_best_hypotheses(task: "Translation", lines: Sequence[str], search: BeamSearch) -> list[Hypothesis]:
    """Return the best hypothesis for each of `lines`. The caller must be within `task.evaluating`."""
    batch_tokens = _BATCH_TOKENS
    if task.device.type == "cuda":
        batch_tokens = torch.cuda.get_device_properties(task.device).total_memory // _GPU_BYTES_PER_TOKEN

    def search_batch(source: Tensor, layout: Layout, indices: Indices) -> list[Hypothesis]:
        return task.find(task.encode(source, layout), search)

    return _map_source_batches(search_batch, task, lines, batch_tokens // search.beam)


def _map_source_batches[Result](
    search_batch: Callable[[Tensor, Layout, Indices], list[Result]],
    task: "Translation",
    lines: Sequence[str],
    batch_tokens: int,
) -> list[Result]:
    """Tokenise `lines`, call `search_batch` on batches of similar length, and return its results in line order.

    `search_batch` gets the source tokens, their layout and their indices in `lines`. On a CPU, it runs in threads.
    """
    sources = Sequences.from_lists(task.tokenizer.encode(list(lines)))

    @torch.inference_mode()
    def run_batch(indices: Indices) -> list[Result]:
        source, layout = sources.gather(indices)
        return search_batch(source.to(task.device), layout.to(task.device), indices)

    # The longest sources come first, so that the threads finish together.
    batches = make_sorted_batches(sources.lengths, max(1, batch_tokens))[::-1]
    batch_results = map_in_threads(run_batch, batches) if task.device.type == "cpu" else map(run_batch, batches)
    results_by_index: dict[int, Result] = {}
    for indices, results in zip(batches, batch_results, strict=True):
        results_by_index.update(zip(indices, results, strict=True))
    return [results_by_index[index] for index in range(len(lines))]


def configure_search(
    default: BeamSearch, n: int, beam: int | None, temperature: float | None, top_p: float | None, seed: int | None
) -> BeamSearch:
    """Validate the arguments of `Translation.n_best`, and return the search that they make of `default`."""
    if temperature is None and top_p is None:
        if seed is not None:
            raise SeqlabError(f"seed={seed} has an effect only on sampling. Also give a temperature or top-p.")
        search = default.replace_beam(max(n, default.beam) if beam is None else beam)
        if not 1 <= n <= search.beam:
            raise SeqlabError(f"nbest={n} is out of range. Expected 1 to the beam size, which is {search.beam}.")
        return search

    if beam not in (None, 1):
        raise SeqlabError(f"beam={beam} cannot be combined with sampling. For several samples, increase nbest.")
    if not 1 <= n <= _MAX_SAMPLE_COUNT:
        raise SeqlabError(f"nbest={n} is out of range. Expected 1 to {_MAX_SAMPLE_COUNT:,} samples.")
    sampling = Sampling(1, default.length_penalty, default.max_ratio, default.max_extra, default.max_length)
    if temperature is not None:
        if not 0 < temperature < math.inf:
            raise SeqlabError(f"temperature={temperature} is out of range. Expected a finite number greater than 0.")
        sampling = replace(sampling, temperature=temperature)
    if top_p is not None:
        if not 0 < top_p <= 1:
            raise SeqlabError(f"top_p={top_p} is out of range. Expected a number greater than 0 and at most 1.")
        sampling = replace(sampling, top_p=top_p)
    if seed is not None:
        if not isinstance(seed, Integral) or seed < 0:
            raise SeqlabError(f"seed={seed} is out of range. Expected an integer of 0 or more.")
        sampling = replace(sampling, seed=seed)
    return sampling


def generate_n_best(
    tasks: list["Translation"], lines: Iterable[str], search: BeamSearch, n: int
) -> Iterator[list[Candidate]]:
    """Yield `n` candidates of the ensemble `tasks` for each of `lines`: distinct texts, or independent samples."""
    rows_per_line = n if isinstance(search, Sampling) else 1  # Each sample is searched as a source of its own.
    output_count = 0
    truncated_count = 0
    for chunk_index, chunk in enumerate(batched(strip_input_lines(lines), max(1, CHUNK_LINES // rows_per_line))):
        rows: list[str] = []
        for line in chunk:
            rows += [line] * rows_per_line
        search_batch = partial(_search_ensemble, tasks, search, n // rows_per_line, chunk_index)
        with ExitStack() as stack:
            for task in tasks:
                stack.enter_context(task.evaluating())
            # The batch size is the same on every device, because a sample's seed depends on its batch.
            row_hypotheses = _map_source_batches(search_batch, tasks[0], rows, _BATCH_TOKENS // search.beam)

        for line, line_hypotheses in zip(chunk, batched(row_hypotheses, rows_per_line), strict=True):
            candidates = []
            if line:
                for hypothesis in chain.from_iterable(line_hypotheses):
                    candidates.append(Candidate(tasks[0].tokenizer.decode(hypothesis.tokens), hypothesis.score))
                    truncated_count += hypothesis.is_truncated
            output_count += len(candidates)
            yield candidates + [Candidate("", -math.inf)] * (n - len(candidates))
    if truncated_count:
        console.print(f"Note: {describe_truncation(truncated_count, output_count)}")


def _search_ensemble(
    tasks: list["Translation"],
    search: BeamSearch,
    n: int,
    chunk_index: int,
    source: Tensor,
    layout: Layout,
    indices: Indices,
) -> list[list[Hypothesis]]:
    """Return for each source of one batch the `n` best hypotheses that differ in their words."""
    if isinstance(search, Sampling):  # Each batch gets its own seed.
        search = replace(search, seed=zlib.crc32(f"{search.seed} {chunk_index} {indices[0]}".encode()))

    def decode_words(tokens: list[int]) -> tuple[str, ...]:
        return tuple(tasks[0].tokenizer.decode(tokens).split())

    scorers: list[StepScorer] = []
    task_limits = []
    for task in tasks:
        scorers.append(IncrementalDecoder(task, task.decode, task.encode(source, layout)))
        task_limits.append(task.compute_length_limits(layout, search))
    scorer = Ensemble(scorers) if len(tasks) > 1 else scorers[0]
    return search.find_n_best(scorer, torch.stack(task_limits).amin(dim=0), START, END, n, decode_words)


def compute_pair_log_probs(tasks: list["Translation"], pairs: Iterable[Sequence[str]]) -> Iterator[float]:
    """Yield for each of `pairs` the log-probability of its target given its source, under the ensemble `tasks`."""
    tokenizer = tasks[0].tokenizer
    for chunk in batched(_check_pairs(pairs), CHUNK_LINES):
        source_lines, target_lines = zip(*chunk, strict=True)
        sources = Sequences.from_lists(tokenizer.encode(list(source_lines)))
        targets = Sequences.from_lists(tokenizer.encode(list(target_lines)))
        log_probs = np.empty(len(chunk))
        for indices in make_sorted_batches(sources.lengths + targets.lengths, EVAL_BATCH_TOKENS):
            batch = PairBatch(*sources.gather(indices), *targets.gather(indices)).to(tasks[0].device)
            token_log_probs = average_probabilities([_compute_target_log_probs(task, batch) for task in tasks])
            log_probs[indices] = to_float64(batch.target_layout.pad(token_log_probs)).sum(dim=1).tolist()
        yield from log_probs.tolist()


def _check_pairs(pairs: Iterable[Sequence[str]]) -> Iterator[tuple[str, str]]:
    """Yield the stripped source and target of each of `pairs`. Further references are ignored."""
    for pair_number, pair in enumerate(pairs, start=1):
        if isinstance(pair, str) or len(pair) < 2:
            raise SeqlabError(
                f"Item {pair_number} of `pairs` is {pair!r}. Give pairs, as in [('A dog.', 'Ein Hund.')]."
            )
        source, target = pair[:2]
        yield strip_input_line(source, pair_number), strip_input_line(target, pair_number)


def _compute_target_log_probs(task: "Translation", batch: PairBatch) -> Tensor:
    with task.evaluating():
        logits = task(batch) @ task.output_weight.T
        return -F.cross_entropy(logits, batch.target, reduction="none")  # (N,)

"""The base classes of tasks that predict tokens: the output layer, its loss, and incremental decoding."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqlab.cache import Cache
from seqlab.data.tokenizer import END, PAD, START, Tokenizer
from seqlab.errors import SeqlabError
from seqlab.fast import checks, graphs
from seqlab.fast.graphs import NotCapturable
from seqlab.fast.output_loss import compute_chunked_cross_entropy
from seqlab.fast.search_step import MAX_CACHE_ENTRIES, GraphedSteps
from seqlab.layout import Layout
from seqlab.models.base import Memory
from seqlab.models.decoding import create_cache, decode
from seqlab.search import BeamSearch, Hypothesis
from seqlab.tasks.base import Loss, Task
from seqlab.utils.console import report_note

# By decoder, whether the latest CUDA graph of its step equalled the eager step. No entry means that none was tried.
_graph_check_results: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class TokenTask(Task):
    """A task whose output layer is a softmax over the vocabulary of `tokenizer`."""

    tokenizer: Tokenizer
    embeddings: nn.ModuleList  # The last table is also the output layer.
    label_smoothing = 0.0

    @property
    def output_weight(self) -> Tensor:
        return self.embeddings[-1].get_parameter("weight")  # (V, D)

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the token losses (N,) of `logits` (N, V) for `targets` (N,). Override it for another criterion.

        Unless a subclass overrides it, `output_loss` computes the same values by a fast path.
        """
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)

    def output_loss(self, states: Tensor, targets: Tensor) -> Loss:
        """Compute the output loss of predicting `targets` (N,) from `states` (N, D). Override it to add a term."""
        loss_mask = targets != PAD
        if type(self).token_losses is TokenTask.token_losses:  # The fast path never materialises all logits.
            objective, nll_loss = compute_chunked_cross_entropy(
                states, self.output_weight, targets, self.label_smoothing, loss_mask
            )
            return Loss(objective, nll_loss, loss_mask=loss_mask)

        logits = (states @ self.output_weight.T).type_as(self.output_weight)
        token_losses = self.token_losses(logits, targets)
        if token_losses.shape != targets.shape:
            raise SeqlabError(
                f"`token_losses` returned the shape {tuple(token_losses.shape)}, but {tuple(targets.shape)} was "
                "expected: one value for each target token, and no sum or mean."
            )
        objective = token_losses.where(loss_mask, 0).sum()
        nll_loss = F.cross_entropy(logits.detach(), targets, reduction="sum", ignore_index=PAD)
        return Loss(objective, nll_loss, loss_mask=loss_mask)

    def check_fast_paths(self) -> None:
        super().check_fast_paths()
        if type(self).token_losses is TokenTask.token_losses:
            checks.check_output_loss(self.token_losses, len(self.output_weight), self.label_smoothing)


class EncoderDecoderTask(TokenTask):
    """Generates tokens from a source of any kind. A subclass encodes the source into a `Memory`."""

    encoder: nn.Module
    decoder: nn.Module

    def hidden_modules(self) -> list[nn.Module]:
        return [self.encoder, self.decoder]

    def decode(self, previous: Tensor, layout: Layout, memory: Memory | None, cache: Cache | None = None) -> Tensor:
        """Map `previous` (N,), the target tokens shifted right, to the decoder's states (N, D)."""
        self.check_sequence_length(layout)
        # Index 1 of [source, target, output], or index 0 if the embeddings are tied.
        target_embedding = self.embeddings[len(self.embeddings) // 2]
        return decode(self.decoder, target_embedding(previous), layout, memory, cache)

    @torch.no_grad()
    def find(self, memory: Memory, search: BeamSearch, cached: bool = True) -> list[Hypothesis]:
        """Run beam search, and return the best hypothesis for each source of `memory`.

        Without `cached`, each prefix is decoded whole.
        """
        limits = self.compute_length_limits(memory.layout, search)
        scorer = IncrementalDecoder(self, self.decode, memory, cached, limits)
        return search(scorer, limits, START, END)

    def compute_length_limits(self, source_layout: Layout, search: BeamSearch) -> Tensor:
        """Return the maximum length (B,) of each output that both `search` and the model allow."""
        limits = search.compute_length_limits(source_layout.lengths)
        max_length = search.max_length if self.max_sequence_length is None else self.max_sequence_length
        return limits.clamp(max=max_length)


class IncrementalDecoder:
    """The `StepScorer` of a task's decoder. `decode` has the signature of `EncoderDecoderTask.decode`.

    Without `cached`, it decodes each prefix whole. Given the search's length `limits`, it replays small steps as a CUDA
    graph if the task uses graphs. It never emits `suppressed_token_ids`, which default to the tokeniser's.
    """

    def __init__(
        self,
        task: TokenTask,
        decode: Callable[..., Tensor],
        memory: Memory | None,
        cached: bool = True,
        limits: Tensor | None = None,
        suppressed_token_ids: list[int] | None = None,
    ) -> None:
        self.decode = decode
        self.decoder = task.get_submodule("decoder")
        self.output_weight = task.output_weight
        self.memory = memory
        self.cache = create_cache(self.decoder, memory, self.output_weight.shape[1]) if cached else None
        if suppressed_token_ids is None:
            suppressed_token_ids = task.tokenizer.get_suppressed_token_ids()
        self.suppressed_token_ids = torch.tensor(suppressed_token_ids, device=task.device)

        self.graphed_steps: GraphedSteps | None = None
        self.graph_capacity = 0  # The cache length of the graph to capture, or 0 if none is to be captured.
        uses_cuda_graphs = task.cuda_graphs is not None and graphs.can_capture(task.device)
        if uses_cuda_graphs and limits is not None and _graph_check_results.get(self.decoder, True):
            self.graph_capacity = int(limits.max())

    def __call__(self, prefixes: Tensor) -> Tensor:
        if self.graphed_steps is not None:
            return self.graphed_steps(prefixes)
        row_count, length = prefixes.shape
        is_small = row_count * self.graph_capacity <= MAX_CACHE_ENTRIES
        # From the third step on, each source has all of its hypotheses.
        if self.cache is not None and is_small and 2 < length < self.graph_capacity:
            return self._capture_graph(self.cache, prefixes)
        return self._run_eager(prefixes)

    def reorder(self, rows: Tensor, sources: Tensor | None) -> None:
        if self.graphed_steps is not None:
            self.graphed_steps.reorder(rows, sources)
            return
        if sources is not None and self.memory is not None:
            self.memory = self.memory.select_sources(sources)
        if self.cache is not None:
            self.cache.reorder_hypotheses(rows)
            if sources is not None:
                self.cache.select_sources(sources)

    def _run_eager(self, prefixes: Tensor) -> Tensor:
        cached_length = 0 if self.cache is None else prefixes.shape[1] - 1
        new_tokens = prefixes[:, cached_length:]
        layout = Layout.uniform(len(new_tokens), new_tokens.shape[1], new_tokens.device, cached_length)
        return self._compute_log_probs(new_tokens.flatten(), layout, self.cache)

    def _compute_log_probs(self, tokens: Tensor, layout: Layout, cache: Cache | None) -> Tensor:
        """Return the log-probabilities (B * K, V) of the token that follows each sequence of `tokens`."""
        memory = self.memory
        if memory is not None and cache is None:
            memory = memory.repeat_for_beams(layout)
        logits = layout.last(self.decode(tokens, layout, memory, cache)) @ self.output_weight.T
        log_probs = torch.log_softmax(logits, dim=-1, out=logits)
        return log_probs.index_fill_(1, self.suppressed_token_ids, -math.inf)

    def _capture_graph(self, cache: Cache, prefixes: Tensor) -> Tensor:
        """Return the eager step's result, and use a CUDA graph for the later steps if its first replay equals that."""
        capacity = self.graph_capacity
        self.graph_capacity = 0  # A search captures at most once.
        is_first_capture = self.decoder not in _graph_check_results
        graphed_steps = None
        failure_reason = "its replay differs from the eager step"
        try:
            graphed_steps = GraphedSteps(self._compute_log_probs, cache, prefixes, capacity, is_first_capture)
        except (NotCapturable, RuntimeError, TypeError) as error:
            failure_reason = str(error).partition("\n")[0]

        expected = self._run_eager(prefixes)
        if graphed_steps is not None and torch.allclose(graphed_steps(prefixes), expected, rtol=1e-3, atol=1e-3):
            self.graphed_steps = graphed_steps
        else:
            report_note(f"Search runs without CUDA graphs, because {failure_reason}.")
        _graph_check_results[self.decoder] = self.graphed_steps is not None
        return expected

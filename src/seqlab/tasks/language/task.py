"""Language modelling: a decoder predicts each next token, and an encoder-only model predicts masked tokens."""

__lazy_modules__ = ["seqlab.tasks.language.visualization"]

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from annotated_types import Lt
from torch import Tensor, nn

from seqlab.bounds import Positive
from seqlab.cache import Cache
from seqlab.data.base import Data, Split
from seqlab.data.text import MAX_LINE_BYTES
from seqlab.data.tokenizer import END, MASK, PAD, START, UNKNOWN, StoredTokenizer, Tokenizer, previous_tokens
from seqlab.errors import SeqlabError
from seqlab.fast.batches import pad_layouts_to_bucket, pad_rows
from seqlab.layers.embedding import TokenEmbedding
from seqlab.layout import Layout
from seqlab.models.base import Encoding, Generative, Memory, Model
from seqlab.models.decoding import decode
from seqlab.search import BeamSearch, Hypothesis, sample_next_tokens
from seqlab.tasks.base import Loss, Metrics, Scores
from seqlab.tasks.language.data import MaskedBatch, TextBatch
from seqlab.tasks.language.visualization import create_inspection_example
from seqlab.tasks.metrics import Rows
from seqlab.tasks.tokens import IncrementalDecoder, TokenTask
from seqlab.utils.console import console
from seqlab.utils.hardware import to_float64

_LOGIT_CHUNK_ROWS = 512  # Evaluation computes the logits of this many tokens at a time.
_MAX_NEW_TOKENS = 10_000

# The columns of `compute_line_statistics`.
_LOSS_SUM = 0
_CORRECT_COUNT = 1
_PREDICTED_COUNT = 2


class LanguageModelling(TokenTask):
    """Causal language modelling for a `Generative` model. Any other predicts a masked `mask_share` of the tokens."""

    metrics: ClassVar[Metrics] = {"perplexity": "lower", "loss": "lower", "accuracy": "higher"}
    metric_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {
        "perplexity": (1, math.inf),
        "loss": (0, math.inf),
        "accuracy": (0, 1),
    }
    models = (Generative, Encoding)
    run_methods = ("generate",)

    def __init__(
        self, model: Generative | Encoding, tokenizer: StoredTokenizer, mask_share: Annotated[Positive, Lt(1)]
    ) -> None:
        super().__init__()
        self.tokenizer = Tokenizer.restore(tokenizer)
        self.mask_share = mask_share
        self.is_masked = not isinstance(model, Generative)
        # The modules are named as in the other tasks, so that these weights can initialise one of their runs.
        if isinstance(model, Generative):
            self.decoder = model.decoder_only()
        else:
            self.encoder = model.encoder()
        self.embeddings = nn.ModuleList([TokenEmbedding(len(self.tokenizer), model.width)])

    @classmethod
    def unused_settings(cls, model: Model, settings: dict[str, Any]) -> list[str]:
        return ["task.mask_share"] if isinstance(model, Generative) else []

    def hidden_modules(self) -> list[nn.Module]:
        return [self.encoder if self.is_masked else self.decoder]

    def forward(
        self, tokens: Tensor, layout: Layout, memory: Memory | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Map `tokens` (N,) to states (N, D). `memory` is unused: `IncrementalDecoder` passes None for it."""
        self.check_sequence_length(layout)
        embedded = self.embeddings[0](tokens)
        if self.is_masked:
            return self.encoder(embedded, layout).states
        return decode(self.decoder, embedded, layout, None, cache)

    # Training

    def compute_prediction_states(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        """Return the indices (M,) in `batch.tokens` of the predicted tokens, and the states (M, D) that predict them."""
        if not self.is_masked:
            indices = torch.arange(len(batch.tokens), device=self.device)
            return indices, self(previous_tokens(batch.tokens, batch.layout), batch.layout)
        if not isinstance(batch, MaskedBatch):
            batch = self._mask_tokens(batch)
        return batch.masked_indices, self(batch.input_tokens, batch.layout).index_select(0, batch.masked_indices)

    def _mask_tokens(self, batch: TextBatch) -> MaskedBatch:
        """Mask a random `mask_share` of the tokens of `batch`, other than end tokens."""
        tokens = batch.tokens
        generator = None
        if not self.training:  # Evaluation masks the same tokens for every model, seed and device.
            generator = torch.Generator().manual_seed(batch.indices[0])
        maskable_indices = (tokens != END).nonzero().flatten()
        mask_count = max(1, round(self.mask_share * len(maskable_indices)))
        masked_indices = maskable_indices[torch.randperm(len(maskable_indices), generator=generator)[:mask_count]]

        replacements = torch.full_like(masked_indices, MASK)
        if self.training:  # As in BERT, 10% become random tokens and 10% stay unchanged.
            uniform = torch.rand(len(masked_indices)).to(tokens.device)
            random_tokens = torch.randint(END + 1, len(self.tokenizer), masked_indices.shape).to(tokens.device)
            random_or_unchanged = torch.where(uniform < 0.9, random_tokens, tokens[masked_indices])
            replacements = torch.where(uniform < 0.8, replacements, random_or_unchanged)
        input_tokens = tokens.index_put((masked_indices,), replacements)
        return MaskedBatch(**vars(batch), input_tokens=input_tokens, masked_indices=masked_indices)

    def loss(self, batch: TextBatch) -> Loss:
        indices, states = self.compute_prediction_states(batch)
        targets = batch.tokens[indices]
        loss = self.output_loss(states, targets)
        # The training step divides by the count of all tokens. This scale makes that the mean over the predicted ones.
        loss_mask = batch.tokens != PAD
        scale = loss_mask.sum() / (targets != PAD).sum()
        terms = {name: total * scale for name, total in loss.terms.items()}
        return Loss(loss.objective * scale, loss.reported * scale, terms, loss_mask)

    def with_fillers(self, batch: TextBatch) -> TextBatch:
        (layout,) = pad_layouts_to_bucket([batch.layout], self.max_sequence_length)
        token_count = len(layout.positions)
        if self.is_masked:  # The mask is sampled here, on the host. Its added indices point at a padding token.
            torch.default_generator.manual_seed(batch.seed)
            batch = self._mask_tokens(batch)
            batch.input_tokens = pad_rows(batch.input_tokens, token_count, PAD)
            batch.masked_indices = pad_rows(
                batch.masked_indices, round(self.mask_share * token_count) + 1, token_count - 1
            )
        return replace(batch, tokens=pad_rows(batch.tokens, token_count, PAD), layout=layout)

    # Evaluation

    def start_scoring(self, data: Data, split: Split) -> None:
        self.line_statistics = Rows(3, self.device)

    def score(self, batch: TextBatch) -> None:
        line_indices = torch.tensor(batch.indices, device=self.device)
        self.line_statistics.update(line_indices, self.compute_line_statistics(batch))

    def compute_line_statistics(self, batch: TextBatch) -> Tensor:
        """Return (B, 3): each line's summed loss, count of correct predictions, and count of predicted tokens."""
        indices, states = self.compute_prediction_states(batch)
        token_statistics = torch.zeros(len(batch.tokens), 3, device=self.device)
        chunks = zip(indices.split(_LOGIT_CHUNK_ROWS), states.split(_LOGIT_CHUNK_ROWS), strict=True)
        for chunk_indices, chunk_states in chunks:
            logits = chunk_states @ self.output_weight.T
            targets = batch.tokens[chunk_indices]
            losses = F.cross_entropy(logits, targets, reduction="none")
            is_correct = logits.argmax(dim=1) == targets
            token_statistics[chunk_indices] = torch.stack([losses, is_correct, torch.ones_like(losses)], dim=1).float()
        return to_float64(batch.layout.pad(token_statistics)).sum(dim=1)

    def finish_scoring(self) -> Scores:
        statistics = self.line_statistics.compute()["rows"]
        loss, accuracy, _ = statistics.sum(dim=0) / statistics[:, _PREDICTED_COUNT].sum()
        metrics = {"perplexity": float(loss.exp()), "loss": float(loss), "accuracy": float(accuracy)}
        # Per-token scores are comparable only between runs with the same vocabulary and the same objective.
        objective = f"masked:{self.mask_share}" if self.is_masked else "next"
        signatures = dict.fromkeys(metrics, f"pieces:{self.tokenizer.compute_digest()}|{objective}")
        loss_statistics = statistics[:, [_LOSS_SUM, _PREDICTED_COUNT]].numpy()
        accuracy_statistics = statistics[:, [_CORRECT_COUNT, _PREDICTED_COUNT]].numpy()
        item_statistics = {"perplexity": loss_statistics, "loss": loss_statistics, "accuracy": accuracy_statistics}
        return Scores(metrics, len(statistics), statistics.numpy(), signatures, item_statistics=item_statistics)

    # Inference

    def predict_step(self, batch: TextBatch | None) -> list[float]:
        """Return each line's log-probability or, for a masked model, that of its masked tokens."""
        if batch is None:
            return []
        return (-self.compute_line_statistics(batch)[:, _LOSS_SUM]).tolist()

    @property
    def is_multiline(self) -> bool:
        """Whether the training items were documents, which may contain line feeds."""
        return bool(self.metadata.get("is_multiline", False))

    def generate(self, prompt: str = "", pieces: int = 100, temperature: float = 0.0, seed: int = 0) -> str:
        """Return `prompt` unchanged, followed by at most `pieces` new tokens. A `temperature` of 0 is greedy."""
        self._check_generate_arguments(prompt, pieces, temperature, seed)
        # A token includes the space before it, so a final space is not encoded. The first new token must supply it.
        ends_with_space = prompt.endswith(" ")
        prompt_tokens = self.tokenizer.encode([prompt.removesuffix(" ")])[0][:-1]
        suppressed_first_tokens = []
        if ends_with_space and prompt_tokens:
            suppressed_first_tokens = self.tokenizer.find_tokens_without_leading_space(prompt_tokens[-1])
        max_length = len(prompt_tokens) + pieces + 1  # With the end token.
        if self.max_sequence_length is not None:
            self.check_sequence_length(Layout.uniform(1, len(prompt_tokens) + 1, self.device))
            max_length = min(max_length, self.max_sequence_length)

        search = _PromptedSampling(
            max_length=max_length,
            prompt_tokens=prompt_tokens,
            suppressed_first_tokens=suppressed_first_tokens,
            temperature=temperature,
            generator=torch.Generator().manual_seed(seed),
        )
        hypothesis = self._run_search(search)
        if hypothesis.is_truncated:
            console.print("Note: the length limit ended the text.")

        # A tokeniser may normalise the prompt, so only the continuation is taken from the decoded text.
        decoded_prompt_length = len(self.tokenizer.decode(prompt_tokens))
        continuation = self.tokenizer.decode(hypothesis.tokens)[decoded_prompt_length:]
        if ends_with_space:
            continuation = continuation.removeprefix(" ")
        return prompt + continuation

    def _check_generate_arguments(self, prompt: str, pieces: int, temperature: float, seed: int) -> None:
        if self.is_masked:
            raise SeqlabError("This model fills masks, and cannot continue text. Train one with model=gpt.")
        if not 1 <= pieces <= _MAX_NEW_TOKENS:
            raise SeqlabError(f"pieces={pieces} is out of range. Expected 1 to {_MAX_NEW_TOKENS:,}.")
        if not 0 <= temperature < math.inf:
            raise SeqlabError(f"temperature={temperature} is out of range. Expected a finite number of 0 or more.")
        if not 0 <= seed < 2**32:
            raise SeqlabError(f"seed={seed} is out of range. Expected 0 to {2**32 - 1:,}.")
        byte_count = len(prompt.encode())
        if byte_count > MAX_LINE_BYTES:
            raise SeqlabError(f"The prompt has {byte_count:,} bytes, but the maximum is {MAX_LINE_BYTES:,}.")
        if "\n" in prompt and not self.is_multiline:
            raise SeqlabError("The prompt has a line feed, but the model was trained on single lines. Give one line.")

    def _run_search(self, search: BeamSearch) -> Hypothesis:
        # The tokeniser's default also suppresses line breaks.
        suppressed_token_ids = [PAD, UNKNOWN, START] if self.is_multiline else None
        limits = torch.tensor([search.max_length], device=self.device)
        with self.evaluating():
            scorer = IncrementalDecoder(self, self, None, limits=limits, suppressed_token_ids=suppressed_token_ids)
            (hypothesis,) = search(scorer, limits, START, END)
        return hypothesis

    def inspection_subject(self, data: Any, user_input: str | Path | None, index: int) -> Any:
        """Return the `InspectionExample` that `seqlab inspect` draws."""
        return create_inspection_example(self, data, user_input, index)


@dataclass(frozen=True, kw_only=True)
class _PromptedSampling(BeamSearch):
    """Forces `prompt_tokens`, and then samples at `temperature`, or decodes greedily if that is 0."""

    prompt_tokens: list[int]
    suppressed_first_tokens: list[int]  # These cannot follow the prompt directly.
    temperature: float
    generator: torch.Generator
    beam: int = 1
    length_penalty: float = 0.0
    max_ratio: float = 0.0
    max_extra: int = 0

    def adjust(self, log_probs: Tensor, prefixes: Tensor) -> Tensor:
        position = prefixes.shape[1] - 1
        if position < len(self.prompt_tokens):
            log_probs.fill_(-math.inf)
            log_probs[:, self.prompt_tokens[position]] = 0.0
            return log_probs
        if position == len(self.prompt_tokens):
            log_probs[:, self.suppressed_first_tokens] = -math.inf
        if self.temperature == 0:
            return log_probs
        return sample_next_tokens(log_probs, self.temperature, self.generator)

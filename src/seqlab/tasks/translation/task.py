"""Neural translation: any architecture between a token embedding and a softmax over a joint subword vocabulary."""

__lazy_modules__ = ["seqlab.tasks.translation.visualization"]

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from seqlab.bounds import Rate
from seqlab.data.base import Data
from seqlab.data.tokenizer import PAD, StoredTokenizer, Tokenizer, previous_tokens
from seqlab.errors import SeqlabError
from seqlab.fast.batches import pad_layouts_to_bucket, pad_rows
from seqlab.layers.embedding import TokenEmbedding
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Lexicon, Memory, Model
from seqlab.search import BeamSearch, Hypothesis
from seqlab.tasks.base import Loss, Task
from seqlab.tasks.tokens import EncoderDecoderTask
from seqlab.tasks.translation.data import PairBatch, Parallel, ScoringBatch
from seqlab.tasks.translation.inference import (
    Candidate,
    compute_pair_log_probs,
    configure_search,
    find_best_hypotheses,
    generate_n_best,
)
from seqlab.tasks.translation.translator import TranslationOutput, Translator
from seqlab.tasks.translation.visualization import create_inspection_example
from seqlab.tasks.translation.word_by_word import WordTranslation

_DEFAULT_LENGTH_LIMIT = (2.0, 10)  # search.max_ratio and search.max_extra in configs/task/translation.yaml.
_MAX_TRUNCATED_FRACTION = 0.1  # Misaligned pairs put a few references of any corpus over the limit.


class Translation(Translator, EncoderDecoderTask):
    """The LightningModule of neural translation: token embeddings, `model`'s encoder and decoder, and cross-entropy."""

    run_methods = (*Translator.run_methods, "n_best", "score_pairs")

    def __init__(
        self,
        model: Architecture,
        search: BeamSearch,
        tokenizer: StoredTokenizer,
        label_smoothing: Rate,
        token_dropout: Rate,
        tie_embeddings: bool,
    ) -> None:
        super().__init__(search)
        self.tokenizer = Tokenizer.restore(tokenizer)
        self.label_smoothing = label_smoothing
        self.encoder = model.encoder()
        self.decoder = model.decoder()
        table_count = 1 if tie_embeddings else 3  # Source, target and output share one table, or have one each.
        self.embeddings = nn.ModuleList(
            TokenEmbedding(len(self.tokenizer), model.width, token_dropout) for _ in range(table_count)
        )

    # Training

    def encode(self, source: Tensor, layout: Layout) -> Memory:
        self.check_sequence_length(layout)
        return self.encoder(self.embeddings[0](source), layout)

    def forward(self, batch: PairBatch) -> Tensor:
        """Return the decoder's states (N, D), which predict the N target tokens of `batch` with teacher forcing."""
        memory = self.encode(batch.source, batch.source_layout)
        return self.decode(previous_tokens(batch.target, batch.target_layout), batch.target_layout, memory)

    def loss(self, batch: PairBatch) -> Loss:
        return self.output_loss(self(batch), batch.target)

    def with_fillers(self, batch: PairBatch) -> PairBatch:
        layouts = [batch.source_layout, batch.target_layout]
        source_layout, target_layout = pad_layouts_to_bucket(layouts, self.max_sequence_length)
        source = pad_rows(batch.source, len(source_layout.positions), PAD)
        target = pad_rows(batch.target, len(target_layout.positions), PAD)
        return replace(batch, source=source, source_layout=source_layout, target=target, target_layout=target_layout)

    # Evaluation

    def score_batch(self, batch: ScoringBatch) -> tuple[Tensor, int, list[TranslationOutput]]:
        hypotheses = self.find(self.encode(batch.source, batch.source_layout), self.eval_search)
        outputs = self._detokenize([source for source, _ in batch.pairs], hypotheses)
        return self.loss(batch).reported, len(batch.target), outputs

    def get_loss_signature(self) -> str:
        return f"pieces:{self.tokenizer.compute_digest()}"

    def _detokenize(self, sources: list[str], hypotheses: list[Hypothesis]) -> list[TranslationOutput]:
        """Return the text of each of `hypotheses`. The output for a blank one of `sources` is blank."""
        outputs = []
        for source, hypothesis in zip(sources, hypotheses, strict=True):
            if source.strip():
                outputs.append(TranslationOutput(self.tokenizer.decode(hypothesis.tokens), hypothesis.is_truncated))
            else:
                outputs.append(TranslationOutput("", is_truncated=False))
        return outputs

    # Inference

    def translate_lines(self, lines: list[str], search: BeamSearch) -> list[TranslationOutput]:
        return self._detokenize(lines, find_best_hypotheses(self, lines, search))

    def n_best(
        self,
        lines: Iterable[str],
        n: int = 1,
        *,
        beam: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        ensemble: Sequence[Any] = (),
    ) -> Iterator[list[Candidate]]:
        """Yield an n-best list of (text, score) for each of `lines` or, with `temperature` or `top_p`, `n` samples.

        `ensemble` lists further runs or tasks, whose probabilities are averaged with this task's.
        """
        if isinstance(lines, str):
            raise SeqlabError("`lines` is a string. Give a list of sentences, as in n_best(['A dog runs.'], 3).")
        search = configure_search(self.search, n, beam, temperature, top_p, seed)
        return generate_n_best(self._collect_ensemble(ensemble), lines, search, n)

    def score_pairs(self, pairs: Iterable[Sequence[str]], ensemble: Sequence[Any] = ()) -> Iterator[float]:
        """Yield for each of `pairs` the natural log-probability of its target, with the end token, given its source."""
        return compute_pair_log_probs(self._collect_ensemble(ensemble), pairs)

    def _collect_ensemble(self, members: Sequence[Any]) -> list["Translation"]:
        """Return this task and those of `members`, which are runs or tasks."""
        tasks = [self]
        for member_number, member in enumerate(members, start=2):
            task = getattr(member, "task", member)
            if not isinstance(task, Translation) or task.tokenizer.compute_digest() != self.tokenizer.compute_digest():
                raise SeqlabError(
                    "The runs of an ensemble must be translation networks with one vocabulary, "
                    f"but run {member_number} differs from the first."
                )
            tasks.append(task)
        return tasks

    def inspection_subject(self, data: Any, user_input: str | Path | None, index: int) -> Any:
        """Return the `InspectionExample` that `seqlab inspect` draws."""
        return create_inspection_example(self, data, user_input, index)

    # Settings

    @classmethod
    def select_class_for_model(cls, model: Model) -> type[Task]:
        return WordTranslation if isinstance(model, Lexicon) else cls

    @classmethod
    def check_search(cls, search: BeamSearch, data: Data) -> None:
        """Raise if the default length limit is below the length of many validation references.

        Any other `search.max_ratio` or `search.max_extra` is the user's choice.
        """
        if not isinstance(data, Parallel) or (search.max_ratio, search.max_extra) != _DEFAULT_LENGTH_LIMIT:
            return
        sources, references = data.eval_sequences["val"][:2]
        required_ratios = (references.lengths - search.max_extra) / sources.lengths
        too_long_count = int((required_ratios > search.max_ratio).sum())
        if too_long_count > _MAX_TRUNCATED_FRACTION * len(required_ratios):
            raise SeqlabError(
                f"{too_long_count:,} of {len(required_ratios):,} validation references have more tokens than the "
                f"length limit, search.max_ratio={search.max_ratio:g} times the source's plus "
                f"search.max_extra={search.max_extra}, so their outputs would be truncated. "
                f"Set search.max_ratio={math.ceil(required_ratios.max())}, which fits them all."
            )

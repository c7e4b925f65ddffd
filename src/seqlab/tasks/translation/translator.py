"""The base class of translation tasks: evaluation with BLEU and chrF, and the `translate` methods."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import ClassVar, NamedTuple

from torch import Tensor

from seqlab.data.base import Data, Split
from seqlab.data.text import MAX_LINE_BYTES, make_length_error
from seqlab.errors import SeqlabError
from seqlab.models.base import Architecture, Lexicon
from seqlab.search import BeamSearch
from seqlab.tasks.base import Metrics, Scores, Task
from seqlab.tasks.metrics import Mean
from seqlab.tasks.translation.data import Parallel, ScoringBatch
from seqlab.tasks.translation.metrics import CorpusScores, mark_missing_references
from seqlab.utils.console import console

CHUNK_LINES = 5_000  # Inference reads this many lines at a time, and sorts them into batches.


class TranslationOutput(NamedTuple):
    text: str
    is_truncated: bool


class Translator(Task):
    metrics: ClassVar[Metrics] = {"bleu": "higher", "chrf": "higher", "loss": "lower", "perplexity": "lower"}
    metric_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {
        "bleu": (0, 100),
        "chrf": (0, 100),
        "loss": (0, math.inf),
        "perplexity": (1, math.inf),
    }
    models = (Architecture, Lexicon)
    run_methods: ClassVar[tuple[str, ...]] = ("translate", "translate_stream")

    def __init__(self, search: BeamSearch) -> None:
        super().__init__()
        self.search = search

    @abstractmethod
    def translate_lines(self, lines: list[str], search: BeamSearch) -> list[TranslationOutput]:
        """Return one output for each of `lines`, in order. It is called within `evaluating`."""

    @abstractmethod
    def score_batch(self, batch: ScoringBatch) -> tuple[Tensor | float, int, list[TranslationOutput]]:
        """Return the summed loss of the references of `batch`, their token count, and the outputs of `eval_search`."""

    @abstractmethod
    def get_loss_signature(self) -> str:
        """Identify the tokenisation. Per-token losses are comparable only between runs with the same one."""

    # Evaluation

    def start_scoring(self, data: Data, split: Split) -> None:
        assert isinstance(data, Parallel)
        references = [mark_missing_references(targets) for _, *targets in data.examples[split]]
        reference_sets = list(zip(*references, strict=True))
        corpus_scores = CorpusScores(reference_sets, data.bleu_tokenizers[split], self.evaluates_all_batches)
        self.corpus_scores = corpus_scores.to(self.device)
        self.mean_loss = Mean().to(self.device)
        self.truncated_fraction = Mean().to(self.device)
        # A rank with no batch must still join the all-gather.
        self.corpus_scores.update([], [])
        self.mean_loss.update(0.0, 0)
        self.truncated_fraction.update(0.0, 0)
        # Validation during training only ranks checkpoints, so it uses greedy search, which is several times faster.
        self.eval_search = self.search.replace_beam(1) if self.trainer.state.fn == "fit" else self.search

    def score(self, batch: ScoringBatch) -> None:
        loss_sum, token_count, outputs = self.score_batch(batch)
        self.mean_loss.update(loss_sum, token_count)
        self.corpus_scores.update(batch.indices, [output.text for output in outputs])
        self.truncated_fraction.update(sum(output.is_truncated for output in outputs), len(outputs))

    def finish_scoring(self) -> Scores:
        corpus = self.corpus_scores.compute()
        hypotheses = corpus["hypotheses"]
        scores = Scores({}, len(hypotheses), hypotheses, references=corpus["references"][0])
        for name, result in corpus["results"].items():
            scores.metrics[name] = result.value
            scores.signatures[name] = result.signature
            if self.trainer.testing:
                scores.item_statistics[name] = result.item_statistics

        loss = self.mean_loss.compute()
        scores.metrics |= {"loss": float(loss), "perplexity": float(loss.exp())}
        scores.signatures |= dict.fromkeys(["loss", "perplexity"], self.get_loss_signature())

        truncated_count = round(float(self.truncated_fraction.compute()) * len(hypotheses))
        if truncated_count:
            scores.notes.append(describe_truncation(truncated_count, len(hypotheses)))
        if self.eval_search != self.search:
            scores.notes.append("Scored with greedy search.")
        return scores

    # Inference

    def predict_step(self, batch: ScoringBatch | None) -> list[str]:
        if batch is None:
            return []
        return self.translate([source for source, _ in batch.pairs])

    def translate(self, lines: Iterable[str], beam: int | None = None) -> list[str]:
        """Return one translation for each of `lines`, in order. `beam` overrides search.beam."""
        if isinstance(lines, str):
            raise SeqlabError("`lines` is a string. Give a list of sentences, as in translate(['A dog runs.']).")
        return list(self.translate_stream(lines, beam))

    def translate_stream(
        self, lines: Iterable[str], beam: int | None = None, one_by_one: bool = False
    ) -> Iterator[str]:
        """Like `translate`, in bounded memory. With `one_by_one`, yield each output before the next line is read."""
        search = self.search.replace_beam(beam)
        output_count = 0
        truncated_count = 0
        for chunk in batched(strip_input_lines(lines), 1 if one_by_one else CHUNK_LINES):
            with self.evaluating():
                outputs = self.translate_lines(list(chunk), search)
            for output in outputs:
                output_count += 1
                truncated_count += output.is_truncated
                yield output.text
        if truncated_count:
            console.print(f"Note: {describe_truncation(truncated_count, output_count)}")


def strip_input_lines(lines: Iterable[str]) -> Iterator[str]:
    for line_number, line in enumerate(lines, start=1):
        yield strip_input_line(line, line_number)


def strip_input_line(line: str, line_number: int) -> str:
    """Return `line` without surrounding whitespace. Raise if it then exceeds `MAX_LINE_BYTES`."""
    line = line.strip()
    if len(line.encode()) > MAX_LINE_BYTES:
        raise make_length_error(f"Line {line_number}")
    return line


def describe_truncation(truncated_count: int, output_count: int) -> str:
    return (
        f"{truncated_count:,} of {output_count:,} outputs were ended by the length limit "
        "(search.max_ratio, search.max_extra and search.max_length)."
    )

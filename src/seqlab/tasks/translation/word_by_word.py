"""Word-by-word translation with a lexical translation table, such as IBM Model 1."""

from seqlab.data.base import Data
from seqlab.models.base import Lexicon
from seqlab.search import BeamSearch
from seqlab.tasks.base import Loss
from seqlab.tasks.translation.data import Parallel, ScoringBatch
from seqlab.tasks.translation.translator import TranslationOutput, Translator


class WordTranslation(Translator):
    def __init__(self, model: Lexicon, search: BeamSearch) -> None:
        super().__init__(search)
        self.table = model.table()

    def loss(self, batch: ScoringBatch) -> Loss:
        raise TypeError("A Lexicon is fitted by `solve`, and takes no gradient updates.")

    def fit_closed_form(self, data: Data) -> None:
        assert isinstance(data, Parallel)
        self.table.solve(data.decode_training_batches())

    def translate_lines(self, lines: list[str], search: BeamSearch) -> list[TranslationOutput]:
        return [TranslationOutput(self.table.translate(line), is_truncated=False) for line in lines]

    def score_batch(self, batch: ScoringBatch) -> tuple[float, int, list[TranslationOutput]]:
        loss_sum, word_count = self.table.loss(batch.pairs)
        sources = [source for source, _ in batch.pairs]
        return loss_sum, word_count, self.translate_lines(sources, self.search)

    def get_loss_signature(self) -> str:
        return "words"

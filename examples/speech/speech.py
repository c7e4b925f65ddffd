"""Speech recognition with the architecture of Whisper: Radford et al. 2023.

Log-mel frames pass through two convolutions, of which the second has a stride of 2. Any of seqlab's encoder-decoder
models then encodes them, and seqlab's beam search generates the text.

Departures: the audio has 8,000 samples per second and 40 mel bands, in frames 20 ms apart; each band is centred on its
mean; a recording is not padded to 30 seconds; the decoder's positions are sinusoids; and there are no task tokens.
"""

from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.text import word_error_rate

from seqlab import SeqlabError
from seqlab.bounds import Rate
from seqlab.data.base import Data
from seqlab.data.tokenizer import PAD, StoredTokenizer, Tokenizer, previous_tokens
from seqlab.layers.convolution import Convolution
from seqlab.layers.embedding import TokenEmbedding
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Memory
from seqlab.search import BeamSearch
from seqlab.tasks.base import Loss, Metrics, Scores
from seqlab.tasks.metrics import Rows
from seqlab.tasks.tokens import EncoderDecoderTask

from digits import SpeechBatch, pack_sequences
from sound import MEL_BAND_COUNT, compute_log_mel, read_wav, split_utterances

# An example's evaluation row has its loss, token count, error count and word count, and then its predicted tokens.
STATISTIC_COUNT = 4


class Stem(nn.Module):
    """Two convolutions that map packed log-mel frames to half as many vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Convolution(MEL_BAND_COUNT, width, 3, causal=False)
        self.second = Convolution(width, width, 3, causal=False)

    def forward(self, frames: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        x = F.gelu(self.first(frames, layout))
        x = F.gelu(self.second(x, layout))
        return x[layout.positions % 2 == 0], Layout.of((layout.lengths + 1) // 2)  # A stride of 2.


class Recognition(EncoderDecoderTask):
    metrics: ClassVar[Metrics] = {"wer": "lower", "loss": "lower"}
    metric_ranges: ClassVar = {"wer": (0.0, float("inf")), "loss": (0.0, float("inf"))}
    run_methods = ("transcribe",)

    def __init__(
        self, model: Architecture, search: BeamSearch, tokenizer: StoredTokenizer, label_smoothing: Rate
    ) -> None:
        super().__init__()
        self.search = search
        self.tokenizer = Tokenizer.restore(tokenizer)
        self.label_smoothing = label_smoothing
        self.stem = Stem(model.width)
        self.encoder = model.encoder()
        self.decoder = model.decoder()
        self.embeddings = nn.ModuleList([TokenEmbedding(len(self.tokenizer), model.width)])

    def hidden_modules(self) -> list[nn.Module]:
        return [self.stem, *super().hidden_modules()]

    def encode(self, frames: Tensor, layout: Layout) -> Memory:
        return self.encoder(*self.stem(frames, layout))

    def forward(self, batch: SpeechBatch, memory: Memory) -> Tensor:
        """Return the decoder's states under teacher forcing."""
        return self.decode(previous_tokens(batch.tokens, batch.token_layout), batch.token_layout, memory)

    def loss(self, batch: SpeechBatch) -> Loss:
        memory = self.encode(batch.frames, batch.frame_layout)
        return self.output_loss(self(batch, memory), batch.tokens)

    def start_scoring(self, data: Data, split: str) -> None:
        self.rows = Rows(STATISTIC_COUNT + self.search.max_length, self.device)

    def score(self, batch: SpeechBatch) -> None:
        memory = self.encode(batch.frames, batch.frame_layout)
        logits = self(batch, memory) @ self.output_weight.T
        token_losses = F.cross_entropy(logits, batch.tokens, reduction="none")
        example_losses = batch.token_layout.pad(token_losses).sum(dim=1)

        search_rows = []
        for hypothesis, reference in zip(self.find(memory, self.search), batch.texts, strict=True):
            word_count = len(reference.split())
            error_rate = float(word_error_rate(self.tokenizer.decode(hypothesis.tokens), reference))
            padding = [PAD] * (self.search.max_length - len(hypothesis.tokens))
            search_rows.append([round(word_count * error_rate), word_count, *hypothesis.tokens, *padding])
        columns = [example_losses, batch.token_layout.lengths, torch.tensor(search_rows, device=self.device)]
        self.rows.update(batch.indices, torch.column_stack(columns))

    def finish_scoring(self) -> Scores:
        rows = self.rows.compute()["rows"]
        losses, token_counts, error_counts, word_counts = rows[:, :STATISTIC_COUNT].T
        predictions = [self.tokenizer.decode(tokens) for tokens in rows[:, STATISTIC_COUNT:].long().tolist()]
        scores = Scores.of_means({"wer": error_counts}, predictions, weights=word_counts)
        scores.metrics["loss"] = float(losses.sum() / token_counts.sum())
        return scores

    def transcribe(self, path: Path | str) -> str:
        """Transcribe the WAV file at `path`, one utterance at a time: the training strings are short, with no pause."""
        utterances = split_utterances(read_wav(Path(path)))
        if not utterances:
            raise SeqlabError(f"{path} contains no sound that is long enough to be a word.")
        frames, layout = pack_sequences([compute_log_mel(samples) for samples in utterances])
        with self.evaluating():
            memory = self.encode(frames.to(self.device), layout.to(self.device))
            hypotheses = self.find(memory, self.search)
        texts = []
        for hypothesis in hypotheses:
            text = self.tokenizer.decode(hypothesis.tokens)
            if text:
                texts.append(text)
        return " ".join(texts)

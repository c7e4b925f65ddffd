"""Strings of spoken digits, each concatenated from recordings of one speaker.

The recordings are the Free Spoken Digit Dataset's (Jackson et al.; CC BY-SA 4.0). One of its six speakers is held out
for validation, and another for the test.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from seqlab import SeqlabError
from seqlab.bounds import Count
from seqlab.data.base import SPLITS
from seqlab.data.stream import Batch, Indices
from seqlab.data.tensor_data import Examples, TensorData
from seqlab.data.tokenizer import Tokenizer
from seqlab.layout import Layout

from sound import HOP_LENGTH, MEL_BAND_COUNT, SAMPLE_RATE, compute_log_mel, read_wav

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass
class Recording:
    samples: Tensor
    digit: int


@dataclass
class SpeechBatch(Batch):
    frames: Tensor  # (N, MEL_BAND_COUNT)
    frame_layout: Layout
    tokens: Tensor
    token_layout: Layout
    texts: list[str]
    indices: Tensor


def pack_sequences(sequences: list[Tensor]) -> tuple[Tensor, Layout]:
    """Concatenate `sequences`, and return the result with its layout."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return torch.cat(sequences), Layout.of(lengths)


def generate_tones(rng: np.random.Generator) -> list[Recording]:
    """Return the recordings of a synthetic speaker, in which digit d is a sine wave of 300 × (d + 1) Hz."""
    recordings = []
    for index in range(50):
        digit = index % 10
        times = torch.arange(int(rng.uniform(0.1, 0.2) * SAMPLE_RATE)) / SAMPLE_RATE
        recordings.append(Recording(torch.sin(2 * math.pi * 300 * (1 + digit) * times), digit))
    return recordings


def compute_augmented_log_mel(samples: Tensor) -> Tensor:
    """Return log-mel frames with speed perturbation (Ko et al. 2015), noise and frequency masks (Park et al. 2019)."""
    stretch_factor = np.random.uniform(0.85, 1.15)
    samples = F.interpolate(samples[None, None], scale_factor=stretch_factor, mode="linear")[0, 0]
    noise_level = 10 ** np.random.uniform(-3.5, -1.5)
    frames = compute_log_mel(samples + noise_level * torch.randn_like(samples))
    for first_band in np.random.randint(MEL_BAND_COUNT, size=2):
        frames[:, first_band : first_band + np.random.randint(6)] = 0
    return frames


def build_digit_strings(recordings: list[Recording], max_digits: int, rng: np.random.Generator) -> Examples:
    """Partition `recordings` at random into (samples, digits) examples. Up to 0.1 s of silence follows each digit."""
    remaining = [recordings[index] for index in rng.permutation(len(recordings))]
    examples = []
    while remaining:
        digit_count = min(len(remaining), 1 + rng.integers(max_digits))
        segments = []
        digits = []
        for _ in range(digit_count):
            recording = remaining.pop()
            segments.append(F.pad(recording.samples, (0, rng.integers(SAMPLE_RATE // 10))))
            digits.append(recording.digit)
        examples.append((torch.cat(segments).half(), torch.tensor(digits)))
    return examples


@dataclass(kw_only=True, eq=False)
class SpokenDigits(TensorData):
    folder: str | None  # The data set's directory. None selects synthetic tones.
    val_speaker: str
    test_speaker: str
    most_digits: Count  # The maximum number of digits in a string.
    train_strings: Count

    unit = "tokens"
    metadata_keys = ("tokenizer",)
    path_settings = ("folder",)
    training_settings = (*TensorData.training_settings, "train_strings")

    @property
    def synthetic(self) -> bool:
        return self.folder is None

    def find_speaker_paths(self, split: str) -> dict[str, list[Path]]:
        """Return the WAV files of each speaker in `split`."""
        if self.val_speaker == self.test_speaker:
            raise SeqlabError(f"data.val_speaker and data.test_speaker are both {self.val_speaker}, but must differ.")
        speaker_paths: dict[str, list[Path]] = {}
        for path in sorted(Path(self.folder).glob("recordings/[0-9]_*_*.wav")):  # DIGIT_SPEAKER_INDEX.wav
            speaker = path.stem.split("_")[1]
            speaker_paths.setdefault(speaker, []).append(path)

        val_paths = speaker_paths.pop(self.val_speaker, [])
        test_paths = speaker_paths.pop(self.test_speaker, [])
        if not (val_paths and test_paths and speaker_paths):
            raise SeqlabError(
                f"data.folder={self.folder} must have recordings by {self.val_speaker}, {self.test_speaker} and at "
                "least one other speaker. "
                f"Run: git clone https://github.com/Jakobovski/free-spoken-digit-dataset {self.folder}"
            )
        if split == "val":
            return {self.val_speaker: val_paths}
        if split == "test":
            return {self.test_speaker: test_paths}
        return dict(sorted(speaker_paths.items()))

    def read_recordings(self, split: str) -> list[list[Recording]]:
        """Return one list of recordings for each speaker in `split`."""
        speaker_recordings = []
        for paths in self.find_speaker_paths(split).values():
            speaker_recordings.append([Recording(read_wav(path), digit=int(path.name[0])) for path in paths])
        return speaker_recordings

    def read(self, split: str) -> Examples:
        """Build the strings of `split`. Evaluation uses each recording once, and training uses it in several."""
        rng = np.random.default_rng(SPLITS.index(split))
        speaker_recordings = [generate_tones(rng)] if self.synthetic else self.read_recordings(split)
        min_example_count = self.train_strings if split == "train" else 1
        examples = []
        while len(examples) < min_example_count:
            for recordings in speaker_recordings:
                examples += build_digit_strings(recordings, self.most_digits, rng)
        return examples

    def load(self) -> None:
        super().load()
        self.tokenizer = Tokenizer.fit(DIGIT_WORDS, vocab_size=400)  # Enough for each word to be one token.
        self.train_speakers = []
        if not self.synthetic:
            self.train_speakers = list(self.find_speaker_paths("train"))

    def load_split(self, split: str, metadata: dict[str, Any], exported: Path | None) -> None:
        self.tokenizer = Tokenizer.restore(metadata["tokenizer"])
        self.train_speakers = metadata["heard"]
        speaker = getattr(self, f"{split}_speaker")
        if speaker in self.train_speakers:
            raise SeqlabError(
                f"data.{split}_speaker={speaker} is among the run's training speakers. Evaluate on a held-out speaker."
            )
        super().load_split(split, metadata, exported)

    def metadata(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.stored(), "heard": self.train_speakers}

    def lengths(self, split: str) -> NDArray[np.int32]:
        """Return each example's length in frames."""
        return super().lengths(split) // HOP_LENGTH

    def count_items(self, indices: Indices) -> int:
        """Count the target tokens in the training examples at `indices`."""
        return sum(map(len, self.tokenizer.encode(self.get_transcripts("train", indices))))

    def get_transcripts(self, split: str, indices: Indices) -> list[str]:
        transcripts = []
        for index in indices:
            _, digits = self.examples[split][index]
            transcripts.append(" ".join(DIGIT_WORDS[digit] for digit in digits.tolist()))
        return transcripts

    def gather(self, split: str, indices: Indices) -> SpeechBatch:
        compute_frames = compute_augmented_log_mel if split == "train" else compute_log_mel
        frame_sequences = []
        for index in indices:
            samples, _ = self.examples[split][index]
            frame_sequences.append(compute_frames(samples.float()))
        frames, frame_layout = pack_sequences(frame_sequences)
        texts = self.get_transcripts(split, indices)
        tokens, token_layout = pack_sequences([torch.tensor(ids) for ids in self.tokenizer.encode(texts)])
        return SpeechBatch(frames, frame_layout, tokens, token_layout, texts, torch.from_numpy(indices))

    def write_predictions(self, split: str, predictions: list[str], directory: Path) -> None:
        """Write SPLIT.tsv to `directory`, with a reference and a prediction on each line."""
        references = self.get_transcripts(split, np.arange(self.count(split)))
        lines = []
        for reference, prediction in zip(references, predictions, strict=True):
            lines.append(f"{reference}\t{prediction}\n")
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{split}.tsv").write_text("".join(lines), "utf-8")

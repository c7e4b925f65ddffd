"""Audio processing: reading WAV files, log-mel features and voice activity detection."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage, signal
from scipy.io import wavfile
from torch import Tensor

from seqlab import SeqlabError

SAMPLE_RATE = 8_000
WINDOW_LENGTH = 256
HOP_LENGTH = 160
MEL_BAND_COUNT = 40
MIN_SECONDS = WINDOW_LENGTH / SAMPLE_RATE
MAX_SECONDS = 60
MARGIN_FRAMES = 3  # Kept on each side of an utterance, whose start and end are quiet.


def read_wav(path: Path) -> Tensor:
    """Return (T,) mono samples at SAMPLE_RATE, normalised to a peak amplitude of 1."""
    try:
        sample_rate, samples = wavfile.read(path)
    except Exception as error:  # SciPy raises many exception types for a corrupt header.
        raise SeqlabError(f"Cannot read {path} as an uncompressed WAV file: {error}") from error
    seconds = len(samples) / max(sample_rate, 1)
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        raise SeqlabError(f"{path} lasts {seconds:.2f} seconds, but must last from {MIN_SECONDS} to {MAX_SECONDS}.")
    mono = samples.reshape(len(samples), -1).mean(axis=1, dtype=np.float64)
    mono = signal.resample_poly(mono - mono.mean(), SAMPLE_RATE, sample_rate)
    peak = np.abs(mono).max()
    if not peak > 0:  # Also true for NaN.
        raise SeqlabError(f"{path} is silent: its peak amplitude is {peak}.")
    return torch.from_numpy(mono / peak).float()


@cache
def build_mel_filters() -> Tensor:
    """Return (frequencies, MEL_BAND_COUNT) triangular filters, evenly spaced on the mel scale."""
    edges = 700 * (torch.linspace(0, math.log1p(SAMPLE_RATE / 2 / 700), MEL_BAND_COUNT + 2).exp() - 1)  # In Hz.
    frequencies = torch.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)[:, None]
    rising = (frequencies - edges[:-2]) / edges.diff()[:-1]
    falling = (edges[2:] - frequencies) / edges.diff()[1:]
    return torch.minimum(rising, falling).clamp(min=0)


def compute_log_mel(samples: Tensor) -> Tensor:
    """Convert (T,) `samples` to (frames, MEL_BAND_COUNT) log-mel features, with a mean of zero in each band."""
    window = torch.hann_window(WINDOW_LENGTH)
    spectrum = torch.stft(samples, WINDOW_LENGTH, HOP_LENGTH, window=window, return_complex=True)
    power = spectrum.real.square() + spectrum.imag.square()
    log_mel = (power.T @ build_mel_filters()).clamp(min=1e-10).log10()
    log_mel = log_mel.clamp(min=log_mel.max() - 5)  # A range of 50 dB: microphones differ most at low levels.
    return log_mel - log_mel.mean(dim=0)


def split_utterances(samples: Tensor) -> list[Tensor]:
    """Split `samples` at pauses. A segment with at most MARGIN_FRAMES active frames, such as a click, is dropped."""
    frame_rms = samples.unfold(0, HOP_LENGTH, HOP_LENGTH).square().mean(dim=1).sqrt().numpy()
    noise_floor = np.quantile(frame_rms, 0.1)
    is_active = frame_rms > np.clip(3 * noise_floor, frame_rms.max() / 50, frame_rms.max() / 8)
    segment_labels, _ = ndimage.label(ndimage.binary_dilation(is_active, iterations=MARGIN_FRAMES))
    utterances = []
    for (frames,) in ndimage.find_objects(segment_labels):
        if is_active[frames].sum() > MARGIN_FRAMES:
            utterances.append(samples[HOP_LENGTH * frames.start : HOP_LENGTH * frames.stop])
    return utterances

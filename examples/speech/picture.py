"""Plot a test string's log-mel frames, and each run's cross-attention over them: python picture.py RUN [RUN...]"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import seqlab
from seqlab.data.tokenizer import END, START
from seqlab.inspection.capture import capturing
from seqlab.layout import Layout

from sound import HOP_LENGTH, MEL_BAND_COUNT, SAMPLE_RATE

EXAMPLE_DIRECTORY = Path(__file__).parent


def plot_run(run_directory: Path, frame_axes: Axes, attention_axes: Axes) -> None:
    """Transcribe the first test string of five digits, and plot its frames and the decoder's attention."""
    run = seqlab.load(run_directory, code=EXAMPLE_DIRECTORY)
    task = run.task.cpu()
    task.data.load_split("test", task.metadata, run_directory / "data")
    digit_counts = [len(digits) for _, digits in task.data.examples["test"]]
    batch = task.data.gather("test", np.array([digit_counts.index(5)]))
    with task.evaluating():
        memory = task.encode(batch.frames, batch.frame_layout)
        (hypothesis,) = task.find(memory, task.search)
        tokens = [*hypothesis.tokens, END]
        with capturing(task) as captured:
            task.decode(torch.tensor([START, *hypothesis.tokens]), Layout.of(torch.tensor([len(tokens)])), memory)

    seconds = len(batch.frames) * HOP_LENGTH / SAMPLE_RATE
    frame_extent = (0, seconds, 0, MEL_BAND_COUNT)
    frame_axes.imshow(batch.frames.T, aspect="auto", origin="lower", extent=frame_extent, cmap="magma")
    frame_axes.set(title=f"said: {batch.texts[0]}", ylabel="mel band")
    attention_extent = (0, seconds, len(tokens) - 0.5, -0.5)
    attention_axes.imshow(captured.alignment, aspect="auto", extent=attention_extent, cmap="Blues")
    attention_axes.set_yticks(range(len(tokens)), task.tokenizer.spell(tokens))
    attention_axes.set_title(f"model={run.config['chosen']['model']}")


def main(run_directories: list[str]) -> None:
    row_count = 1 + len(run_directories)
    figure = Figure(figsize=(7, 1.5 * row_count), layout="constrained")
    frame_axes, *attention_panels = figure.subplots(row_count, sharex=True)
    for run_directory, attention_axes in zip(run_directories, attention_panels, strict=True):
        plot_run(Path(run_directory), frame_axes, attention_axes)
    attention_panels[-1].set_xlabel("seconds")
    figure.savefig(EXAMPLE_DIRECTORY / "outputs.png", dpi=110)


if __name__ == "__main__":
    main(sys.argv[1:])

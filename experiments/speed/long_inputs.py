"""Measure one forward and backward pass on the CPU, by attention type and length, and plot docs/long_inputs.png.

    .venv/bin/python experiments/speed/long_inputs.py

Each measurement runs in a new process, so that earlier ones do not affect its peak memory. Linux only.
"""

import ctypes
import itertools
import multiprocessing
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from measure import Measurements, read_status_megabytes
from torch import nn

from seqlab.fast.blocks import wrap_blocks
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment
from seqlab.layout import Layout
from seqlab.utils import hardware
from seqlab.utils.plotting import COLOURS, COLUMN_WIDTH, save_figure, use_figure_style

ATTENTION_TYPES = ("full", "window", "block", "linear")
MARKERS = ("o", "s", "^", "D")
LENGTHS = (256, 1024, 4096, 16384)
LENGTH_LABELS = [f"{length:,}" for length in LENGTHS]
WARM_UP_LENGTH = 130
MODEL_OVERRIDES = ["model.width=64", "model.ff_width=256", "model.heads=2", "model.layers=4"]
_M_MMAP_THRESHOLD = -3  # A parameter of glibc's mallopt.


@dataclass(frozen=True)
class Variant:
    attention: str
    activation_checkpointing: bool

    @property
    def label_suffix(self) -> str:
        return ", checkpointed" if self.activation_checkpointing else ""


Results = dict[Variant, list[Measurements]]  # One entry for each of LENGTHS.


def measure_pass_seconds(encoder: nn.Module, length: int, width: int) -> float:
    x = torch.randn(length, width, requires_grad=True)
    start = time.perf_counter()
    encoder(x, Layout.uniform(1, length, x.device)).states.sum().backward()
    return time.perf_counter() - start


def measure_variant(variant: Variant, length: int) -> Measurements:
    """Return the time of one pass over `length` positions, and the memory that it adds at its peak."""
    model = Experiment(compose([*MODEL_OVERRIDES, f"model.attention={variant.attention}"])).model
    encoder = model.encoder()
    wrap_blocks(encoder, compile=False, activation_checkpointing=variant.activation_checkpointing)

    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**14)  # A freed tensor's memory then returns to the OS at once.
    measure_pass_seconds(encoder, WARM_UP_LENGTH, model.width)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_megabytes = read_status_megabytes(os.getpid(), "VmRSS")
    first_seconds = measure_pass_seconds(encoder, length, model.width)
    added_megabytes = read_status_megabytes(os.getpid(), "VmHWM") - initial_megabytes

    hardware.disable_malloc_trim()
    repeat_count = 3 if first_seconds < 2 else 1
    seconds = min(measure_pass_seconds(encoder, length, model.width) for _ in range(repeat_count))
    return {"milliseconds": 1e3 * seconds, "megabytes": added_megabytes}


def plot_quantity(axes: Axes, results: Results, quantity: str) -> None:
    for variant, rows in results.items():
        style_index = ATTENTION_TYPES.index(variant.attention)
        axes.loglog(
            LENGTHS,
            [row[quantity] for row in rows],
            linestyle="--" if variant.activation_checkpointing else "-",
            label=variant.attention + variant.label_suffix,
            color=COLOURS[style_index],
            marker=MARKERS[style_index],
        )
    axes.set(xlabel="length", ylabel=quantity)
    axes.set_xticks(LENGTHS, LENGTH_LABELS)
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")


def plot_results(results: Results, path: Path) -> None:
    with use_figure_style():
        figure = Figure(figsize=(2 * COLUMN_WIDTH, 2.7), layout="constrained")
        time_axes, memory_axes = figure.subplots(1, 2)
        plot_quantity(time_axes, results, "milliseconds")
        plot_quantity(memory_axes, results, "megabytes")
        figure.legend(handles=memory_axes.lines, loc="outside lower center", ncols=4, handlelength=3)
        save_figure(figure, path)


def main() -> None:
    print(f"| ms, MB | {' | '.join(LENGTH_LABELS)} |")
    print("|---|" + "---:|" * len(LENGTHS))
    results = {}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for attention, activation_checkpointing in itertools.product(ATTENTION_TYPES, (False, True)):
            variant = Variant(attention, activation_checkpointing)
            results[variant] = []
            cells = [f"`{attention}`{variant.label_suffix}"]
            for length in LENGTHS:
                row = pool.apply(measure_variant, (variant, length))
                results[variant].append(row)
                cells.append(f"{row['milliseconds']:,.0f}, {row['megabytes']:,.0f}")
            print(f"| {' | '.join(cells)} |", flush=True)
    plot_results(results, Path(__file__).parents[2] / "docs/long_inputs.png")


if __name__ == "__main__":
    main()

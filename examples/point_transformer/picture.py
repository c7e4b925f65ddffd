"""Plot the first test point clouds with the classes that a run predicts: python picture.py RUN"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import seqlab

from common.pictures import format_fashion_prediction

EXAMPLE_DIRECTORY = Path(__file__).parent


def main(run_directory: Path) -> None:
    task = seqlab.load(run_directory, code=EXAMPLE_DIRECTORY).task
    task.data.load_split("test", task.metadata, run_directory / "data")
    batch = task.data.gather("test", np.arange(16))
    with task.evaluating():
        predictions = task.predict_step(batch.to(task.device))
    clouds = batch.layout.pad(batch.inputs)

    figure = Figure(figsize=(9.2, 2.7), layout="constrained")
    panels = figure.subplots(2, 8).flat
    for axes, cloud, prediction, label in zip(panels, clouds, predictions, batch.labels, strict=True):
        columns, rows, brightness = cloud.T
        axes.scatter(columns, -rows, s=4, c=brightness, vmin=-1, vmax=1)
        axes.set(xlim=(-3, 3), ylim=(-3, 3), xticks=[], yticks=[])
        axes.set_title(format_fashion_prediction(int(prediction), int(label)), fontsize=8)
    figure.savefig(EXAMPLE_DIRECTORY / "outputs.png", dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Plot the first test images with the classes that a run predicts: python picture.py RUN"""

import sys
from pathlib import Path

import numpy as np

import seqlab

from common.pictures import format_fashion_prediction, save_image_grid

EXAMPLE_DIRECTORY = Path(__file__).parent


def main(run_directory: Path) -> None:
    task = seqlab.load(run_directory, code=EXAMPLE_DIRECTORY).task
    task.data.load_split("test", task.metadata, run_directory / "data")
    indices = np.arange(24)
    batch = task.data.gather("test", indices)
    with task.evaluating():
        predictions = task.predict_step(batch.to(task.device))
    images = task.data.items["test"].inputs[indices]
    cells = []
    for image, prediction, label in zip(images, predictions, batch.labels, strict=True):
        cells.append((format_fashion_prediction(int(prediction), int(label)), image / 255))
    save_image_grid([cells[:8], cells[8:16], cells[16:]], EXAMPLE_DIRECTORY / "outputs.png", cell_inches=1.15)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

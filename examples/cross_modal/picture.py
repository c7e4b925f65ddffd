"""Plot crops of two test scenes, sharpened by a run: python picture.py RUN"""

import sys
from pathlib import Path

import numpy as np

import seqlab

from common.pictures import save_image_grid
from sharpening import MARGIN

EXAMPLE_DIRECTORY = Path(__file__).parent


def main(run_directory: Path) -> None:
    task = seqlab.load(run_directory, code=EXAMPLE_DIRECTORY).task
    task.data.load_split("test", task.metadata, run_directory / "data")
    rows = []
    for index in (0, 10):
        scene, _ = task.data.examples["test"][index]
        batch = task.data.gather("test", np.array([index]))
        degraded = batch.degraded[0]
        images = {
            "visible": scene[MARGIN:, MARGIN:, 1:] / 255,
            "its detail, as given": degraded[..., 1:],
            "thermal, enlarged": degraded[..., :1],
            "sharpened": task.restore_image(degraded),
            "true": batch.clean[0],
        }
        row = []
        for title, image in images.items():
            row.append((title, image[40:200, 160:320]))
        rows.append(row)
    save_image_grid(rows, EXAMPLE_DIRECTORY / "outputs.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

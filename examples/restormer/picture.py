"""Plot crops of two test images, denoised by a run: python picture.py RUN"""

import sys
from pathlib import Path

import numpy as np

import seqlab

from common.pictures import save_image_grid

EXAMPLE_DIRECTORY = Path(__file__).parent
CROP = np.s_[80:260, 80:260]


def main(run_directory: Path) -> None:
    task = seqlab.load(run_directory, code=EXAMPLE_DIRECTORY).task
    task.data.load_split("test", task.metadata, run_directory / "data")
    rows = []
    for index in (0, 10):
        batch = task.data.gather("test", np.array([index]))
        noisy = batch.degraded[0]
        clean = batch.clean[0]
        row = []
        for name, image in [("noisy", noisy), ("denoised", task.restore_image(noisy).clamp(0, 1))]:
            psnr = -10 * (image - clean).square().mean().log10()
            row.append((f"{name}, {psnr:.2f} dB", image[CROP]))
        row.append(("clean", clean[CROP]))
        rows.append(row)
    save_image_grid(rows, EXAMPLE_DIRECTORY / "outputs.png", cell_inches=2.2)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

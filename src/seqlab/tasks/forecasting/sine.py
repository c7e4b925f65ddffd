"""The built-in synthetic series: 3 sin(0.05 t) + 0.1 t, plus noise."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqlab.bounds import NonNegative, Whole
from seqlab.data.work_cache import get_or_build_cache_entry
from seqlab.tasks.forecasting.csv_series import CsvSeries
from seqlab.utils.files import compute_sha256, write_text


@dataclass(kw_only=True, eq=False)
class Sine(CsvSeries):
    noise: NonNegative
    seed: Whole

    synthetic = True

    def get_path(self) -> Path:
        if self.path is not None:
            return super().get_path()
        cache_key = [self.noise, self.seed, compute_sha256(Path(__file__))]
        return get_or_build_cache_entry("sine", cache_key, self._write_series) / "sine.csv"

    def _write_series(self, directory: Path) -> None:
        times = np.arange(20_000) / 10
        # NumPy guarantees that the stream of this legacy generator never changes.
        noise = np.random.RandomState(self.seed).normal(0, self.noise, len(times))
        values = 3 * np.sin(0.05 * times) + 0.1 * times + noise
        rows = (f"{time:.1f},{value:.6f}\n" for time, value in zip(times, values, strict=True))
        write_text(directory / "sine.csv", "t,value\n" + "".join(rows))

    def unused_settings(self) -> list[str]:
        unused = super().unused_settings()
        if self.path:
            unused += ["noise", "seed"]
        return unused

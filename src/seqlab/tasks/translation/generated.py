"""The base class of synthetic translation data, which a method generates."""

from abc import abstractmethod
from functools import cached_property
from itertools import chain
from pathlib import Path

from seqlab.data.base import SPLITS
from seqlab.data.work_cache import get_or_build_cache_entry
from seqlab.errors import SeqlabError
from seqlab.tasks.translation.data import Parallel
from seqlab.utils.files import write_text
from seqlab.utils.provenance.source import compute_class_hashes

Pairs = dict[str, list[tuple[str, str]]]  # By split.


class Generated(Parallel):
    """Synthetic parallel data. It is written to cached files, which are read, audited and checksummed like a user's."""

    synthetic = True

    @abstractmethod
    def generate(self) -> Pairs:
        """Return the (source, target) pairs of "train", "val" and "test". It must be deterministic."""

    def get_cache_key(self) -> object:
        """Return the generated text. Override this to return the settings that determine it, to generate it only once."""
        return self._pairs

    def get_preset_files(self, split: str) -> list[Path]:
        return [self._cache_directory / f"{split}.{side}" for side in self.side_names]

    @cached_property
    def _pairs(self) -> Pairs:
        pairs = self.generate()
        for split in SPLITS:
            if not pairs.get(split) or any("\n" in text for text in chain.from_iterable(pairs[split])):
                raise SeqlabError(
                    f"{type(self).__name__}.generate must return at least one pair for {split!r}, with no line feed."
                )
        return pairs

    @cached_property
    def _cache_directory(self) -> Path:
        key = [repr(type(self)), compute_class_hashes(type(self)), self.get_cache_key()]
        return get_or_build_cache_entry("generated", key, self._write_pairs)

    def _write_pairs(self, directory: Path) -> None:
        for split in SPLITS:
            for index, side in enumerate(self.side_names):
                write_text(directory / f"{split}.{side}", "".join(f"{pair[index]}\n" for pair in self._pairs[split]))

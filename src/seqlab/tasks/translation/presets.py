"""Public translation corpora. docs/translation.md gives their credits and licences."""

from dataclasses import dataclass
from pathlib import Path

from seqlab.data.downloads import CHECKSUMS, fetch_file
from seqlab.errors import SeqlabError
from seqlab.tasks.translation.data import Parallel


@dataclass(kw_only=True, eq=False)
class Downloaded(Parallel):
    """A corpus with one file for each split and language, which is downloaded from `base_url` on first use."""

    base_url: str
    pattern: str  # A file's path within the download cache, with the placeholders {split} and {lang}.
    val_set: str
    test_set: str

    def __post_init__(self) -> None:
        super().__post_init__()
        languages = self._list_wildcard_values(split="train", language="*")
        self._check_setting("src_lang", languages)
        self._check_setting("tgt_lang", languages)
        if self.src_lang == self.tgt_lang:
            raise SeqlabError(
                f"data.src_lang and data.tgt_lang are both {self.src_lang}. Set both to reverse the direction."
            )
        set_names = self._list_wildcard_values(split="*", language=str(self.src_lang))
        set_names.remove("train")
        self._check_setting("val_set", set_names)
        self._check_setting("test_set", set_names)

    def _check_setting(self, setting: str, valid_values: list[str]) -> None:
        value = getattr(self, setting)
        if value not in valid_values:
            raise SeqlabError(f"data.{setting} must be one of {', '.join(valid_values)} for this corpus, not {value}.")

    def _format_file_name(self, split: str, language: str) -> str:
        return self.pattern.replace("{split}", split).replace("{lang}", language)

    def _list_wildcard_values(self, split: str, language: str) -> list[str]:
        """Return the values of `split` or `language`, whichever is "*", that give a file with a known checksum."""
        prefix, _, suffix = self._format_file_name(split, language).partition("*")
        values = []
        for name in CHECKSUMS:
            if name.startswith(prefix) and name.endswith(suffix):
                values.append(name.removeprefix(prefix).removesuffix(suffix))
        return values

    def get_preset_files(self, split: str) -> list[Path]:
        return [self._fetch_side(split, self.src_lang), self._fetch_side(split, self.tgt_lang)]

    def get_source_file(self, split: str) -> Path:
        return self._fetch_side(split, self.src_lang)

    def _fetch_side(self, split: str, language: str | None) -> Path:
        set_names = {"train": "train", "val": self.val_set, "test": self.test_set}
        return fetch_file(self._format_file_name(set_names[split], str(language)), self.base_url)

    def unused_settings(self) -> list[str]:
        unused = super().unused_settings()
        if self.val:
            unused.append("val_set")
        if self.test:
            unused.append("test_set")
        return unused

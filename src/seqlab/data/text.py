"""Read lines from users' files, which may be gzipped."""

__lazy_modules__ = ["bs4"]

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from bs4 import UnicodeDammit

from seqlab.errors import SeqlabError

MAX_LINE_BYTES = 32_768  # Of a sentence.
MAX_ROW_BYTES = 2**24  # Of a table's row, or of a text to classify.
_MAX_CHARACTER_BYTES = 4  # In UTF-8.
# An undecodable byte becomes a surrogate. UTF-16 without a byte order mark decodes as UTF-8, but with NULs.
_DECODING_ERROR = re.compile("[\0\udc80-\udcff]")
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252."
# The first tag of a corpus in the formats of WMT, IWSLT, TMX or XLIFF.
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|(src|ref|tst)set|mteval|dataset|tmx|xliff|doc|seg|url)[\s>]", re.IGNORECASE)


def decode_lines(
    file: Any, name: object, encoding: str | None = None, limit: int = MAX_LINE_BYTES, newline: str = "\n"
) -> Iterator[str]:
    """Yield the lines of the binary `file` without line endings or byte order marks. `name` identifies it in errors.

    A line may have `limit` bytes. `newline` is that of `open`: by default only a line feed ends a line, whereas
    `str.splitlines` would also split at a lone CR or U+2028.
    """
    max_unchecked_length = limit // _MAX_CHARACTER_BYTES
    try:
        text = io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape", newline)
        read_line = partial(text.readline, limit + len("\ufeff\r\n"))
        for line_number, line in enumerate(iter(read_line, ""), start=1):
            if ("\0" in line or not line.isascii()) and _DECODING_ERROR.search(line):
                cause = "a NUL character" if "\0" in line else "an invalid byte"
                raise SeqlabError(
                    f"{name}, line {line_number}, is not {encoding or 'UTF-8'} text: it has {cause}. {_ENCODING_ADVICE}"
                )
            if line_number == 1 and not line.endswith("\n") and "\r" in line.strip():
                raise SeqlabError(f"{name} ends its lines with CR alone. Save it with LF or CRLF line endings.")
            line = line.removesuffix("\n").removesuffix("\r").removeprefix("\ufeff")
            if len(line) > max_unchecked_length and len(line.encode()) > limit:
                raise make_length_error(f"{name}, line {line_number},", limit)
            yield line
    except (UnicodeError, LookupError) as error:
        raise SeqlabError(f"Cannot read {name} as {encoding}: {error}. {_ENCODING_ADVICE}") from error


def exceeds_line_limit(text: str) -> bool:
    """Return whether `text` has more than `MAX_LINE_BYTES` in UTF-8. A short text is not encoded."""
    return _MAX_CHARACTER_BYTES * len(text) > MAX_LINE_BYTES and len(text.encode()) > MAX_LINE_BYTES


def make_length_error(subject: str, limit: int = MAX_LINE_BYTES) -> SeqlabError:
    return SeqlabError(f"{subject} is longer than the limit of {limit:,} bytes. Put one sentence or row on each line.")


@contextmanager
def open_input(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open the plain or gzipped file at `path` in binary mode, and convert read errors to `SeqlabError`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise SeqlabError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_lines(
    path: Path, encoding: str | None = None, limit: int = MAX_LINE_BYTES, newline: str = "\n"
) -> Iterator[str]:
    """Yield the lines of the file at `path`. The other parameters are those of `decode_lines`."""
    with open_input(path) as file:
        yield from decode_lines(file, path, encoding, limit, newline)


def check_no_markup(path: Path, encoding: str | None) -> None:
    """Raise an error if the file at `path` is an SGML or XML document, whose tags would be read as sentences."""
    for line_number, line in enumerate(read_lines(path, encoding, MAX_ROW_BYTES), start=1):
        if _MARKUP.match(line):
            raise SeqlabError(
                f"{path}, line {line_number}, is SGML or XML markup: {line.strip()[:40]!r}. Convert the file to plain "
                "text with one sentence on each line, such as the content of each <seg> element."
            )
        if line.strip():
            return


def detect_encoding(path: Path) -> str:
    """Return the encoding of the file at `path`: that of its byte order mark, or else UTF-8, or else Windows-1252."""
    with open_input(path) as file:
        encoding = UnicodeDammit(file.read(), user_encodings=["utf-8", "cp1252"]).original_encoding
    if encoding not in ("utf-8", "utf-16le", "utf-16be", "cp1252"):
        raise SeqlabError(f"{path} is not in UTF-8, UTF-16 or Windows-1252. Set data.encoding, such as cp1250.")
    return encoding

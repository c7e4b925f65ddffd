"""The style of every figure: legible at the column width of a paper, and for colour-blind readers."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from seqlab.utils.files import open_atomic

COLUMN_WIDTH = 3.3  # Inches.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000")  # The Okabe-Ito palette.
_RC_PARAMS: Any = {
    "date.converter": "concise",
    "font.size": 7.5,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts.
    "text.parse_math": False,  # A dollar sign in a label must not start a formula.
}


@contextmanager
def use_figure_style(font_families: Sequence[str] = ("sans-serif",)) -> Iterator[None]:
    """Apply the figure style with `font_families`, and suppress matplotlib's warnings about missing glyphs."""
    with matplotlib.rc_context(_RC_PARAMS | {"font.family": list(font_families)}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def find_fonts(text: str) -> tuple[list[str], str]:
    """Return installed font families that together cover `text`, and the characters that no installed font has."""
    font_families: list[str] = []
    missing_characters = set(text)
    for path in _iterate_font_paths():
        with suppress(RuntimeError, OSError):  # Some fonts, such as bitmap fonts, cannot be scaled.
            font = font_manager.get_font(path)
            covered_characters = {character for character in missing_characters if font.get_char_index(ord(character))}
            if covered_characters or not font_families:
                font_manager.fontManager.addfont(path)
                font_families.append(font.family_name)
                missing_characters -= covered_characters
        if not missing_characters:
            break
    return font_families, "".join(sorted(missing_characters))


def _iterate_font_paths() -> Iterator[str]:
    """Yield matplotlib's default font, and then the system fonts, with regular sans-serif fonts first."""
    yield font_manager.findfont("DejaVu Sans")
    # Scan the system, because matplotlib's font cache lacks the fonts that were installed after it was built.
    system_paths = font_manager.findSystemFonts()
    yield from sorted(system_paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path))


def encode_png_data_url(png_path: Path) -> str:
    """Encode the file at `png_path` as a data URL, so that an HTML page needs no other file."""
    return "data:image/png;base64," + base64.b64encode(png_path.read_bytes()).decode()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` atomically, in the format of its suffix, and freeze the figure's layout."""
    file_format = path.suffix.removeprefix(".").lower()
    metadata = None
    if file_format == "pdf":
        metadata = {"CreationDate": None}  # Without a timestamp, equal figures give identical files.
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=220, metadata=metadata)
    figure.set_layout_engine("none")  # Computing the layout is the slow part, and later saves can reuse it.
    with open_atomic(path) as file:
        file.write(buffer.getvalue())

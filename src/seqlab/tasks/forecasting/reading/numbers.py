"""Parse numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "missing", "-", "--", "–", "—", "?", ".", ".."]
)
_CURRENCIES = frozenset("$€£¥₹")
_NO_UNIT = "plain numbers"
_ANY_UNIT = ""  # Of zero and of a missing value.
_ERROR_CELL = re.compile(r"#(n/a|div/0!|value!|ref!|num!|name\?|null!|nv|wert!)|[+-]?(inf|infinity)")
_NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[+-])?(?P<currency>[$€£¥₹]?) ?(?P<late_sign>-)?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ’]*\d)?[.,]?)(?P<exponent>e[+-]?\d+)?"
    r"(?P<trailing_sign>-)? ?(?P<unit>(?:[^\W\d]|[%°$€£¥₹])[^\s\d()]{0,7}[23]?)?(?(open)\))",
    re.IGNORECASE,
)
# For each decimal mark, this matches the integer part, which may be grouped, and an optional fraction.
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{other}' ’]\d{{2,3}})*[{other}' ’]\d{{3}})(?:[{mark}](\d*))?")
    for mark, other in [(".", ","), (",", ".")]
}


def normalize_cell(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip()


def is_missing(cell: str) -> bool:
    folded = normalize_cell(cell).casefold()
    return folded in _MISSING_MARKERS or bool(_ERROR_CELL.fullmatch(folded))


def get_valid_marks(cell: str) -> set[str]:
    """Return the decimal marks under which `cell` is a number. 12 and 1,234 have both, and text has none."""
    match = _NUMBER.fullmatch(normalize_cell(cell))
    return {mark for mark, digits in _DIGITS.items() if match and digits.fullmatch(match["digits"])}


def parse_numbers(
    chunks: Iterable[Sequence[str]], decimal_mark: str, missing: frozenset[str]
) -> tuple[NDArray[np.float64], dict[str | None, int]]:
    """Return the values of a column's `chunks` of cells, and the first row in which each unit occurs.

    A missing value is NaN. So is a cell that is not a number, whose unit is None.
    """
    parts = []
    first_rows: dict[str | None, int] = {}
    start = 0
    for cells in chunks:
        values = _parse_bare_numbers(cells, decimal_mark, missing)
        if values is None:
            values = np.empty(len(cells))
            for index, cell in enumerate(cells):
                values[index], unit = _parse_cell(cell, decimal_mark, missing)
                if unit != _ANY_UNIT:
                    first_rows.setdefault(unit, start + index)
        elif _NO_UNIT not in first_rows:
            is_nonzero = np.abs(values) > 0
            if is_nonzero.any():
                first_rows[_NO_UNIT] = start + int(is_nonzero.argmax())
        parts.append(values)
        start += len(cells)
    column = np.concatenate(parts)
    codes = [float(marker) for marker in missing if re.fullmatch(r"-?\d+(\.\d+)?", marker)]
    column[np.isinf(column) | np.isin(column, codes)] = np.nan  # The code -999 also matches -999.0.
    return column, first_rows


def are_units_compatible(unit: str | None, other_unit: str | None) -> bool:
    """A currency symbol does not scale its number, so it may be absent from some cells."""
    return _NO_UNIT in (unit, other_unit) and not _CURRENCIES.isdisjoint([unit, other_unit])


def _parse_bare_numbers(cells: Sequence[str], decimal_mark: str, missing: frozenset[str]) -> NDArray[np.float64] | None:
    """The fast path. Return None if a cell has a unit, a thousands separator or text."""
    if not missing.isdisjoint(cells):
        cells = ["nan" if cell in missing else cell for cell in cells]
    if decimal_mark == ",":
        joined = "\0".join(cells)
        if "." in joined:
            return None
        cells = joined.replace(",", ".").split("\0")
    with suppress(ValueError):
        return np.fromiter(map(float, cells), np.float64, len(cells))
    return None


def _parse_cell(cell: str, decimal_mark: str, missing: frozenset[str]) -> tuple[float, str | None]:
    """Return the value and the unit of `cell`."""
    text = normalize_cell(cell)
    match = _NUMBER.fullmatch(text)
    digits = match and _DIGITS[decimal_mark].fullmatch(match["digits"])
    if text in missing or (not digits and is_missing(text)):
        return np.nan, _ANY_UNIT
    if not (match and digits):
        return np.nan, None
    integer_part = re.sub(r"\D", "", digits[1])
    value = float(f"{integer_part or 0}.{digits[2] or 0}{match['exponent'] or ''}")
    if match["open"] or "-" in match.group("sign", "late_sign", "trailing_sign"):
        value = -value
    if value == 0:
        return value, _ANY_UNIT
    return value, match["currency"] + (match["unit"] or "") or _NO_UNIT

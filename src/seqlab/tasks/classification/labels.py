"""Find the text and label columns of a table, and detect labels that are not classes."""

import re
from collections import Counter
from pathlib import Path

from seqlab.data.table import (
    TEXT_NAMES,
    Table,
    TableSettings,
    find_columns,
    get_base_name,
    has_other_candidate_column,
    open_table,
)
from seqlab.errors import SeqlabError

_LABEL_NAMES = ("gold_label", "label", "class", "category", "sentiment", "target", "topic", "intent", "labels")
_PAIR_NAMES = (("premise", "hypothesis"), ("question", "sentence"), ("question", "passage"), ("question", "answer"))
_NULL_LABELS = ("n/a", "#n/a", "nan", "null")
_DASHES = ("-", "--", "–", "—")


def open_labelled_table(path: Path, settings: TableSettings) -> tuple[Table, list[int]]:
    """Return the table at `path`, and the column indices of its one or two texts and then of its label."""
    table = open_table(path, settings, lambda cells, _: _find_named_columns(cells))
    if settings.columns:
        return table, [table.get_column_index(column, "data.columns") for column in settings.columns]
    indices = _find_named_columns(table.names)
    label_names = [table.names[index] for index in find_columns(table.names, _LABEL_NAMES) if index in indices]
    if len(label_names) > 1:
        raise SeqlabError(
            f"{path} has several columns or a list of labels ({', '.join(label_names)}), which is not supported. "
            "Choose one, as in data.columns=[text,label]."
        )
    if len(indices) not in (2, 3) or (settings.validate and _is_ambiguous(table.names, indices)):
        raise table.make_columns_error("the text and the label", "[review,stars]")
    return table, indices


def _find_named_columns(names: list[str]) -> list[int]:
    """Return the indices in `names` of the one or two texts and then of the label, or [] if either is absent."""
    text_indices = find_columns(names, [*TEXT_NAMES, "question"])
    for first_name, second_name in _PAIR_NAMES:
        first_indices = find_columns(names, [first_name])
        second_indices = find_columns(names, [second_name])
        if first_indices and second_indices:
            text_indices = first_indices + second_indices
            break
    label_indices = find_columns(names, _LABEL_NAMES)
    if not text_indices or not label_indices:
        return []
    for index in label_indices:
        if names[index].strip().casefold() in _LABEL_NAMES:  # `label` is preferred to `label_text` and `label_2`.
            return [*text_indices, index]
    return text_indices + label_indices


def _is_ambiguous(names: list[str], indices: list[int]) -> bool:
    """Return whether another of the columns `names` could be the text or the label that `indices` select."""
    text_index, label_index = indices[0], indices[-1]
    is_text_certain = len(indices) == 3 or get_base_name(names[text_index]) == "text"
    if not is_text_certain and has_other_candidate_column(names, text_index, TEXT_NAMES):
        return True
    is_label_certain = get_base_name(names[label_index]).endswith("label")
    return not is_label_certain and has_other_candidate_column(names, label_index, _LABEL_NAMES)


def find_format_1_columns(names: list[str]) -> list[str]:
    """Return those of the columns `names` that a run of format 1 read: one text and one label, by their exact names."""
    folded_names = set(map(str.casefold, names))
    columns = []
    for candidates in (TEXT_NAMES, _LABEL_NAMES[1:]):
        for candidate in candidates:
            if candidate in folded_names:
                columns.append(candidate)
                break
    return columns


def normalize_label_cell(cell: str) -> str:
    """Return the label in `cell`, or "" if it is a null marker such as N/A."""
    if cell.casefold() in _NULL_LABELS:
        return ""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", cell)  # pandas writes 1 as 1.0 in a column with missing values.


def find_missing_code(labels: set[str]) -> str | None:
    """Return the one of `labels` that may mean "no label", such as -1 beside 0, 1 and 2."""
    negative_labels = [label for label in labels if re.fullmatch(r"-\d+", label)]
    magnitudes = {label.lstrip("+-") for label in labels}
    if len(negative_labels) == 1 and len(magnitudes) > 1:  # -1 and 1 alone are two classes.
        return negative_labels[0]
    codes = ["NA", "?"]
    if "+" not in labels:
        codes += _DASHES
    return next(filter(labels.__contains__, codes), None)


def check_single_labels(labels: set[str], file_name: str) -> None:
    """Raise an error if one of `labels` joins others, as `a;b`, `a,b` and `['a', 'b']` do."""
    part_counts: Counter[str] = Counter()
    for label in labels:
        part_counts.update(_split_joined_label(label))
    for label in sorted(labels):
        parts = _split_joined_label(label)
        is_joined = len(parts) > 1 and max(map(part_counts.__getitem__, parts)) > 1
        elements = {element.strip(" []'\"") for element in label.split(",")}
        is_list = "," in label and (label.startswith("[") or elements <= labels)
        if is_joined or is_list:
            raise SeqlabError(
                f"{file_name} has the label {label!r}. Several labels for one text are not supported. "
                "If it is one class, rename it."
            )


def _split_joined_label(label: str) -> list[str]:
    return list(map(str.strip, re.split("[;|]", label)))

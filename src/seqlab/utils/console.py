"""Console output. Progress and notes go to standard error, so that standard output contains only results."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

# Markup and emoji are disabled, so that brackets and colons in a user's text are printed literally.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_note_collectors: list[list[str]] = []


def report_note(note: str) -> None:
    """Print `note`, and add it to the innermost `collect_notes` list, from which it reaches the run's result."""
    if _note_collectors:
        if note in _note_collectors[-1]:
            return
        _note_collectors[-1].append(note)
    console.print(f"Note: {note}")


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Yield a list that receives each distinct note that is passed to `report_note` inside the context."""
    notes: list[str] = []
    _note_collectors.append(notes)
    try:
        yield notes
    finally:
        _note_collectors.pop()


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character of `text`, which could control a terminal or split a row, by a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def make_stdout_console() -> Console:
    """Return a console for results. If standard output is a file or a pipe, tables are not wrapped."""
    stdout_console = Console(markup=False, emoji=False, highlight=False)
    if not stdout_console.is_terminal:
        stdout_console.width = 10_000
    return stdout_console

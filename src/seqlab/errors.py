"""The exceptions for errors in a user's input."""

import difflib
from collections.abc import Iterable


class SeqlabError(Exception):
    """An error whose message names a cause and a remedy. The CLI prints it without a traceback, with exit status 2."""


class UnknownSettingError(SeqlabError):
    """A setting that does not exist: a typo in a command, or a missing migration for a stored run."""


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the one of `valid_names` closest to `unknown_name`, or with all if none is close."""
    choices = sorted(valid_names)
    matches = difflib.get_close_matches(unknown_name, choices, n=1, cutoff=0.75)
    if matches:
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(choices)}."

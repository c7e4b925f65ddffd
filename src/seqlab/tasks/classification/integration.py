"""The command `seqlab classify`. Every command loads this module, so it imports nothing slow."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from seqlab.harness.commands import CodeDirectoryOption, RunPath, load_run_for_inference, read_input_lines, write_lines


def classify(
    run: RunPath,
    input: Annotated[
        Path | None, typer.Option(help="A text or an image's path on each line. Default: standard input.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Default: standard output.")] = None,
    code: CodeDirectoryOption = None,
) -> None:
    """Classify texts or images: one class out for each line in."""
    lines = read_input_lines(input, output, are_sentences=False)
    is_interactive = input is None and sys.stdin.isatty()
    classes = load_run_for_inference(run, code).classify_stream(lines, one_by_one=is_interactive)
    write_lines(classes, output)


COMMANDS = [classify]

"""Argument types and input and output helpers that `cli.py` and the tasks' commands share."""

__lazy_modules__ = ["seqlab.data.text", "seqlab.harness.run.trained"]

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from seqlab.data.text import MAX_LINE_BYTES, MAX_ROW_BYTES, decode_lines, read_lines
from seqlab.harness.run.trained import Run
from seqlab.utils.files import check_output_is_not_input, open_output

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, in Hydra's syntax.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
CodeDirectoryOption = Annotated[
    Path | None, typer.Option(help="A directory of your own modules that the run may import.")
]


def load_run_for_inference(run_directory: Path, code_directory: Path | None) -> "Run":
    """Open a run like `seqlab.load`, with Lightning's own imports lazy (PEP 810), since inference needs no Trainer."""
    if sys.version_info < (3, 15):  # GPU images have Python 3.12.
        return Run(run_directory, code_directory)
    previous_mode = sys.get_lazy_imports()
    sys.set_lazy_imports_filter(_is_lazy_import)
    sys.set_lazy_imports("all")
    try:
        return Run(run_directory, code_directory)
    finally:
        sys.set_lazy_imports(previous_mode)
        sys.set_lazy_imports_filter(None)


def _is_lazy_import(importer: str | None, module_name: str, fromlist: object) -> bool:
    """Defer Lightning's and TorchMetrics' imports, and those that the importer lists in `__lazy_modules__`."""
    if str(importer).startswith(("lightning", "torchmetrics")):
        return True
    namespace = getattr(sys.modules.get(str(importer)), "__dict__", {})
    return module_name in namespace.get("__lazy_modules__", ())


def read_input_lines(input_path: Path | None, output_path: Path | None, are_sentences: bool = True) -> Iterator[str]:
    """Return the lines of `input_path` or of standard input, after checking that `output_path` is another file.

    `are_sentences` selects the byte limit of a sentence, which is lower than that of a table row.
    """
    check_output_is_not_input(input_path, output_path)
    max_bytes = MAX_LINE_BYTES if are_sentences else MAX_ROW_BYTES
    if input_path is None:
        return decode_lines(sys.stdin.buffer, "Standard input", None, max_bytes)
    return read_lines(input_path, None, max_bytes)


def write_lines(lines: Iterable[str], output_path: Path | None) -> None:
    """Write `lines` to `output_path` or to standard output, and flush each one so that a pipe receives it at once."""
    with open_output(output_path) as file:
        for line in lines:
            file.write(f"{line}\n".encode())
            file.flush()

"""The `seqlab` command. Results go to standard output, and progress to standard error."""

__lazy_modules__ = [
    "seqlab.harness.processes",
    "seqlab.harness.report.report",
    "seqlab.harness.report.upload",
    "seqlab.harness.study.runner",
    "seqlab.harness.study.spec",
]

import atexit
import gc
import importlib.util
import io
import json
import os
import sys
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

import seqlab
from seqlab.errors import SeqlabError
from seqlab.harness.commands import CodeDirectoryOption, Overrides, RunPath
from seqlab.harness.processes import start_fork_server
from seqlab.harness.report.report import write_report
from seqlab.harness.report.upload import write_and_log_report
from seqlab.harness.study.runner import print_plan, run_study
from seqlab.harness.study.spec import read_spec

app = typer.Typer(
    help="Reproducible ablations in sequence transduction.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class StaleChoice(StrEnum):
    refuse = "refuse"
    keep = "keep"
    rerun = "rerun"


class SplitChoice(StrEnum):
    val = "val"
    test = "test"


CodeOverrideOption = Annotated[Path | None, typer.Option("--code", help="The same as code=DIR.")]
StaleOption = Annotated[
    StaleChoice,
    typer.Option(help="If a run's code or data has changed: raise an error, keep the run, or archive it and rerun."),
]


@app.command()
def train(
    overrides: Overrides = None, code: CodeOverrideOption = None, stale: StaleOption = StaleChoice.refuse
) -> None:
    """Train, select a checkpoint on validation, and test once. The same command again resumes."""
    run = seqlab.train(_add_code_override(overrides, code), stale.value)
    _print_result({"run": str(run.path), **run.result})


@app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A study under experiments/, or a study file.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The study directory. Default: runs/NAME.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at a time. Default: 1, or all on Slurm.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and start none.")] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the runs as a Slurm job array.")] = False,
    stale: StaleOption = StaleChoice.refuse,
) -> None:
    """Train a study's missing runs, then write its report. The exit status is 1 if a run failed."""
    spec = read_spec(name, overrides or [])
    output_directory = out or Path("runs", spec.name)
    if dry_run:
        print_plan(spec, output_directory)
        return
    if not slurm:
        start_fork_server()  # The server imports torch while this process does.
    has_succeeded = run_study(
        spec,
        output_directory,
        max_parallel_jobs=jobs,
        use_slurm=slurm,
        stale_policy=stale.value,
        write_and_log_report=_write_and_log_report,
    )
    if not has_succeeded:
        raise typer.Exit(1)


def _write_and_log_report(study_directory: Path, wandb_settings: Any) -> None:
    """Call `write_and_log_report`. Passing this wrapper instead defers the slow import of plotting until the runs end."""
    write_and_log_report(study_directory, wandb_settings)


@app.command()
def report(
    study_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A study directory.")],
    export: Annotated[Path | None, typer.Option(help="Also copy it to this directory, without the runs.")] = None,
) -> None:
    """Write a study's report again, from its local files alone."""
    study_report = write_report(study_directory)
    study_report.show()
    if export:
        study_report.export(export)


@app.command()
def evaluate(
    run: RunPath,
    overrides: Overrides = None,
    split: Annotated[SplitChoice, typer.Option(help="Use val when choosing search settings.")] = SplitChoice.test,
    predictions: Annotated[Path | None, typer.Option(help="A directory to write the predictions to.")] = None,
    code: CodeDirectoryOption = None,
) -> None:
    """Score a run on other data or search settings."""
    _print_result(seqlab.load(run, code).evaluate(overrides or [], split.value, predictions))


@app.command()
def inspect(
    run: RunPath,
    text: Annotated[str | None, typer.Option(help="An input text. For a masked language model, write [mask].")] = None,
    image: Annotated[Path | None, typer.Option(help="An input image.")] = None,
    item: Annotated[int, typer.Option(help="Without either, the index of a validation example.")] = 0,
    attribution: Annotated[bool, typer.Option(help="Compute integrated gradients, the slowest part.")] = True,
    out: Annotated[Path | None, typer.Option(help="Default: RUN/inspect.")] = None,
    code: CodeDirectoryOption = None,
) -> None:
    """Draw attention, positions and attribution on one page, and print its path."""
    if text is not None and image:
        raise SeqlabError("Give --text or --image, not both.")
    trained_run = seqlab.load(run, code)
    inspection = trained_run.inspect(image or text, item, attribution)
    if out:
        print(inspection.write(out))
    else:
        print(inspection.overwrite(trained_run.path / "inspect"))
    for note in inspection.notes:
        print(f"Note: {note}", file=sys.stderr)


@app.command()
def check(overrides: Overrides = None, code: CodeOverrideOption = None) -> None:
    """Test a model, your own too, against the contracts. The exit status is 1 if it violates one."""
    results = seqlab.check(_add_code_override(overrides, code))
    print(*results, sep="\n")
    if any(result.fault for result in results):
        raise typer.Exit(1)


@app.command()
def extend(
    run: RunPath,
    steps: Annotated[int, typer.Option(help="The new total number of updates.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Default: a new directory beside the run.")] = None,
    code: CodeDirectoryOption = None,
    stale: StaleOption = StaleChoice.refuse,
) -> None:
    """Train a finished run for longer, in a new directory."""
    extension = seqlab.load(run, code).extend(steps, overrides or [], out, stale.value)
    _print_result({"run": str(extension.path), **extension.result})


@app.command()
def reproduce(run: RunPath, overrides: Overrides = None, code: CodeDirectoryOption = None) -> None:
    """Train again from the run's stored config, and compare. The exit status is 1 if the results differ."""
    comparison = seqlab.load(run, code).reproduce(overrides or [])
    print(comparison)
    if not comparison.identical:
        raise typer.Exit(1)


@app.command()
def upload(
    directory: Annotated[Path, typer.Argument(metavar="RUN|DIR", help="A run directory or a study directory.")],
    overrides: Overrides = None,
) -> None:
    """Upload a run, or a study's current runs, to W&B from the local files."""
    seqlab.upload(directory, overrides or [])


def _add_code_override(overrides: list[str] | None, code_directory: Path | None) -> list[str]:
    """Return `overrides`, followed by the `code=` override that the option --code stands for."""
    all_overrides = list(overrides or [])
    if code_directory:
        all_overrides.append(f"code={json.dumps(str(code_directory), ensure_ascii=False)}")
    return all_overrides


def _print_result(result: dict[str, Any]) -> None:
    """Print `result` as JSON, with its metrics and notes last so that they stay on the screen together."""
    if os.environ.get("RANK", "0") != "0":  # Under torchrun or srun, every rank runs the command.
        return
    reordered = dict(result)
    for key in ("metrics", "notes"):
        reordered[key] = reordered.pop(key)
    print(json.dumps(reordered, indent=2, ensure_ascii=False))


@cache
def _register_task_commands() -> None:
    """Add the functions in `COMMANDS` of each task's integration.py to `app`. Its slow imports must be lazy.

    Each file is executed by its path, because an import by name would first import the task's package, and so torch.
    """
    for path in sorted(Path(__file__).parents[1].glob("tasks/*/integration.py")):
        spec = importlib.util.spec_from_file_location(f"seqlab.tasks.{path.parent.name}.integration", path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for command in getattr(module, "COMMANDS", []):
            app.command()(command)


def _skip_final_garbage_collection() -> None:
    if "triton" not in sys.modules:  # Triton would report its frozen objects as leaks.
        gc.freeze()


def main() -> None:
    """Run the command in `sys.argv`. A `SeqlabError` or an `OSError` is printed, and gives exit status 2."""
    _register_task_commands()
    # The libraries create millions of long-lived objects. Scanning them costs a second at import and again at exit.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_garbage_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale's encoding must not make printing a result fail.
    try:
        app(prog_name="seqlab")
    except (SeqlabError, OSError) as error:  # An OSError here is a full disk or a missing permission.
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

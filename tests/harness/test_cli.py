"""The start and the exit of the `seqlab` command, in a new process."""

import subprocess
import sys

import pytest

from helpers import is_available


def run_with_import_log(*arguments, input_text=""):
    """Run `seqlab` with `arguments`, and return its standard output and the names of the modules that it imported."""
    command_line = [sys.executable, "-X", "importtime", "-m", "seqlab", *arguments]
    process = subprocess.run(command_line, input=input_text, capture_output=True, text=True, check=True)
    return process.stdout, {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_help_imports_no_slow_library():
    _, module_names = run_with_import_log("--help")
    assert "typer" in module_names
    assert not module_names & {"torch", "hydra", "pandas", "numpy"}


@pytest.mark.parametrize(
    ("task", "command_name"),
    [
        ("translation", "translate"),
        ("language", "generate"),
        ("forecasting", "forecast"),
        ("classification", "classify"),
    ],
)
def test_help_lists_the_command_of_each_task(command, task, command_name):
    _, output, _ = command("--help")
    assert (f"  {command_name} " in output) == is_available(task)


@pytest.mark.slow
def test_translate_gives_the_same_output_without_the_imports_of_training(trained):
    sentence = "The sad clock falls."
    output, module_names = run_with_import_log("translate", trained.path, input_text=sentence)
    assert output.splitlines() == trained.translate([sentence])
    assert module_names & {"torch", "torch._dynamo", "matplotlib"} == {"torch"}


@pytest.mark.slow
def test_a_command_exits_without_warnings_after_importing_the_compiler():
    program = "import torch._dynamo, seqlab.harness.cli; seqlab.harness.cli.main()"
    process = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stderr == ""

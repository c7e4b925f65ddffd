"""The command `seqlab generate`. Every command executes this file, so it must stay fast to import."""

from typing import Annotated

import typer

from seqlab.harness.commands import CodeDirectoryOption, RunPath, load_run_for_inference


def generate(
    run: RunPath,
    prompt: Annotated[str, typer.Option(help="The start of the text. It is printed unchanged.")] = "",
    pieces: Annotated[int, typer.Option(help="The maximum number of new tokens.")] = 100,
    temperature: Annotated[float, typer.Option(help="0 is greedy decoding; 1 samples from the model.")] = 0.0,
    seed: Annotated[int, typer.Option(help="The seed for sampling.")] = 0,
    code: CodeDirectoryOption = None,
) -> None:
    """Continue text with a language model."""
    print(load_run_for_inference(run, code).generate(prompt, pieces, temperature, seed))


COMMANDS = [generate]

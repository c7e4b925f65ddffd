"""The example that `seqlab inspect` analyses, functions that tasks use to build one, and its input attribution."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from seqlab.data.sentences import TextData
from seqlab.data.tokenizer import MASK
from seqlab.errors import SeqlabError
from seqlab.layout import Layout

if TYPE_CHECKING:  # Python 3.12 has no lazy imports, so training imports this module through a task.
    from matplotlib.figure import Figure

# The maximum input lengths, for text and for other sequences.
MAX_TOKEN_COUNT = 128
MAX_STEP_COUNT = 2_048

_INTEGRATION_STEPS = 32
_TOKENS_PER_BATCH = 2_048


@dataclass
class InspectionExample:
    """One example to inspect, with S input steps and T output scores. A task's `inspection_subject` returns it."""

    summary: dict[str, str]  # The input and the output, for the table at the top of the page.
    inputs: list[str]  # The S labels of the input steps.
    outputs: list[str]  # The T labels of the scores.
    # Maps gates (B, S) to scores (B, T). A gate interpolates its step between a baseline at 0 and the input at 1.
    scores: Callable[[Tensor], Tensor]
    score_description: str  # For the caption of the attribution: what the scores measure, and what the baseline is.
    read: slice = field(default_factory=lambda: slice(None))  # The encoder positions that the task's head reads.
    # For an input that is not text: a figure name, and a function that draws named per-step values over the input.
    overlay: tuple[str, Callable[[dict[str, Any]], "Figure"]] | None = None
    # Figures of the run's prediction files, as (figure name, file name, function that draws the file, caption).
    prediction_figures: list[tuple[str, str, Callable[[Path], "Figure"], str]] = field(default_factory=list)
    # The labels in those figures, which the fonts must cover.
    prediction_labels: list[str] = field(default_factory=list)


@dataclass
class Attribution:
    """The contribution of each input step to each score."""

    values: Tensor  # (T, S)
    # The relative completeness error: each row of `values` should sum to its score minus the score of the baseline.
    error: float


def compute_attribution(example: InspectionExample) -> Attribution:
    """Compute integrated gradients (Sundararajan et al. 2017) of `example.scores` with respect to the gates."""
    from captum.attr import IntegratedGradients  # An optional dependency.

    integrated_gradients = IntegratedGradients(example.scores)
    gates = torch.ones(1, len(example.inputs))
    batch_size = max(1, _TOKENS_PER_BATCH // len(example.inputs))
    rows = []
    for output_index in range(len(example.outputs)):
        row = integrated_gradients.attribute(
            gates, target=output_index, n_steps=_INTEGRATION_STEPS, internal_batch_size=batch_size
        )
        rows.append(row)
    values = torch.cat(rows).detach().float()

    with torch.no_grad():
        score_changes = (example.scores(gates) - example.scores(torch.zeros_like(gates)))[0]
    absolute_error = (values.sum(dim=1) - score_changes).abs().sum()
    relative_error = absolute_error / score_changes.abs().sum().clamp(min=1e-9)
    return Attribution(values, float(relative_error))


@contextmanager
def interpolate_embeddings(embedding: nn.Module, gates: Tensor) -> Iterator[None]:
    """Interpolate the output of `embedding` between the mask token's vector, at gate 0, and its value, at gate 1.

    Only the first call of `embedding` is affected, because a decoder may share the module.
    """

    def interpolate_output(module: nn.Module, args: Any, vectors: Tensor) -> Tensor:
        handle.remove()
        mask_vector = module(torch.tensor([MASK], device=gates.device))
        return torch.lerp(mask_vector, vectors, gates.reshape(-1, 1))

    with embedding.register_forward_hook(interpolate_output) as handle:
        yield


def repeat_sequence(sequence: Tensor, batch_size: int) -> tuple[Tensor, Layout]:
    """Return a packed batch of `batch_size` copies of `sequence`, and its layout."""
    return torch.cat([sequence] * batch_size), Layout.uniform(batch_size, len(sequence), sequence.device)


def compute_token_log_probs(states: Tensor, output_weight: Tensor, tokens: Tensor) -> Tensor:
    """Return the log-probabilities (B, T) of `tokens` (T,), from `states` (B * T, D)."""
    logits = states @ output_weight.T
    distributions = logits.log_softmax(dim=-1).unflatten(0, (-1, len(tokens)))  # (B, T, V)
    return distributions[:, torch.arange(len(tokens)), tokens]


def validate_example_index(index: int, example_count: int) -> int:
    """Return `index` if it is valid for a validation set of `example_count` examples."""
    if not 0 <= index < example_count:
        raise SeqlabError(
            f"--item {index} is out of range. Give an index of the validation set, from 0 to {example_count - 1:,}."
        )
    return index


def check_input_length(max_length: int, length: int) -> None:
    if length > max_length:
        raise SeqlabError(
            f"The input has {length:,} tokens or steps, but inspection supports at most {max_length:,}. "
            "Use a shorter input."
        )


def select_input_text(data: TextData, user_input: str | Path | None, index: int) -> str:
    """Return the text to inspect: `user_input`, or the first field of validation example `index` if that is None."""
    if isinstance(user_input, Path):
        raise SeqlabError(f"--image {user_input} was given, but this run was trained on text. Use --text or --item.")
    if user_input is None:
        examples = data.examples["val"]
        text = examples[validate_example_index(index, len(examples))][0]
    else:
        text = user_input
    if not text.strip():
        raise SeqlabError("The text to inspect is blank. Give a non-blank --text, or another --item.")
    return text.strip()

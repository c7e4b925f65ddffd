"""Prepare a line of text for `seqlab inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from seqlab.data.tokenizer import END, MASK, START, Tokenizer
from seqlab.inspection.example import (
    MAX_TOKEN_COUNT,
    InspectionExample,
    check_input_length,
    compute_token_log_probs,
    interpolate_embeddings,
    repeat_sequence,
    select_input_text,
)
from seqlab.tasks.language.data import Text

if TYPE_CHECKING:
    from seqlab.tasks.language.task import LanguageModelling

MASK_PLACEHOLDER = "[mask]"


def create_inspection_example(
    task: "LanguageModelling", data: Text, user_input: str | Path | None, index: int
) -> InspectionExample:
    """Build the example for the text `user_input`, or for validation line `index` if that is None.

    Its scores are those of each next token or, for a masked model, of the prediction at each mask.
    """
    line = select_input_text(data, user_input, index)
    tokenizer = task.tokenizer
    summary = {"text": line}
    tokens = _encode_with_masks(tokenizer, line) if task.is_masked else tokenizer.encode([line])[0]
    check_input_length(MAX_TOKEN_COUNT, len(tokens))
    if task.is_masked:
        inputs = torch.tensor(tokens, device=task.device)
        is_predicted = inputs == MASK
        masked_states = task(*repeat_sequence(inputs, 1))[is_predicted]
        targets = (masked_states @ task.output_weight.T).argmax(dim=1)
        summary["filled"] = tokenizer.decode(inputs.masked_scatter(is_predicted, targets).tolist())
    else:
        inputs = torch.tensor([START, *tokens[:-1]], device=task.device)
        is_predicted = torch.ones_like(inputs, dtype=torch.bool)
        targets = inputs.new_tensor(tokens)

    def compute_scores(gates: Tensor) -> Tensor:
        with interpolate_embeddings(task.embeddings[0], gates):
            states = task(*repeat_sequence(inputs, len(gates)))
        return compute_token_log_probs(states[is_predicted.repeat(len(gates))], task.output_weight, targets)

    return InspectionExample(
        summary,
        inputs=tokenizer.spell(inputs.tolist()),
        outputs=tokenizer.spell(targets.tolist()),
        scores=compute_scores,
        score_description="each predicted token's log-probability, against a text of mask tokens",
    )


def _encode_with_masks(tokenizer: Tokenizer, line: str) -> list[int]:
    """Encode `line` with a mask token for each `MASK_PLACEHOLDER`. Without any, mask the middle token."""
    segments = [segment.strip() for segment in line.split(MASK_PLACEHOLDER)]
    tokens: list[int] = []
    for segment_tokens in tokenizer.encode(segments):
        tokens += [*segment_tokens[:-1], MASK]  # The mask replaces the segment's end token.
    tokens[-1] = END
    if MASK not in tokens:
        tokens[(len(tokens) - 1) // 2] = MASK
    return tokens

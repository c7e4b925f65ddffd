"""Prepare a translation for `seqlab inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from seqlab.data.tokenizer import END
from seqlab.inspection.example import (
    MAX_TOKEN_COUNT,
    InspectionExample,
    check_input_length,
    compute_token_log_probs,
    interpolate_embeddings,
    repeat_sequence,
    select_input_text,
)
from seqlab.tasks.translation.data import PairBatch, Parallel

if TYPE_CHECKING:
    from seqlab.tasks.translation.task import Translation


def create_inspection_example(
    task: "Translation", data: Parallel, user_input: str | Path | None, index: int
) -> InspectionExample:
    """Translate the text `user_input`, or validation source `index` if that is None, and score the output's tokens."""
    line = select_input_text(data, user_input, index)
    tokenizer = task.tokenizer
    source = torch.tensor(tokenizer.encode([line])[0], device=task.device)
    check_input_length(MAX_TOKEN_COUNT, len(source))
    (hypothesis,) = task.find(task.encode(*repeat_sequence(source, 1)), task.search)
    target = source.new_tensor([*hypothesis.tokens, END])

    def compute_scores(gates: Tensor) -> Tensor:
        batch = PairBatch(*repeat_sequence(source, len(gates)), *repeat_sequence(target, len(gates)))
        with interpolate_embeddings(task.embeddings[0], gates):
            states = task(batch)
        return compute_token_log_probs(states, task.output_weight, target)

    return InspectionExample(
        summary={"source": line, "output": tokenizer.decode(hypothesis.tokens)},
        inputs=tokenizer.spell(source.tolist()),
        outputs=tokenizer.spell(target.tolist()),
        scores=compute_scores,
        score_description="each output token's log-probability, against a source of mask tokens",
    )

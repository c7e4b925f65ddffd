"""The tokens that a masked language model is evaluated on."""

import torch

from seqlab.data.tokenizer import END, MASK

from helpers import get_eval_batches, get_text_overrides, load_experiment, write_text


def record_masked_evaluation(seed):
    """Return the original tokens of the test batch, the model's input tokens, and the predicted indices."""
    write_text()
    experiment = load_experiment(get_text_overrides(f"seed={seed}", model="bert"))
    task = experiment.build_task().eval()
    (batch,) = get_eval_batches(experiment.data, "test")
    embedding_inputs = []
    task.embeddings[0].register_forward_pre_hook(lambda _, inputs: embedding_inputs.extend(inputs))
    indices, _ = task.compute_prediction_states(batch)
    return batch.tokens, embedding_inputs[0], indices


def test_evaluation_masks_exactly_the_predicted_tokens():
    tokens, inputs, indices = record_masked_evaluation(seed=0)
    assert (inputs == MASK).nonzero().flatten().tolist() == sorted(indices.tolist())
    assert len(indices) == round(0.15 * int((tokens != END).sum()))


def test_evaluation_masks_the_same_tokens_for_every_seed():
    _, first_inputs, _ = record_masked_evaluation(seed=0)
    _, second_inputs, _ = record_masked_evaluation(seed=1)
    assert torch.equal(first_inputs, second_inputs)

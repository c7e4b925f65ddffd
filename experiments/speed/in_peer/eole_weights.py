"""Overwrite the weights of the Eole Transformer in trained/ with seqlab's weights.pt. Runs in Eole's environment."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

EOLE_WEIGHTS_PATH = "trained/model.00.safetensors"
LAYER_COUNT = 3
SPECIAL_TOKENS = ["<blank>", "<unk>", "<s>", "</s>"]  # Eole's names, in the order of seqlab's token IDs.

# Each module of a seqlab layer, with the Eole modules into which its weight is split.
ENCODER_MODULES = {
    "self_attention.norm": ["input_layernorm"],
    "self_attention.branch.query_key_value": [
        "self_attn.linear_query",
        "self_attn.linear_keys",
        "self_attn.linear_values",
    ],
    "self_attention.branch.output": ["self_attn.final_linear"],
    "feed_forward.norm": ["post_attention_layernorm"],
    "feed_forward.branch.expand": ["mlp.gate_up_proj"],
    "feed_forward.branch.contract": ["mlp.down_proj"],
}
DECODER_MODULES = {
    **ENCODER_MODULES,
    "cross_attention.norm": ["precontext_layernorm"],
    "cross_attention.branch.query": ["context_attn.linear_query"],
    "cross_attention.branch.key_value": ["context_attn.linear_keys", "context_attn.linear_values"],
    "cross_attention.branch.output": ["context_attn.final_linear"],
}

Weights = dict[str, torch.Tensor]


def move_stack(
    source: Weights, target: Weights, source_stack: str, target_stack: str, modules: dict[str, list[str]]
) -> None:
    """Remove the weights of `source_stack` from `source`, and copy them into `target_stack` in `target`."""
    target[f"{target_stack}.layer_norm.weight"].copy_(source.pop(f"{source_stack}.norm.weight"))
    for index in range(LAYER_COUNT):
        for source_module, target_modules in modules.items():
            chunks = source.pop(f"{source_stack}.layers.{index}.{source_module}.weight").chunk(len(target_modules))
            for target_module, chunk in zip(target_modules, chunks, strict=True):
                target[f"{target_stack}.transformer_layers.{index}.{target_module}.weight"].copy_(chunk)


def reorder_embeddings(embeddings: torch.Tensor) -> torch.Tensor:
    """Return the rows of seqlab's `embeddings` in the order of Eole's vocabulary."""
    seqlab_tokens = SPECIAL_TOKENS + Path("vocabulary").read_text("utf-8").removesuffix("\n").split("\n")
    seqlab_ids = {token: token_id for token_id, token in enumerate(seqlab_tokens)}
    eole_tokens = json.loads(Path("trained/vocab.json").read_bytes())["src"]
    return embeddings[[seqlab_ids[token] for token in eole_tokens]]


def main() -> None:
    seqlab_weights = torch.load("weights.pt")
    eole_weights = {}
    for name, weight in load_file(EOLE_WEIGHTS_PATH).items():
        eole_weights[name] = weight.clone()  # The loaded tensors may map the file that is overwritten below.

    move_stack(seqlab_weights, eole_weights, "encoder.stack", "encoder", ENCODER_MODULES)
    move_stack(seqlab_weights, eole_weights, "decoder", "decoder", DECODER_MODULES)
    embeddings = reorder_embeddings(seqlab_weights.pop("embeddings.0.weight"))
    for name, weight in eole_weights.items():  # The position table stays unchanged.
        if name.endswith(("embeddings.weight", "generator.weight")):
            weight.copy_(embeddings)
        elif name.endswith("bias"):
            weight.zero_()  # seqlab's model has no biases.
    assert not seqlab_weights, f"These weights have no counterpart in Eole: {list(seqlab_weights)}"
    save_file(eole_weights, EOLE_WEIGHTS_PATH)


if __name__ == "__main__":
    main()

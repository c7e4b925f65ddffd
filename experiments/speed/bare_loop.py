"""The loop that anyone can write: torch.nn.Transformer in bf16, with fused AdamW, on batches that are ready beforehand.

    python bare_loop.py {eager,compiled} BATCH_COUNT OVERRIDE...

It trains until it is killed, and prints its target tokens per second after each pass over the batches.
"""

import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqlab.data.tokenizer import PAD
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

warnings.filterwarnings("ignore", "enable_nested_tensor")  # It concerns inference.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure_seconds(function: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def compute_loss(states: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(states @ weight.T, targets, ignore_index=PAD, label_smoothing=0.1)


def build_training(overrides: list[str], steps: int, compiled: bool) -> tuple[Callable[[], None], int]:
    """Return a function that makes `steps` updates, and the number of target tokens in them."""
    experiment = Experiment(compose(overrides))
    data, size = experiment.data, experiment.model
    data.load()
    shape = size.width, size.heads, size.layers, size.layers, size.ff_width
    network = nn.Transformer(*shape, size.dropout, batch_first=True, norm_first=size.norm == "pre", bias=size.bias)
    for module in network.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            module.dropout.p = size.ff_dropout
    table = nn.Embedding(len(data.loaded_tokenizer), size.width)
    nn.init.normal_(table.weight, std=size.width**-0.5)
    weights = list(nn.ModuleList([network, table]).to(DEVICE).parameters())
    positions = torch.randn(data.max_length, size.width, device=DEVICE)
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)

    plan = [examples for epoch in range(20) for examples in data.sample_epoch_batches(np.random.default_rng(epoch))][
        :steps
    ]
    batches = [
        (b.source_layout.pad(b.source).to(DEVICE), b.target_layout.pad(b.target).to(DEVICE))
        for b in map(data.collate, plan)
    ]

    loss_function = compute_loss
    if compiled:  # Layers of one kind share their compiled code. The whole network takes over five minutes.
        loss_function = torch.compile(compute_loss, dynamic=True)
        for layer in (*network.encoder.layers, *network.decoder.layers):
            layer.compile(dynamic=True)

    # cuDNN's attention would spend its time planning for each new shape.
    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    def train() -> None:
        for source, target in batches:
            with torch.autocast(DEVICE, torch.bfloat16):
                x, y = (
                    F.dropout(table(t) + positions[: t.shape[1]], size.dropout) for t in (source, target.roll(1, 1))
                )
                future = nn.Transformer.generate_square_subsequent_mask(y.shape[1], y.device)
                masks = dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], source == PAD)
                states = network(x, y, tgt_mask=future, tgt_is_causal=True, **masks)
                loss = loss_function(states.flatten(0, 1), table.weight, target.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return train, sum(map(data.count_items, plan))


if __name__ == "__main__":
    mode, batch_count, *overrides = sys.argv[1:]
    train, token_count = build_training(overrides, int(batch_count), mode == "compiled")
    while True:
        print(f"rate: {token_count / measure_seconds(train)}", flush=True)

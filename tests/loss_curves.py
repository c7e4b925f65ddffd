"""Short training curves of every built-in model and task. `python tests/loss_curves.py` records the missing ones.

A recorded curve changes only with an intended change of results: delete its entry, and record it again.
"""

import json
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch

import seqlab

import helpers
from helpers import (
    get_csv_overrides,
    get_image_overrides,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
)

CURVES_FILE = Path(__file__).parent / "stored" / "loss_curves.json"
ENCODER_DECODERS = ["seq2seq", "bahdanau", "bytenet", "convs2s", "transformer"]
TRAINER = ["trainer.max_steps=8", "trainer.log_every_n_steps=1", "trainer.val_check_interval=8", "trainer.threads=1"]
PATCHES = ["model.patch=4", "model.stride=2"]
MODERN_BLOCK = ["model.positions=rotary", "model.activation=swiglu", "model.kv_heads=1"]


def use_model(model, *data):
    """Return the overrides of a model that has no `width` or `layers`."""
    return [*data, *helpers.QUICK, f"model={helpers.skip_if_deleted(model)}", "out=run"]


def on_toy(model):
    helpers.skip_if_deleted("translation")
    return use_model(model, *helpers.SMALL_TOY, "data.vocab_size=500")


def on_series(model):
    helpers.skip_if_deleted("forecasting")
    return use_model(model, "data=csv", "data.path=a.csv", "data.lookback=24", "data.horizon=3", "data.season=8")


# Each function returns the overrides of one run.
CASES = {
    **{f"translation/{model}": partial(get_toy_overrides, model=model) for model in ENCODER_DECODERS},
    "translation/transformer+adamw": partial(get_toy_overrides, "optim=adamw"),
    "translation/transformer+post_norm": partial(
        get_toy_overrides, "model.norm=post", "trainer.accumulate_grad_batches=2"
    ),
    "translation/transformer+modern_block": partial(get_toy_overrides, *MODERN_BLOCK),
    "translation/transformer+window": partial(get_toy_overrides, "model.attention=window", "model.window=2"),
    "translation/transformer+linear": partial(get_toy_overrides, "model.attention=linear"),
    "translation/ibm1": partial(on_toy, "ibm1"),
    **{f"forecasting/{model}": partial(get_csv_overrides, model=model) for model in ENCODER_DECODERS},
    "forecasting/patchtst": partial(get_csv_overrides, *PATCHES, model="patchtst"),
    **{
        f"forecasting/{model}": partial(on_series, model)
        for model in ["linear_mlp", "linear", "seasonal", "last_value"]
    },
    **{
        f"classification/{model}": partial(get_labelled_overrides, model=model) for model in [*ENCODER_DECODERS, "bert"]
    },
    "classification/vit": get_image_overrides,
    **{
        f"language/{model}": partial(get_text_overrides, model=model)
        for model in ["gpt", "bert", "seq2seq", "transformer"]
    },
}


def compute_curve(case):
    """Train one case in the working directory. Return the loss and gradient norm of each update, and the test loss."""
    overrides = CASES[case]()
    if case.startswith("forecasting"):
        helpers.write_series(**helpers.generate_waves())
    elif case == "classification/vit":
        helpers.write_images()
    elif case.startswith("classification"):
        helpers.write_labelled()
    elif case.startswith("language"):
        helpers.write_text()
    run = seqlab.train([*overrides, *TRAINER])
    rows = [row for row in helpers.read_history(run.path) if "train/loss" in row]
    return {
        "train/loss": [row["train/loss"] for row in rows],
        "train/grad_norm": [row["train/grad_norm"] for row in rows],
        "test/loss": [run.result["metrics"]["test/loss"]],
    }


def read_curves():
    return json.loads(CURVES_FILE.read_text())


def record_missing_curves():
    torch.set_num_threads(1)
    curves = read_curves()
    for case in CASES:
        if case in curves:
            continue
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            curve = compute_curve(case)
        curves[case] = {name: [float(f"{value:.7g}") for value in values] for name, values in curve.items()}
        lines = [f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in curves.items()]
        CURVES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_missing_curves()

import json
import signal
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning import Callback, Trainer
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import seqlab
from seqlab.harness import processes
from seqlab.harness.config.components import build_model
from seqlab.harness.config.compose import compose
from seqlab.harness.run.directory import read_metrics_rows
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.resolution import resolve_experiment
from seqlab.harness.trainer import checkpoints
from seqlab.models.base import Architecture
from seqlab.tasks.metrics import Mean
from seqlab.utils.config import get_package_resource
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.provenance.locations import PACKAGE
from seqlab.utils.schema import find_class

from forked import run_command

USER_CODE = Path(__file__).parent / "user_code"
PROBE = [f"code={USER_CODE}", "task._target_=probes.Probe"]
QUICK = ["trainer.max_steps=6", "trainer.accelerator=cpu", "trainer.precision=32-true", "wandb.mode=disabled"]
SMALL_TEXT = ["data.batch_tokens=200", "data.vocab_size=500", "search.max_length=8", "search.beam=2"]
SMALL_TOY = ["data.train_pairs=200", "data.scored_pairs=12", "data.words=[3,7]"]


def is_available(name):
    """Return whether the task or model `name` exists. A fork may delete it."""
    task_file = PACKAGE / "tasks" / name / "task.py"
    model_file = get_package_resource("configs") / "model" / f"{name}.yaml"
    return task_file.exists() or model_file.exists()


def skip_if_deleted(name):
    if name != "mine" and not is_available(name):
        pytest.skip(f"{name} has been deleted", allow_module_level=True)
    return name


def build_model_config(*overrides):
    return build_model(compose(overrides), None)[0]


def get_model_overrides(model="transformer"):
    size_overrides = ["model.ff_width=32", "model.heads=2"] if model in ("transformer", "gpt", "bert", "vit") else []
    return [f"model={skip_if_deleted(model)}", "model.width=16", "model.layers=1", *size_overrides]


def get_toy_overrides(*overrides, out="run", model="transformer"):
    """A run on `toy` that takes about a second."""
    skip_if_deleted("translation")
    return [*QUICK, *SMALL_TEXT, *SMALL_TOY, *get_model_overrides(model), f"out={out}", *overrides]


def get_parallel_overrides(*overrides, out="run"):
    skip_if_deleted("translation")
    return ["data=parallel", *QUICK, *SMALL_TEXT, *get_model_overrides(), f"out={out}", *overrides]


def get_text_overrides(*overrides, model="gpt", out="run"):
    skip_if_deleted("language")
    data = ["data=text", "data.train=a.txt", "data.batch_tokens=200", "data.vocab_size=800"]
    return [*data, *QUICK, *get_model_overrides(model), f"out={out}", *overrides]


def get_labelled_overrides(*overrides, model="transformer", out="run"):
    skip_if_deleted("classification")
    return ["data=labelled", "data.train=a.csv", *QUICK, *get_model_overrides(model), f"out={out}", *overrides]


def get_image_overrides(*overrides, out="run"):
    skip_if_deleted("classification")
    data = ["data=images", "data.train=images", "data.patch=4", "data.batch_examples=16"]
    return [*data, *QUICK, *get_model_overrides("vit"), f"out={out}", *overrides]


def load_experiment(overrides):
    return resolve_experiment(Experiment(compose(overrides)))


def get_eval_batches(data, split):
    return [data.gather(split, indices) for indices in data.plan_scoring(split)]


def generate_english(count, seed=0):
    """Return `count` sentences from a small grammar, without importing the translation task."""
    rng = Random(seed)
    nouns = ["dog", "cat", "king", "bird", "tree", "house", "child", "friend", "woman", "horse"]

    def sample_noun_phrase():
        adjectives = rng.sample(["old", "small", "red", "happy", "wild", "slow"], rng.randint(0, 2))
        return [rng.choice(["the", "the", "my", "your", "no"]), *adjectives, rng.choice(nouns)]

    lines = (
        [*sample_noun_phrase(), rng.choice(["sees", "finds", "loves", "hears"]), *sample_noun_phrase()]
        for _ in range(count)
    )
    return [" ".join(words).capitalize() + "." for words in lines]


def generate_toy_pairs(count, seed=0):
    skip_if_deleted("translation")
    from seqlab.tasks.translation.toy_grammar import generate_sentence_pair

    rng = Random(seed)
    return [generate_sentence_pair(rng, rng.randint(4, 8)) for _ in range(count)]


def write_tsv(path, pairs):
    Path(path).write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


def write_text(path="a.txt", lines=200):
    Path(path).write_text("".join(f"{line}\n" for line in generate_english(lines)))
    return path


def generate_labelled_rows():
    """The class is the first word, or "the rest"."""
    return [(text, text.split()[0] if text[0] in "TM" else "the rest") for text in generate_english(400)]


def write_labelled():
    Path("a.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in generate_labelled_rows()))


def write_images():
    """Noise of 12 by 8 pixels, with a bright patch in one of three columns."""
    pixels = np.random.default_rng(0).integers(100, size=(120, 8, 12), dtype=np.uint8)
    labels = np.arange(120) % 3
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        image[:4, 4 * label : 4 * label + 4] += 150
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{label}/{index}.png")
    return pixels, labels.astype(np.uint8)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        self.elements = max(self.elements, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


def load_weights(run, name="last"):
    return checkpoints.load_checkpoint(Path(run, "checkpoints", f"{name}.ckpt"))["state_dict"]


def have_same_weights(first_run, second_run, name="last"):
    first, second = load_weights(first_run, name), load_weights(second_run, name)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def read_history(run):
    """Return the rows of the run's metrics.jsonl, without the timing columns."""
    rows = read_metrics_rows(Path(run, "metrics.jsonl"))
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


def read_run_json(run, name="result.json"):
    return json.loads(Path(run, name).read_text())


def read_file_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


def run_sacrebleu(reference, predictions, *options):
    references = reference if isinstance(reference, list) else [reference]
    command = [sys.executable, "-m", "sacrebleu", *map(str, references), "--input", str(predictions)]
    command += ["--metrics", "bleu", "chrf", "--score-only", "--width", "6", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def start_command(*arguments, **environment):
    """Start `seqlab ...` as a real process, forked from a server that has done the slow imports."""
    return processes.start_process(partial(run_command, arguments), 1, environment, signal.SIGKILL)


def wait_for_exit_status(process):
    process.join(240)
    if process.is_alive():
        process.kill()
        raise AssertionError("The process did not exit within 240 s.")
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "The condition was not met within 180 s."
        time.sleep(0.02)


def read_wandb_records(directory):
    """Return the records that W&B's client wrote for the one offline run in `directory`."""
    (file,) = Path(directory).glob("wandb/offline-run-*/run-*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    return [json.loads(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines()]


def write_study(base=None, **fields):
    base = [line for line in base or get_toy_overrides() if not line.startswith("out=")]
    Path("s.yaml").write_text(yaml.safe_dump({"question": "Q?", "base": base, "seeds": [0], **fields}, sort_keys=False))
    return "s.yaml"


def list_run_directories():
    return sorted(path for path in Path("runs/s/runs").iterdir() if ".stale" not in path.name)


IMPORTS = """
from dataclasses import dataclass
import torch
from torch import nn
from seqlab.tasks.translation.data import Parallel
from seqlab.layers.kernels import FullAttention
from seqlab.models.base import Forecaster
from seqlab.models.transformer import Transformer
from seqlab.search import BeamSearch
from seqlab.tasks.translation import Translation
"""


def write_user_code(text, directory="code", **configs):
    """Write mine.py, and a YAML file for each model."""
    skip_if_deleted("translation")
    Path(directory, "configs/model").mkdir(parents=True, exist_ok=True)
    Path(directory, "mine.py").write_text(IMPORTS + textwrap.dedent(text))
    for name, settings in configs.items():
        Path(directory, f"configs/model/{name}.yaml").write_text(json.dumps(settings))
    return f"code={directory}"


def write_series(name="a.csv", **columns):
    row_count = len(next(iter(columns.values())))
    frame = pd.DataFrame(columns, pd.date_range("2024-01-01", periods=row_count, freq="h", name="time"))
    frame.to_csv(name)
    return frame


def generate_waves(rows=300):
    t = np.arange(rows)
    noise = np.random.default_rng(0).normal(0, 0.05, (2, rows))
    return {"a": np.sin(t * np.pi / 4) + noise[0], "b": 50 + 0.1 * t + 10 * np.cos(t * np.pi / 3) + noise[1]}


def get_csv_overrides(*overrides, model="transformer", out="run"):
    skip_if_deleted("forecasting")
    window = ["data.lookback=12", "data.horizon=3"]
    return ["data=csv", "data.path=a.csv", *window, *QUICK, *get_model_overrides(model), f"out={out}", *overrides]


ARCHITECTURES = [
    path.stem
    for path in sorted((get_package_resource("configs") / "model").glob("*.yaml"))
    if issubclass(find_class(compose([f"model={path.stem}"])["model"]["_target_"], object, None), Architecture)
]


def check_distributed_mean(rank, rendezvous_file):
    torch.distributed.init_process_group("gloo", f"file://{rendezvous_file}", world_size=2, rank=rank)
    mean = Mean()
    for error in [[9.0], [0.0, 0.0]][rank]:
        mean.update(error, 1)
    assert mean.compute() == 3.0
    torch.distributed.destroy_process_group()


def remove_trainer_overrides(overrides):
    return [line for line in overrides if not line.startswith(("trainer.", "wandb.", "out="))]


def build_user_trainer(**arguments):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**{"accelerator": "cpu", "gradient_clip_val": 1.0, "num_sanity_val_steps": 0} | quiet | arguments)


class SaveOutcome(Callback):
    validations = 0

    def on_validation_end(self, trainer, task):
        self.validations += not trainer.sanity_checking

    def on_fit_end(self, trainer, task):
        if trainer.is_global_zero:
            torch.save({"weights": task.state_dict(), "validations": self.validations}, "ranks.pt")

    def on_test_end(self, trainer, task):
        if trainer.is_global_zero:
            scores = {"count": task.scores.count, "test/loss": float(trainer.callback_metrics["test/loss"])}
            torch.save(torch.load("ranks.pt") | scores, "ranks.pt")


def fit_on_two_ranks(overrides, steps):
    """With Lightning's own launcher and sampler settings. It forks, so it needs a process of its own."""
    task, data = seqlab.build(overrides)
    trainer = build_user_trainer(
        max_steps=steps, devices=2, strategy="ddp_fork", num_sanity_val_steps=2, callbacks=[SaveOutcome()]
    )
    trainer.fit(task, datamodule=data)
    trainer.test(task, datamodule=data)


EXAMPLES = Path(__file__).parents[1] / "examples"


def use_example(name):
    """Make the modules of the example `name` importable, and return its `code=` override."""
    if not (EXAMPLES / name).is_dir():
        pytest.skip(f"examples/{name} has been deleted")
    if name != "speech":
        skip_if_deleted("classification")
    user_code.activate(EXAMPLES / name)
    return f"code={EXAMPLES / name}"

"""Write the archive of tiny runs and studies in the current format, which every later version must open.

Run it in a checkout of the release: `python tests/stored/make.py`.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import yaml

import seqlab
from seqlab.harness import cli
from seqlab.harness.config import components
from seqlab.tasks.base import Task
from seqlab.tasks.translation.toy_grammar import generate_sentence_pair
from seqlab.utils.files import FORMAT

OUTPUT_DIRECTORY = Path(__file__).absolute().parent
TRAINER = ["trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.threads=1", "wandb.mode=disabled"]
SMALL = [*TRAINER, "model.width=4", "model.layers=1", "trainer.log_every_n_steps=2"]
BRIEF = [*SMALL, "trainer.max_steps=6", "trainer.val_check_interval=2"]
NARROW = ["model.ff_width=8", "model.heads=2"]
TEXT = ["data.vocab_size=330", "data.batch_tokens=200"]
SEARCH = ["search.max_length=6", "search.beam=2"]
TOY = [*TEXT, *SEARCH, "data.train_pairs=100", "data.scored_pairs=6", "data.words=[3,5]"]
TRANSLATION = [*BRIEF, *NARROW, *TOY, "optim.lr=0.03", "trainer.average_decay=0.9"]
CSV = [*BRIEF, "data=csv", "model=seq2seq", "data.lookback=6", "data.horizon=2"]
RUNS = {
    "translation": TRANSLATION,
    "forecasting": [*BRIEF, "data=sine", "data.split=[200,40,40]", "model=seq2seq"],
    "classification": [
        *(*BRIEF, *NARROW, "data=first_sign", "data.length=4"),
        *("data.train_examples=100", "data.scored_examples=10"),
    ],
    "language": [*BRIEF, *NARROW, *TEXT, "data=text", "data.train=lines.txt"],
    "user_code": [*BRIEF, *TOY, "code=code", "model=scaled"],
}
# The columns, split or scaling of these runs follow from a file. Each is also stored half-finished, as NAME.stopped.
FILE_RUNS = {
    "stores": [*CSV, "data.path=stores.csv"],
    "late_launch": [*CSV, "data.path=late_launch.csv"],
    "weekly_holidays": [*CSV, "data.path=weekly.csv", "data.holidays=US"],
    "local_hours": [*CSV, "data.path=local_hours.csv", "data.calendar=[hour]"],
    "more_train": [
        *(*BRIEF, *NARROW, *TEXT, *SEARCH, "data=parallel"),
        *("data.train=pairs.jsonl", "+data.more_train.synthetic=synthetic.tsv"),
    ],
    "documents": [*BRIEF, *NARROW, *TEXT, "data=text", "data.train=documents.jsonl"],
    "label_codes": [*BRIEF, *NARROW, "data=labelled", "data.train=labels.csv", "data.vocab_size=330"],
}
STUDY = {
    "base": [*BRIEF, *TOY, "optim=adamw"],
    "axes": {"model": ["seq2seq", "bahdanau"]},
    "tune": {"optim.lr": [0.001, 0.03]},
    "tune_steps": 2,
    "seeds": [0],
    "metric": "test/loss",
    "evaluations": {"other": ["data.test=other.tsv"]},
    "outputs": {"copy": {"test": "copy.test.txt", "other": "copy.other.txt"}},
    "table": ["test/loss", "test/chrf", "other/chrf", "other/ter"],
}
USER_MODEL = """
from dataclasses import dataclass

from seqlab.models.seq2seq import Seq2Seq


@dataclass(frozen=True, kw_only=True)
class Scaled(Seq2Seq):
    def encoder(self):
        encoder = super().encoder()
        for weight in encoder.parameters():
            weight.data *= 0.5
        return encoder
"""

components.make_paths_absolute = lambda paths: paths  # Configs and checkpoints must not name the temporary directory.


def write_lines(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_text_inputs():
    pairs = [generate_sentence_pair(Random(seed), 4) for seed in range(160)]
    write_lines("lines.txt", [source for source, _ in pairs[:80]])
    write_lines("pairs.jsonl", [json.dumps({"de": target, "en": source}) for source, target in pairs[:80]])
    write_lines("synthetic.tsv", ["\t".join(reversed(pair)) for pair in pairs[80:154]])
    write_lines("other.tsv", ["\t".join(pair) for pair in pairs[154:]])
    write_lines("copy.other.txt", [source for source, _ in pairs[154:]])
    write_lines("copy.test.txt", [target for _, target in pairs[:6]])
    documents = [f"def f{index}(x):\n    if x > {index}:\n        return {index}\n" for index in range(40)]
    write_lines("documents.jsonl", [json.dumps({"text": text}) for text in documents])
    rows = [f"{source},{index % 3 if index % 25 else -1}" for index, (source, _) in enumerate(pairs)]
    write_lines("labels.csv", ["text,label", *rows])
    write_lines("code/scaled.py", [USER_MODEL])
    write_lines("code/configs/model/scaled.yaml", ["defaults: [seq2seq, _self_]", "_target_: scaled.Scaled"])


def write_series_inputs():
    rng = np.random.default_rng(0)

    def build_frame(times, **columns):
        return pd.DataFrame({**columns, "date": times, "units": rng.normal(50, 5, len(times)).round(1)})

    days = pd.date_range("2020-01-01", periods=150)
    stores = [build_frame(days[:length], store=f"s{index}") for index, length in enumerate([150] + [100] * 5)]
    pd.concat(stores).to_csv("stores.csv", index=False)
    launched = build_frame(days, item="b")
    launched.loc[:125, "units"] = 0
    pd.concat([build_frame(days, item="a"), launched]).to_csv("late_launch.csv", index=False)
    build_frame(pd.date_range("2016-01-03", periods=150, freq="7D")).to_csv("weekly.csv", index=False)
    hours = pd.date_range("2020-03-26", periods=150, freq="h", tz="Europe/London")
    build_frame(hours).to_csv("local_hours.csv", index=False)
    write_lines("series.csv", ["t,value", *(f"{step / 10},{step % 7}" for step in range(30))])


def train_until_update_3(overrides):
    training_step = Task.training_step

    def training_step_with_signal(task, batch):
        if task.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return training_step(task, batch)

    Task.training_step = training_step_with_signal
    seqlab.train(overrides)


def train_all():
    """Return the overrides of each run, by its name."""
    finished = {name: [*overrides, f"out={name}"] for name, overrides in (RUNS | FILE_RUNS).items()}
    stopped = {f"{name}.stopped": [*overrides, f"out={name}.stopped"] for name, overrides in FILE_RUNS.items()}
    stopped["half_finished"] = TRANSLATION  # In the directory that its settings name.
    for overrides in stopped.values():
        process = multiprocessing.get_context("fork").Process(target=train_until_update_3, args=[overrides])
        process.start()
        process.join()
    for overrides in finished.values():
        seqlab.train(overrides)
    return finished | stopped


def run_study():
    Path("study.yaml").write_text(yaml.safe_dump(STUDY))
    sys.argv = ["seqlab", "study", "study.yaml", "--out", "study"]
    with suppress(SystemExit):
        cli.main()
    # The logs name the temporary directory, and a report can be written again.
    for path in [*Path("study").glob("logs/*"), *Path("study").glob("figures/*"), Path("study/report.html")]:
        path.unlink()


def compute_outputs():
    outputs = {
        "translation": seqlab.load("translation").translate(["The dog sleeps.", "No kings laugh."]),
        "forecasting": seqlab.load("forecasting").forecast("series.csv")["value"].tolist(),
        "classification": seqlab.load("classification").evaluate(["data.length=7"])["metrics"],
        "language": seqlab.load("language").generate("The dog", pieces=4),
    }
    for name in ("stores", "late_launch", "weekly_holidays", "local_hours"):
        run = seqlab.load(name)
        outputs[name] = run.forecast(run.config["data"]["path"])["units"].tolist()
    return outputs


def remove_owner(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def main():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_text_inputs()
        write_series_inputs()
        commands = train_all()
        run_study()
        Path("made.json").write_text(json.dumps({"commands": commands, "outputs": compute_outputs()}, indent=2))
        for path in [*Path().rglob("config.yaml"), *Path("study").glob("*.json")]:
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        for path in Path().rglob("__pycache__"):
            shutil.rmtree(path)
        with tarfile.open(OUTPUT_DIRECTORY / f"format{FORMAT}.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=remove_owner)


if __name__ == "__main__":
    main()

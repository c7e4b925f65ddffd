"""Measure many models and data sets briefly, to find slow paths outside the workloads that the code was tuned on.

    .venv/bin/python experiments/speed/wide.py training [PAIRS.tsv]
    .venv/bin/python experiments/speed/wide.py prediction RUN...

`training` trains each model for a few updates on MAFAND's long sentences, on PAIRS.tsv, and on the other tasks.
`prediction` times translation runs on one sentence, on MAFAND's sentences and, for the first run, on 100,000.
"""

import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from measure import read_training_rate, run_seqlab, write_lines

import seqlab
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

ENCODER_DECODER_MODELS = ("seq2seq", "bahdanau", "convs2s", "bytenet", "transformer")
SHORT_RUN_OVERRIDES = ["trainer.max_steps=8", "trainer.log_every_n_steps=2", "trainer.enable_progress_bar=false"]
EVALUATION_EXAMPLE_COUNT = 9  # Few, because evaluation is not timed.


@dataclass
class Workload:
    data_label: str
    model: str
    overrides: list[str]


def read_pairs(data_name: str, split: str) -> list[tuple[str, str]]:
    return list(Experiment(compose([f"data={data_name}"])).data.read(split))


def write_evaluation_files(directory: Path) -> None:
    """Write MAFAND's first validation and test examples, as SPLIT.tsv with pairs and SPLIT.txt with sources."""
    for split in ("val", "test"):
        pairs = read_pairs("mafand", split)[:EVALUATION_EXAMPLE_COUNT]
        write_lines(directory / f"{split}.tsv", [f"{source}\t{target}" for source, target in pairs])
        write_lines(directory / f"{split}.txt", [source for source, _ in pairs])


def build_workloads(directory: Path, pair_paths: list[str]) -> list[Workload]:
    """Return the training workloads, with one for each of `pair_paths`. `directory` has the evaluation files."""
    evaluation_pairs = [f"data.val={directory}/val.tsv", f"data.test={directory}/test.tsv"]
    evaluation_lines = [f"data.val={directory}/val.txt", f"data.test={directory}/test.txt"]
    workloads = []
    for model in ENCODER_DECODER_MODELS:
        workloads.append(Workload("mafand", model, ["data=mafand", *evaluation_pairs]))
    overrides = ["data=mafand", *evaluation_pairs, "trainer.devices=2"]
    workloads.append(Workload("mafand, two ranks", "transformer", overrides))
    for path in pair_paths:
        overrides = ["data=parallel", f"data.train={path}", *evaluation_pairs]
        workloads.append(Workload(Path(path).name, "transformer", overrides))
    for model in ("gpt", "bert", "seq2seq"):
        workloads.append(Workload("text", model, ["data=text", "data.preset=mafand", *evaluation_lines]))
    for model in (*ENCODER_DECODER_MODELS, "patchtst"):
        overrides = ["data=etth1", "data.batch_windows=32", "data.split=[8640,120,120]", "model.width=32"]
        if model == "transformer":
            overrides.append("model.ff_width=128")  # Its default does not scale with model.width.
        workloads.append(Workload("etth1", model, overrides))
    workloads.append(
        Workload("first_sign", "vit", ["data=first_sign", f"data.scored_examples={EVALUATION_EXAMPLE_COUNT}"])
    )
    return workloads


def measure_training(work_directory: Path, pair_paths: list[str]) -> None:
    write_evaluation_files(work_directory)
    print("| Data | Model | Items a second | Parameters |\n|---|---|---:|---:|")
    for index, workload in enumerate(build_workloads(work_directory, pair_paths)):
        overrides = [*workload.overrides, *SHORT_RUN_OVERRIDES, f"model={workload.model}"]
        run = seqlab.train([*overrides, f"out={work_directory / str(index)}"])
        rate = f"{read_training_rate(run.path):,.0f} {run.result['unit']}"
        print(f"| {workload.data_label} | `{workload.model}` | {rate} | {run.result['parameters']:,} |", flush=True)


def measure_prediction(work_directory: Path, run_directories: list[str]) -> None:
    captions = [source for source, _ in read_pairs("multi30k", "val")]
    news_sentences = [source for source, _ in read_pairs("mafand", "val")]
    print("| Model | One sentence | 200 captions | 50 news sentences |\n|---|---:|---:|---:|")
    for run_directory in run_directories:
        run = seqlab.load(run_directory)
        run.translate(captions[:3])  # Warm-up.
        cells = [f"`{run.config['chosen']['model']}`"]
        for lines in (captions[:1], captions[:200], news_sentences[:50]):
            start = time.perf_counter()
            run.translate(lines)
            cells.append(f"{time.perf_counter() - start:.3f} s")
        print(f"| {' | '.join(cells)} |", flush=True)

    input_path = work_directory / "in"
    output_path = work_directory / "out"
    for line_count in (1, 10_000, 100_000):
        write_lines(input_path, list(islice(cycle(captions), line_count)))
        result = run_seqlab(
            "translate", run_directories[0], "--beam", 1, "--input", input_path, "--output", output_path
        )
        print(f"seqlab translate --beam 1, {line_count:,} line(s): {result.seconds:.1f} s, {result.megabytes:,.0f} MB")
    print(f"seqlab --help: {run_seqlab('--help').seconds:.2f} s")


BENCHMARKS = {"training": measure_training, "prediction": measure_prediction}

if __name__ == "__main__":
    benchmark_name, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary_directory:
        BENCHMARKS[benchmark_name](Path(temporary_directory), arguments)

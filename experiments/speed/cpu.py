"""Compare seqlab with its peers on this machine's CPU, and print the table of docs/performance.md.

    .venv/bin/python experiments/speed/cpu.py [WORK...]

Each peer is installed into a separate virtual environment, which needs python3.12. Eole, CTranslate2 and neuralforecast
use the fastest of a few settings, which a trial selects. Linux only.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import peers
import sacrebleu
import torch
from measure import (
    WARM_UP_STEPS,
    CommandResult,
    Measurements,
    TrainingResult,
    log_progress,
    measure_interleaved,
    run_command,
    run_seqlab,
    select_fastest,
    train_seqlab,
    write_lines,
)

from seqlab.data.text import read_lines
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.trainer import checkpoints
from seqlab.utils import hardware
from seqlab.utils.files import read_json

SHORT_SEARCH = "search.max_length=2"  # It shortens the evaluation after a short run, which is not timed.
BAHDANAU_OVERRIDES = ["data=multi30k", "data.batch_tokens=1800", "model=bahdanau", "model.cell=lstm", "optim=adamw"]
PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}  # Eole's name: Lightning's name.
MALLOC_ENVIRONMENTS = ({}, peers.MALLOC_ENVIRONMENT)
CTRANSLATE2_ENVIRONMENTS = ({}, {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"})
SEARCH_TITLES = {
    "search_seconds": "Beam 5 over test2016, after start-up",
    "seconds": "Beam 5 over test2016, whole process",
}
MAX_BLEU_DIFFERENCE = 1.5  # Between two searches with the same weights.
ETTH1_COLUMN_COUNT = 7

Train = Callable[[], TrainingResult]
Translate = Callable[..., CommandResult]  # Its first argument is an input file's stem: "one" or "all".


@dataclass
class Row:
    title: str
    seqlab_result: str
    peer_result: str
    ratio: str  # Above 1, seqlab is better.


def measure_training(train: Train) -> Measurements:
    result = train()
    return {"rate": result.rate, "megabytes": result.command.megabytes}


def measure_search(translate: Translate, **settings: object) -> Measurements:
    """Time `translate` on the test set. Its time for one sentence counts as start-up."""
    start_up_seconds = translate("one", **settings).seconds
    result = translate("all", **settings)
    return {
        "search_seconds": result.seconds - start_up_seconds,
        "seconds": result.seconds,
        "megabytes": result.megabytes,
    }


def measure_search_rate(translate: Translate, **settings: object) -> float:
    """Return the sentences per second of `translate` on the 1,000 test sentences, including start-up."""
    return 1000 / translate("all", **settings).seconds


def measure_import(module: str) -> Measurements:
    return {"seconds": run_command(sys.executable, "-c", f"import {module}").seconds}


class Benchmark:
    """Each `compare_*` method yields rows of the table."""

    def __init__(self, work_directory: Path, round_count: int) -> None:
        self.work_directory = work_directory
        self.round_count = round_count
        self.scratch_directory = Path(tempfile.mkdtemp(prefix="runs", dir=work_directory))
        self.dtypes = ["fp32"]
        if hardware.select_precision("cpu") == "bf16-mixed":
            self.dtypes.append("bf16")

    # Training rate and memory

    def select_eole_settings(self, model: str, dtypes: list[str], **overrides: object) -> dict[str, Any]:
        """Return the `dtype` and `environment` with which Eole trains `model` fastest."""
        candidates = []
        for dtype, environment in product(dtypes, MALLOC_ENVIRONMENTS):
            candidates.append({"dtype": dtype, "environment": environment})
        train = partial(peers.train_eole, self.work_directory, model, **overrides)
        return select_fastest("Eole", candidates, lambda **settings: train(**settings).rate)

    def compare_training_rates(self, title: str, trainers: dict[str, Train]) -> Iterator[Row]:
        """Yield one row for each peer in `trainers`, against its entry "seqlab"."""
        contenders = {name: partial(measure_training, train) for name, train in trainers.items()}
        medians = measure_interleaved(self.round_count, contenders)
        seqlab_median = medians.pop("seqlab")
        for name, peer_median in medians.items():
            yield Row(
                title,
                f"{seqlab_median['rate']:,.0f} ({seqlab_median['megabytes']:,.0f} MB)",
                f"{name} {peer_median['rate']:,.0f} ({peer_median['megabytes']:,.0f} MB)",
                f"{seqlab_median['rate'] / peer_median['rate']:.2f}",
            )

    def compare_translation_training(self, model: str, overrides: list[str]) -> Iterator[Row]:
        """Compare seqlab under `overrides` with the peers' `model`, in each precision."""
        for dtype in self.dtypes:
            eole_settings = self.select_eole_settings(model, [dtype], train_steps=2 * WARM_UP_STEPS)
            precision = f"trainer.precision={PRECISIONS[dtype]}"
            trainers = {
                "seqlab": partial(train_seqlab, self.scratch_directory, *overrides, SHORT_SEARCH, precision),
                "Eole": partial(peers.train_eole, self.work_directory, model, **eole_settings),
            }
            if model == "transformer" and dtype == "fp32":  # JoeyNMT has no bf16 on a CPU.
                trainers["JoeyNMT"] = partial(peers.train_joeynmt, self.work_directory)
            yield from self.compare_training_rates(f"`{model}` in {dtype}, target tokens a second", trainers)

    def compare_transformer(self) -> Iterator[Row]:
        return self.compare_translation_training("transformer", ["recipe=reference"])

    def compare_bahdanau(self) -> Iterator[Row]:
        return self.compare_translation_training("bahdanau", BAHDANAU_OVERRIDES)

    def train_patchtst(self) -> TrainingResult:
        result = train_seqlab(self.scratch_directory, "data=etth1", "model=patchtst", "optim=adamw")
        result.rate *= ETTH1_COLUMN_COUNT  # seqlab counts a window of all columns as one item.
        return result

    def compare_patchtst(self) -> Iterator[Row]:
        candidates = []
        for dtype, environment in product(self.dtypes, MALLOC_ENVIRONMENTS):
            candidates.append({"precision": PRECISIONS[dtype], "environment": environment})
        train_peer = partial(peers.train_neuralforecast, self.work_directory)
        best_settings = select_fastest("neuralforecast", candidates, lambda **settings: train_peer(**settings).rate)
        trainers = {"seqlab": self.train_patchtst, "neuralforecast": partial(train_peer, **best_settings)}
        return self.compare_training_rates("PatchTST, single-column windows a second", trainers)

    def compare_memory(self) -> Iterator[Row]:
        """Measure each once, because peak memory hardly varies. Eole needs least with glibc's default settings."""
        seqlab_result = train_seqlab(self.scratch_directory, "recipe=reference", "data.vocab_size=32000", SHORT_SEARCH)
        eole_result = peers.train_eole(self.work_directory, "transformer", self.dtypes[-1], {}, vocab_size=32_000)
        seqlab_megabytes = seqlab_result.command.megabytes
        eole_megabytes = eole_result.command.megabytes
        yield Row(
            "Peak memory with 32,000 pieces",
            f"{seqlab_megabytes:,.0f} MB",
            f"Eole {eole_megabytes:,.0f} MB",
            f"{eole_megabytes / seqlab_megabytes:.2f}",
        )

    # Full runs

    def compute_bleu(self, hypotheses: list[str]) -> float:
        reference_path = peers.prepare_corpus(self.work_directory, peers.VOCAB_SIZE) / "test.plain.de"
        return sacrebleu.corpus_bleu(hypotheses, [list(read_lines(reference_path))]).score

    def measure_full_runs(self, recipe: str, seeds: list[int]) -> tuple[list[float], list[float]]:
        """Return each seed's seconds and test BLEU. Each run has an empty cache, so it also fits its vocabulary."""
        durations = []
        scores = []
        for seed in seeds:
            run_directory = Path(tempfile.mkdtemp(dir=self.scratch_directory))
            cache_directory = tempfile.mkdtemp(dir=self.scratch_directory)
            overrides = [f"recipe={recipe}", f"seed={seed}", "trainer.accelerator=cpu", f"out={run_directory}"]
            seconds = run_seqlab("train", *overrides, SEQLAB_CACHE=cache_directory).seconds
            bleu = read_json(run_directory / "result.json")["metrics"]["test/bleu"]
            log_progress(f"{run_directory}, recipe={recipe} seed={seed}: {bleu:.2f} BLEU in {seconds:,.0f} s")
            durations.append(seconds)
            scores.append(bleu)
        return durations, scores

    def compare_time_to_score(self) -> Iterator[Row]:
        """Run Eole once, between seqlab's second and third run. Eole's time has no vocabulary fitting or validation."""
        corpus_directory = peers.prepare_corpus(self.work_directory, peers.SMALL_VOCAB_SIZE)
        eole_overrides = {"vocab_size": peers.SMALL_VOCAB_SIZE, **peers.EOLE_SMALL_TRAINING}
        trial_overrides = eole_overrides | {"train_steps": 60, "warmup_steps": WARM_UP_STEPS}
        settings = self.select_eole_settings("small", self.dtypes, **trial_overrides)

        first_durations, first_scores = self.measure_full_runs("multi30k_fast", seeds=[0, 1])
        training = peers.train_eole(self.work_directory, "small", **settings, **eole_overrides, model_path="trained")
        search = peers.translate_with_eole(self.work_directory, corpus_directory / "test.en", settings["dtype"], 128)
        last_durations, last_scores = self.measure_full_runs("multi30k_fast", seeds=[2])

        seqlab_seconds = statistics.median(first_durations + last_durations)
        seqlab_scores = ", ".join(f"{score:.1f}" for score in first_scores + last_scores)
        eole_seconds = training.command.seconds + search.seconds
        eole_bleu = self.compute_bleu(peers.read_detokenized(corpus_directory / "eole.out"))
        yield Row(
            "Whole process to about 35 BLEU, each by its own recipe",
            f"{seqlab_seconds:,.0f} s ({seqlab_scores} BLEU)",
            f"Eole {eole_seconds:,.0f} s ({eole_bleu:.1f})",
            f"{eole_seconds / seqlab_seconds:.1f}",
        )

    def compare_best_score(self) -> Iterator[Row]:
        durations, scores = self.measure_full_runs("multi30k_best", seeds=[0, 1, 2])
        yield Row(
            "BLEU on `multi30k_tok`, over three seeds",
            f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f} in at most {max(durations) / 60:.0f} min",
            "Wu et al. 2021: 41.02",
            "",
        )

    # Inference

    @cached_property
    def reference_run_directory(self) -> Path:
        """A trained run of the reference size. Later invocations of this script reuse it."""
        run_directory = self.work_directory / "translator"
        overrides = [
            "recipe=reference",
            "optim=muon",
            "trainer.max_steps=600",
            "trainer.val_check_interval=600",
            "model.attention_dropout=0",
        ]
        run_seqlab("train", *overrides, f"out={run_directory}", "--stale", "keep")
        return run_directory

    def export_reference_weights(self, corpus_directory: Path) -> None:
        """Write the reference run's weights as the Eole model `trained` and the CTranslate2 model `converted`."""
        checkpoint_path = RunDirectory(self.reference_run_directory).best_checkpoint_path
        # A short training run creates the Eole model whose weights are then overwritten.
        steps = 2 * WARM_UP_STEPS
        peers.train_eole(self.work_directory, "transformer", "fp32", {}, model_path="trained", train_steps=steps)
        torch.save(checkpoints.load_checkpoint(checkpoint_path)["state_dict"], corpus_directory / "weights.pt")
        python = peers.install_peer("eole", self.work_directory) / "python"
        run_command(python, peers.SCRIPT_DIRECTORY / "eole_weights.py", cwd=corpus_directory)
        arguments = ["--model_path", "trained", "--output_dir", "converted", "--force"]
        run_command(python, "-m", "ctranslate2.converters.eole_ct2", *arguments, cwd=corpus_directory)

    def build_search_contenders(self, corpus_directory: Path) -> dict[str, Callable[[], Measurements]]:
        """Write the input files, and return a function that measures each toolkit's search at its fastest settings."""
        # The weights expect an end token after each source, and the peers add none.
        for suffix, end_token in [("en", " </s>"), ("plain.en", "")]:
            lines = [line + end_token for line in read_lines(corpus_directory / f"test.{suffix}")]
            write_lines(corpus_directory / f"one.{suffix}", lines[:1])
            write_lines(corpus_directory / f"all.{suffix}", lines)

        def translate_with_seqlab(stem: str) -> CommandResult:
            files = ["--input", corpus_directory / f"{stem}.plain.en", "--output", corpus_directory / "seqlab.out"]
            return run_seqlab("translate", self.reference_run_directory, *files)

        def translate_with_eole(stem: str, **settings: Any) -> CommandResult:
            return peers.translate_with_eole(self.work_directory, corpus_directory / f"{stem}.en", **settings)

        def translate_with_ctranslate2(stem: str, **settings: Any) -> CommandResult:
            return peers.translate_with_ctranslate2(self.work_directory, corpus_directory / f"{stem}.en", **settings)

        eole_candidates = []
        for dtype, batch_size in product(self.dtypes, (64, 256)):
            eole_candidates.append({"dtype": dtype, "batch_size": batch_size})
        ctranslate2_candidates = []
        for batch_size, environment in product((32, 128), CTRANSLATE2_ENVIRONMENTS):
            ctranslate2_candidates.append({"batch_size": batch_size, "environment": environment})

        contenders = {"seqlab": partial(measure_search, translate_with_seqlab)}
        for name, translate, candidates in [
            ("Eole", translate_with_eole, eole_candidates),
            ("CTranslate2", translate_with_ctranslate2, ctranslate2_candidates),
        ]:
            best_settings = select_fastest(name, candidates, partial(measure_search_rate, translate))
            contenders[name] = partial(measure_search, translate, **best_settings)
        return contenders

    def compare_search(self) -> Iterator[Row]:
        """Compare beam search in seqlab, Eole and CTranslate2, all with the same weights."""
        corpus_directory = peers.prepare_corpus(self.work_directory, peers.VOCAB_SIZE)
        self.export_reference_weights(corpus_directory)
        medians = measure_interleaved(self.round_count, self.build_search_contenders(corpus_directory))
        seqlab_median = medians.pop("seqlab")
        seqlab_bleu = self.compute_bleu(list(read_lines(corpus_directory / "seqlab.out")))
        for quantity, title in SEARCH_TITLES.items():
            for name, peer_median in medians.items():
                peer_bleu = self.compute_bleu(peers.read_detokenized(corpus_directory / f"{name.lower()}.out"))
                if abs(seqlab_bleu - peer_bleu) > MAX_BLEU_DIFFERENCE:
                    sys.exit(
                        f"With the same weights, seqlab scores {seqlab_bleu:.1f} BLEU and {name} {peer_bleu:.1f}. "
                        f"The difference exceeds {MAX_BLEU_DIFFERENCE}, so their times are not comparable."
                    )
                yield Row(
                    title,
                    f"{seqlab_median[quantity]:.1f} s ({seqlab_bleu:.1f} BLEU)",
                    f"{name} {peer_median[quantity]:.1f} s ({peer_bleu:.1f})",
                    f"{peer_median[quantity] / seqlab_median[quantity]:.2f}",
                )

    def compare_start_up(self) -> Iterator[Row]:
        """Compare translating one line with importing the libraries that seqlab depends on."""
        input_path = self.scratch_directory / "line"
        write_lines(input_path, ["A dog runs."])

        def measure_seqlab() -> Measurements:
            return {"seconds": run_seqlab("translate", self.reference_run_directory, "--input", input_path).seconds}

        contenders = {
            "seqlab": measure_seqlab,
            "torch": partial(measure_import, "torch"),
            "lightning": partial(measure_import, "lightning"),
        }
        medians = measure_interleaved(self.round_count, contenders)
        seqlab_seconds = medians.pop("seqlab")["seconds"]
        for module, median in medians.items():
            yield Row(
                "Translating one line",
                f"{seqlab_seconds:.1f} s",
                f"`import {module}` {median['seconds']:.1f} s",
                f"{median['seconds'] / seqlab_seconds:.2f}",
            )


COMPARISONS = {
    "transformer": Benchmark.compare_transformer,
    "bahdanau": Benchmark.compare_bahdanau,
    "patchtst": Benchmark.compare_patchtst,
    "memory": Benchmark.compare_memory,
    "score": Benchmark.compare_time_to_score,
    "search": Benchmark.compare_search,
    "start_up": Benchmark.compare_start_up,
    "best": Benchmark.compare_best_score,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORK", help=f"Any of {', '.join(COMPARISONS)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=3, help="The number of measurements behind each median.")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"), help="The directory for peers and runs.")
    arguments = parser.parse_args()
    names = arguments.names
    if not names:
        names = list(COMPARISONS)
    for name in names:
        if name not in COMPARISONS:
            parser.error(f"There is no comparison {name}. Choose from {', '.join(COMPARISONS)}.")

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    work_directory = arguments.out.absolute()
    work_directory.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(work_directory, arguments.rounds)
    print(f"{hardware.describe_hardware('cpu')}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Work | seqlab | Peer | Times better |\n|---|---:|---:|---:|")
    for name in names:
        for row in COMPARISONS[name](benchmark):
            print(f"| {' | '.join(astuple(row))} |", flush=True)


if __name__ == "__main__":
    main()

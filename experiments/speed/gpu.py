"""Speed on one GPU, against the fastest setting of each peer. Each row prints `NAME: ratio X`, where above 1 is faster.

    .venv/bin/python experiments/speed/gpu.py --eole EOLE_VENV/bin [ROW ...]

Each result is saved as it comes, and the same command again measures only the missing rows.
Without a GPU, it rehearses on the CPU with a few updates and no graphs, and its figures mean nothing.
"""

import argparse
import re
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import peers
import sacrebleu
import torch
from bare_loop import DEVICE, measure_seconds
from contender import Contender, ContenderError
from measure import log_progress, run_command, run_seqlab

from seqlab.harness.run.directory import RunDirectory, read_metrics_rows
from seqlab.harness.trainer import checkpoints
from seqlab.utils.files import read_json, write_json, write_text

SCRIPT_DIRECTORY = Path(__file__).absolute().parent
ON_GPU = DEVICE == "cuda"
VOCAB_SIZE = 8000
COMMON = ["data=multi30k", f"data.vocab_size={VOCAB_SIZE}", "trainer.accumulate_grad_batches=1"]
COMMON += ["trainer.average_decay=null", "trainer.gradient_clip_val=1.0", "trainer.precision=bf16-mixed"]
EOLE_RATE = r"/ *(\d+) tok/s"
MAX_BLEU_DIFFERENCE = 1.5  # Between two searches with the same weights.


@dataclass
class Workload:
    overrides: list[str]
    batch_tokens: int
    steps: int
    eole_model: str
    report_steps: int  # A peer reports its rate after so many updates.
    is_transformer: bool = True


WORKLOADS = {
    "reference": Workload(["recipe=reference", "model.attention_dropout=0.0"], 1800, 1000, "transformer", 40),
    "base": Workload(["recipe=base2017", "model.attention_dropout=0.0"], 12_000, 300, "base", 20),
    "bahdanau": Workload(["model=bahdanau", "model.cell=lstm", "optim=adamw"], 1800, 600, "bahdanau", 20, False),
}
ROWS = (*WORKLOADS, "beam")
if not ON_GPU:
    for workload in WORKLOADS.values():
        workload.overrides.append("search.max_length=2")
        workload.batch_tokens, workload.steps, workload.report_steps = 40, 4, 1


def get_overrides(workload: Workload) -> list[str]:
    return [*COMMON, *workload.overrides, f"data.batch_tokens={workload.batch_tokens}"]


def measure_matrix_rate() -> float:
    """Return the operations per second of large bf16 matrix products."""
    size, product_count = 8192 if ON_GPU else 128, 20
    x = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16)

    def multiply() -> None:
        for _ in range(product_count):
            x @ x

    return product_count * 2 * size**3 / min(measure_seconds(multiply) for _ in range(3))


class Benchmark:
    def __init__(self, work: Path, eole_bin: Path, scratch: Path, modes: list[str], timeout: float) -> None:
        self.eole_bin, self.scratch, self.modes, self.timeout = eole_bin, scratch, modes, timeout
        self.data_directory = peers.prepare_corpus(work, VOCAB_SIZE)  # This also fills the token cache.
        self.log_directory = work / "logs"
        self.log_directory.mkdir(exist_ok=True)
        self.contenders: dict[str, dict[str, Contender]] = {row: {} for row in ROWS}
        self.details: dict[str, dict[str, dict[str, object]]] = {row: {} for row in ROWS}

    def start_contender(self, row: str, name: str, command: list[object], **options: object) -> None:
        log_path = self.log_directory / (re.sub(r"\W+", "_", f"{row} {name}") + ".log")
        self.contenders[row][name] = Contender(command, log_path, **options)

    def start_training_peers(self, row: str) -> None:
        workload = WORKLOADS[row]
        modes = self.modes if workload.is_transformer else ["eager"]  # torch.compile does not trace nn.LSTM.
        for mode in modes if workload.is_transformer else []:
            command = [sys.executable, SCRIPT_DIRECTORY / "bare_loop.py", mode, workload.report_steps]
            self.start_contender(row, f"bare loop, {mode}", [*command, *get_overrides(workload)])
        for precision, mode in product(["mixed", "pure bf16"], modes):
            settings = {
                "batch_size": workload.batch_tokens * 2048 // 1800,  # Eole's budget counts padding.
                "train_steps": 100_000,
                "save_checkpoint_steps": 0,
                "attention_dropout": [0.0],
                "log_attention_entropy": False,
                "use_amp": precision == "mixed",
                "torch_compile": mode == "compiled",
            }
            if ON_GPU:
                settings |= {"world_size": 1, "gpu_ranks": [0], "num_workers": 2}
            config = self.data_directory / f"{row} {precision} {mode}.yaml"
            peers.write_eole_config(config, workload.eole_model, "bf16", VOCAB_SIZE, workload.report_steps, **settings)
            command = [self.eole_bin / "eole", "train", "-config", config]
            name = f"Eole, {precision}, {mode}"
            self.start_contender(row, name, command, pattern=EOLE_RATE, directory=self.data_directory)

    def start_searches(self) -> None:
        """Train the reference model, give its weights to Eole, and start a search loop in each toolkit."""
        directory, python = self.data_directory, self.eole_bin / "python"
        run_directory = self.train("beam", WORKLOADS["reference"])
        config = directory / "weights.yaml"
        peers.write_eole_config(config, "transformer", "fp32", VOCAB_SIZE, 1, model_path="trained", train_steps=1)
        run_command(self.eole_bin / "eole", "train", "-config", config, cwd=directory)
        torch.save(
            checkpoints.load_checkpoint(RunDirectory(run_directory).best_checkpoint_path)["state_dict"],
            directory / "weights.pt",
        )
        run_command(python, peers.SCRIPT_DIRECTORY / "eole_weights.py", cwd=directory)
        for name in ("test.en", "test.plain.en", "test.plain.de"):
            lines = (directory / name).read_text("utf-8").splitlines(keepends=True)
            write_text(self.scratch / name, "".join(lines if ON_GPU else lines[:2]))
        (self.scratch / "tokenizer.model").write_bytes((directory / "tokenizer.model").read_bytes())

        command = [sys.executable, SCRIPT_DIRECTORY / "search_loop.py", run_directory, self.scratch / "test.plain.en"]
        self.start_contender("beam", "seqlab", [*command, self.scratch / "seqlab"])
        for batch_size, mode in product([250, 1000], self.modes):
            name = f"Eole, batches of {batch_size}, {mode}"
            command = [python, peers.SCRIPT_DIRECTORY / "eole_search.py", self.scratch / "test.en", self.scratch / name]
            environment = {"EOLE_TORCH_COMPILE": str(int(mode == "compiled"))}
            self.start_contender("beam", name, [*command, batch_size], directory=directory, environment=environment)

    def warm_up(self, row: str) -> None:
        """Start the row's contenders, and suspend each once it has reported. One that fails is recorded and dropped."""
        if row == "beam":
            self.start_searches()
        else:
            self.start_training_peers(row)
        contenders = self.contenders[row]
        with ThreadPoolExecutor(len(contenders)) as pool:
            futures = {name: pool.submit(contender.warm_up, self.timeout) for name, contender in contenders.items()}
        for name, future in futures.items():
            try:
                self.details[row][name] = {"start_seconds": round(future.result())}
            except ContenderError as error:
                self.details[row][name] = {"error": str(error)}
                del contenders[name]

    def train(self, name: str, workload: Workload) -> Path:
        run_directory, steps = self.scratch / f"{name}_run", workload.steps
        length = [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}"]
        length.append(f"trainer.log_every_n_steps={steps // 4}")
        output = run_seqlab("train", *get_overrides(workload), *length, f"out='{run_directory}'").output
        if "without CUDA graphs" in output:
            raise RuntimeError(f"The run did not use CUDA graphs:\n{output}")
        return run_directory

    def measure_training(self, row: str) -> dict[str, object]:
        """Return seqlab's target tokens per second in the second half of a run. The first half has the captures."""
        run_directory = self.train(row, WORKLOADS[row])
        _, half, _, end = read_metrics_rows(run_directory / "metrics.jsonl")
        rate = (end["train/items"] - half["train/items"]) / (end["train/seconds"] - half["train/seconds"])
        # Six operations for each parameter and token, as sources and targets are about as long.
        operation_rate = 6 * read_json(run_directory / "result.json")["parameters"] * rate
        return {
            "rate": rate,
            "capture_seconds": round(half["train/seconds"] - half["train/items"] / rate, 1),
            "matrix_rate_share": round(operation_rate / measure_matrix_rate(), 3),
        }

    def add_bleu_scores(self) -> None:
        references = [(self.scratch / "test.plain.de").read_text("utf-8").splitlines()]
        details = self.details["beam"]
        for name in self.contenders["beam"]:  # seqlab is the first.
            path = self.scratch / name
            lines = path.read_text("utf-8").splitlines() if name == "seqlab" else peers.read_detokenized(path)
            details[name]["bleu"] = round(sacrebleu.corpus_bleu(lines, references).score, 1)
            if abs(details[name]["bleu"] - details["seqlab"]["bleu"]) > MAX_BLEU_DIFFERENCE:
                raise RuntimeError(f"{name} and seqlab have different BLEU scores with the same weights: {details}")

    def measure_row(self, row: str) -> dict[str, object]:
        details = self.details[row]
        for name, contender in self.contenders[row].items():
            details[name]["rate"] = contender.measure_rate()
        if row == "beam":
            self.add_bleu_scores()
        else:
            details["seqlab"] = self.measure_training(row)
        peer_rates = [details[name]["rate"] for name in self.contenders[row] if name != "seqlab"]
        return {"ratio": details["seqlab"]["rate"] / max(peer_rates), "contenders": details}

    def kill_contenders(self, row: str) -> None:
        for contender in self.contenders[row].values():
            contender.kill()


def measure_rows(benchmark: Benchmark, rows: list[str], results: dict, results_path: Path) -> None:
    """Add each of `rows` to `results`, and save them to `results_path`. A row that fails does not stop the others."""
    try:
        with ThreadPoolExecutor(len(ROWS)) as pool:  # Nothing is timed yet.
            warm_ups = {row: pool.submit(benchmark.warm_up, row) for row in rows}
        for row in rows:
            try:
                warm_ups[row].result()
                results[row] = benchmark.measure_row(row)
                write_json(results_path, results)
            except (Exception, SystemExit):
                log_progress(f"{row} failed with {benchmark.details[row]}:\n{traceback.format_exc()}")
                benchmark.kill_contenders(row)
    finally:
        for row in rows:
            benchmark.kill_contenders(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Any of {', '.join(ROWS)}. Default: all.")
    parser.add_argument("--work", type=Path, default=Path("runs/speed"), help="For Eole, the logs and the results.")
    parser.add_argument("--eole", type=Path, required=True, help="The bin directory of an environment with Eole 0.7.5.")
    parser.add_argument("--eager", action="store_true", help="Do not also compile Eole and the bare loop.")
    parser.add_argument("--timeout", type=float, default=600, help="Seconds for a peer to start and compile.")
    arguments = parser.parse_args()
    rows, work = arguments.rows or list(ROWS), arguments.work.absolute()
    for row in rows:
        if row not in ROWS:
            parser.error(f"There is no row {row}. Choose from {', '.join(ROWS)}.")
    print(torch.cuda.get_device_name() if ON_GPU else "A rehearsal on the CPU", "with torch", torch.__version__)

    results_path = work / f"{DEVICE}.json"
    results = read_json(results_path) if results_path.exists() else {}
    missing_rows = [row for row in rows if row not in results]
    if missing_rows:
        modes = ["eager"] if arguments.eager else ["eager", "compiled"]
        with tempfile.TemporaryDirectory() as scratch:
            benchmark = Benchmark(work, arguments.eole.absolute(), Path(scratch), modes, arguments.timeout)
            measure_rows(benchmark, missing_rows, results, results_path)
    for row in rows:
        if row in results:
            print(f"{row}: ratio {results[row]['ratio']:.2f}")
            for name, details in results[row]["contenders"].items():
                print(f"  {name}: {details}")
    sys.exit(not results.keys() >= set(rows))


if __name__ == "__main__":
    main()

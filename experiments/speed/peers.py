"""Other toolkits (peers), each in a separate virtual environment, and configured for the same workloads as seqlab."""

import json
import re
import statistics
import subprocess
from collections import Counter
from functools import cache
from pathlib import Path

import sentencepiece
import torch
from measure import MEASURED_STEPS, WARM_UP_STEPS, CommandResult, TrainingResult, run_command, write_lines

from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment
from seqlab.utils.files import write_text

SCRIPT_DIRECTORY = Path(__file__).absolute().parent / "in_peer"
PYTHON = "python3.12"  # Eole and neuralforecast need libraries that have no builds for the newest Python.
# Eole and JoeyNMT each have an undeclared dependency.
PACKAGES = {
    "eole": ["eole==0.6.4", "ctranslate2==4.9.6", "aiohttp"],
    "joeynmt": ["joeynmt==2.3.0", "importlib_metadata", "sentencepiece==0.2.0"],
    "neuralforecast": ["neuralforecast==3.3.0"],
}
# With these variables, glibc keeps freed memory. seqlab configures that for itself, so the peers may have it too.
MALLOC_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
VOCAB_SIZE = 8000
SMALL_VOCAB_SIZE = 4000
SPECIAL_TOKEN_COUNT = 4

_TIED_EMBEDDINGS = {"share_embeddings": True, "share_decoder_embeddings": True}
EOLE_MODELS = {
    "transformer": {
        **_TIED_EMBEDDINGS,
        "generator_bias": False,
        "hidden_size": 256,
        "architecture": "transformer",
        "layers": 3,
        "heads": 4,
        "transformer_ff": 1024,
        "embeddings": {"word_vec_size": 256, "position_encoding_type": "SinusoidalInterleaved"},
    },
    "base": {
        **_TIED_EMBEDDINGS,
        "generator_bias": False,
        "hidden_size": 512,
        "architecture": "transformer",
        "layers": 6,
        "heads": 8,
        "transformer_ff": 2048,
        "embeddings": {"word_vec_size": 512, "position_encoding_type": "SinusoidalInterleaved"},
    },
    "bahdanau": {
        **_TIED_EMBEDDINGS,
        "generator_bias": False,
        "hidden_size": 256,
        "layers": 1,
        "input_feed": 1,
        "embeddings": {"word_vec_size": 256},
        "encoder": {"encoder_type": "brnn", "rnn_type": "LSTM"},
        "decoder": {"decoder_type": "rnn", "rnn_type": "LSTM", "global_attention": "mlp"},
    },
    "small": {  # The size of `recipe=multi30k_fast`.
        **_TIED_EMBEDDINGS,
        "hidden_size": 128,
        "architecture": "transformer",
        "layers": 2,
        "heads": 4,
        "transformer_ff": 384,
        "embeddings": {"word_vec_size": 128, "position_encoding_type": "Rotary"},
        "rope_config": {"rotary_interleave": False},  # Rotary positions crash without this entry.
    },
}
EOLE_TRAINING = {
    "model_path": "scratch",
    "train_steps": WARM_UP_STEPS + MEASURED_STEPS,
    "num_workers": 0,
    "batch_type": "tokens",
    "batch_size": 2048,  # Eole counts padding, so this gives about 1,800 real target tokens.
    "bucket_size": 29_000,
    "normalization": "tokens",
    "optim": "adamw",
    "learning_rate": 2e-3,
    "weight_decay": 0.05,
    "adam_beta2": 0.98,
    "max_grad_norm": 1.0,
    "decay_method": "cosine",
    "warmup_steps": 5,
    "param_init_method": "xavier_uniform",
    "label_smoothing": 0.1,
    "dropout": [0.1],
    "attention_dropout": [0.1],
    "self_attn_backend": "pytorch",
}
# Overrides of EOLE_TRAINING for the model "small": the best of four candidates, by validation BLEU.
EOLE_SMALL_TRAINING = {
    "train_steps": 2600,
    "warmup_steps": 260,
    "batch_size": 1700,
    "learning_rate": 4e-3,
    "weight_decay": 0.15,
    "attention_dropout": [0.0],
}

_JOEYNMT_TEXT = {"level": "word", "max_length": 256, "voc_file": "vocabulary"}
_JOEYNMT_STACK = {
    "type": "transformer",
    "num_layers": 3,
    "num_heads": 4,
    "hidden_size": 256,
    "ff_size": 1024,
    "dropout": 0.1,
    "layer_norm": "pre",
    "embeddings": {"embedding_dim": 256, "scale": True},
}
JOEYNMT_CONFIG = {
    "name": "reference",
    "model_dir": "joeynmt",
    "use_cuda": False,
    "training": {
        "optimizer": "adamw",
        "learning_rate": 2e-3,
        "adam_betas": [0.9, 0.98],
        "weight_decay": 0.05,
        "batch_type": "token",
        "batch_size": 4096,  # JoeyNMT does not sort batches by length, so more of these tokens are padding.
        "normalization": "tokens",
        "label_smoothing": 0.1,
        "scheduling": "warmupinversesquareroot",
        "clip_grad_norm": 1.0,
        "updates": 3 * WARM_UP_STEPS,
        "logging_freq": WARM_UP_STEPS,
        "overwrite": True,
    },
    "testing": {},
    "data": {
        "train": "train",
        "dev": "test",
        "src": _JOEYNMT_TEXT | {"lang": "en"},
        "trg": _JOEYNMT_TEXT | {"lang": "de"},
    },
    "model": {"tied_embeddings": True, "tied_softmax": True, "encoder": _JOEYNMT_STACK, "decoder": _JOEYNMT_STACK},
}


def install_peer(peer: str, work_directory: Path) -> Path:
    """Install `peer` once, with the newest torch that it accepts, and return its environment's `bin` directory."""
    venv_directory = work_directory / peer
    marker_path = venv_directory / ".installed"
    if not marker_path.exists():
        subprocess.run([PYTHON, "-m", "venv", venv_directory], check=True)
        subprocess.run([venv_directory / "bin/pip", "install", "--quiet", *PACKAGES[peer]], check=True)
        marker_path.touch()
    return venv_directory / "bin"


@cache
def prepare_corpus(work_directory: Path, vocab_size: int) -> Path:
    """Write Multi30k, tokenised by seqlab and as plain text, with its vocabulary. Return the directory."""
    data = Experiment(compose(["recipe=reference", f"data.vocab_size={vocab_size}"])).data
    data.load()
    directory = work_directory / f"pieces{vocab_size}"
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=data.loaded_tokenizer.model)
    train_counts = Counter()
    for split in ("train", "test"):
        sources, targets = zip(*data.read(split), strict=True)
        for language, lines in [("en", list(sources)), ("de", list(targets))]:
            tokenized_lines = []
            for tokens in tokenizer.encode(lines, out_type=str):
                tokenized_lines.append(" ".join(tokens))
                if split == "train":
                    train_counts.update(tokens)
            write_lines(directory / f"{split}.{language}", tokenized_lines)
            write_lines(directory / f"{split}.plain.{language}", lines)
    # Unused tokens are included, so that all output layers have the same size. Each peer adds its special tokens.
    vocabulary = tokenizer.id_to_piece(list(range(SPECIAL_TOKEN_COUNT, len(tokenizer))))
    write_lines(directory / "counts", [f"{token}\t{train_counts[token] + 1}" for token in vocabulary])
    write_lines(directory / "vocabulary", vocabulary)
    (directory / "tokenizer.model").write_bytes(data.loaded_tokenizer.model)
    return directory


def read_detokenized(path: Path) -> list[str]:
    """Read a peer's output at `path`, and detokenise it with the tokenizer.model in the same directory."""
    tokenizer = sentencepiece.SentencePieceProcessor(str(path.with_name("tokenizer.model")))
    lines = path.read_text("utf-8").removesuffix("\n").split("\n")
    return [tokenizer.decode(line.split()) for line in lines]


def write_eole_config(
    path: Path, model: str, dtype: str, vocab_size: int, report_every: int, **overrides: object
) -> None:
    """Write a training config to `path`, in the corpus directory. `overrides` replace entries of EOLE_TRAINING."""
    config = {
        "seed": 1,
        "share_vocab": True,
        "src_vocab": "counts",
        "overwrite": True,
        "report_every": report_every,
        "src_vocab_size": vocab_size,
        "tgt_vocab_size": vocab_size,
        "data": {"multi30k": {"path_src": "train.en", "path_tgt": "train.de"}},
        "training": {**EOLE_TRAINING, "compute_dtype": dtype, **overrides},
        "model": EOLE_MODELS[model],
    }
    write_text(path, json.dumps(config))


def train_eole(
    work_directory: Path,
    model: str,
    dtype: str,
    environment: dict[str, str],
    vocab_size: int = VOCAB_SIZE,
    **overrides: object,
) -> TrainingResult:
    """Train EOLE_MODELS[model]. The rate is in target tokens per second."""
    corpus_directory = prepare_corpus(work_directory, vocab_size)
    write_eole_config(corpus_directory / "eole.yaml", model, dtype, vocab_size, WARM_UP_STEPS, **overrides)
    eole = install_peer("eole", work_directory) / "eole"
    result = run_command(eole, "train", "-config", "eole.yaml", cwd=corpus_directory, environment=environment)
    reports = re.findall(r"bsz: *\d+/ *(\d+)/.*?/ *(\d+) tok/s", result.output)
    token_counts = []
    rates = []
    for token_count, rate in reports[1:]:  # The first report covers the warm-up.
        token_counts.append(int(token_count))
        rates.append(int(rate))
    return TrainingResult(statistics.harmonic_mean(rates, weights=token_counts), result)


def translate_with_eole(work_directory: Path, source_path: Path, dtype: str, batch_size: int) -> CommandResult:
    """Translate `source_path` to eole.out, with the model `trained` in the same directory."""
    config = {
        "model_path": "trained",
        "src": str(source_path),
        "output": "eole.out",
        "compute_dtype": dtype,
        "beam_size": 5,
        "batch_size": batch_size,
        "batch_type": "sents",
        "self_attn_backend": "pytorch",
    }
    corpus_directory = source_path.parent
    write_text(corpus_directory / "predict.yaml", json.dumps(config))
    eole = install_peer("eole", work_directory) / "eole"
    return run_command(eole, "predict", "-config", "predict.yaml", cwd=corpus_directory, environment=MALLOC_ENVIRONMENT)


def translate_with_ctranslate2(
    work_directory: Path, source_path: Path, batch_size: int, environment: dict[str, str]
) -> CommandResult:
    """Translate `source_path` to ctranslate2.out, with the model `converted` in the corpus directory."""
    python = install_peer("eole", work_directory) / "python"
    command = [python, SCRIPT_DIRECTORY / "ctranslate2_search.py", source_path, batch_size, torch.get_num_threads()]
    corpus_directory = prepare_corpus(work_directory, VOCAB_SIZE)
    return run_command(*command, cwd=corpus_directory, environment=MALLOC_ENVIRONMENT | environment)


def train_joeynmt(work_directory: Path) -> TrainingResult:
    """Train the reference Transformer. The rate is in target tokens per second."""
    corpus_directory = prepare_corpus(work_directory, VOCAB_SIZE)
    write_text(corpus_directory / "joeynmt.yaml", json.dumps(JOEYNMT_CONFIG))
    python = install_peer("joeynmt", work_directory) / "python"
    command = [python, "-m", "joeynmt", "train", "joeynmt.yaml", "--skip-test"]
    result = run_command(*command, cwd=corpus_directory, environment=MALLOC_ENVIRONMENT)
    rates = re.findall(r"Tokens per Sec: *(\d+)", result.output)[1:]  # The first report covers the warm-up.
    return TrainingResult(statistics.harmonic_mean(map(int, rates)), result)


def train_neuralforecast(work_directory: Path, precision: str, environment: dict[str, str]) -> TrainingResult:
    """Train PatchTST on ETTh1. The rate is in single-column windows per second."""
    csv_path = Experiment(compose(["data=etth1"])).data.get_path()
    python = install_peer("neuralforecast", work_directory) / "python"
    command = [python, SCRIPT_DIRECTORY / "neuralforecast_train.py", csv_path, precision, WARM_UP_STEPS, MEASURED_STEPS]
    result = run_command(*command, cwd=work_directory, environment=environment)
    rate = float(re.search(r"windows a second: (\S+)", result.output)[1])
    return TrainingResult(rate, result)

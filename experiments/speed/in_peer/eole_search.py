"""Eole's form of search_loop.py, in float32: eole_search.py INPUT OUTPUT BATCH_SIZE. Runs in Eole's environment."""

import sys
import time
from pathlib import Path

import torch
from eole.config.run import PredictConfig
from eole.predict.engine import InferenceEnginePY

input_path, output_path, batch_size = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
# The weights expect an end token after each source, and Eole adds none.
lines = [f"{line} </s>" for line in input_path.read_text("utf-8").splitlines()]
config = PredictConfig(
    model_path="trained",
    src=str(input_path),
    compute_dtype="fp32",
    beam_size=5,
    max_length=128,
    batch_size=batch_size,
    batch_type="sents",
    self_attn_backend="pytorch",
    gpu_ranks=[0] if torch.cuda.is_available() else [],
)
engine = InferenceEnginePY(config)
while True:
    start = time.perf_counter()
    outputs = engine.infer_list(lines)[-1]
    rate = len(lines) / (time.perf_counter() - start)
    if not output_path.exists():
        output_path.write_text("".join(f"{best}\n" for best, *_ in outputs), "utf-8")
    print(f"rate: {rate}", flush=True)

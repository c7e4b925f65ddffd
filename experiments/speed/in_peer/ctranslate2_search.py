"""Translate with beam 5 in float32: ctranslate2_search.py INPUT BATCH_SIZE WORKER_COUNT. Runs in Eole's environment."""

import sys
from pathlib import Path

sys.modules["torch"] = None  # Blocks the import of torch, which only CTranslate2's converters need.

import ctranslate2  # noqa: E402

input_path, batch_size, worker_count = sys.argv[1:]
translator = ctranslate2.Translator(
    "converted", compute_type="float32", inter_threads=int(worker_count), intra_threads=1
)
sources = [line.split() for line in Path(input_path).read_text("utf-8").splitlines()]
results = translator.translate_batch(sources, max_batch_size=int(batch_size), beam_size=5)
with Path("ctranslate2.out").open("w", encoding="utf-8") as file:
    for result in results:
        file.write(" ".join(result.hypotheses[0]) + "\n")

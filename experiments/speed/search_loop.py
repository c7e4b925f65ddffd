"""Translate a file with beam 5 until killed, and print the sentences per second: search_loop.py RUN INPUT OUTPUT"""

import sys
import time
from pathlib import Path

import seqlab

run_directory, input_path, output_path = map(Path, sys.argv[1:])
run, lines = seqlab.load(run_directory), input_path.read_text("utf-8").splitlines()
while True:
    start = time.perf_counter()
    outputs = run.translate(lines, beam=5)
    rate = len(lines) / (time.perf_counter() - start)
    if not output_path.exists():
        output_path.write_text("".join(f"{line}\n" for line in outputs), "utf-8")
    print(f"rate: {rate}", flush=True)

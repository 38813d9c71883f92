"""How fast `ballast prepare` is, and how it scales."""

import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from bench.checkpoints import MEASURE
from bench.runs import DEMO_DATA, MODEL, Bench, execute, mebibytes, read_lines

MEGABYTE = 10**6
ROW_TOKENS = 2048

# In batches, so that the fast tokenizer uses every core. Loading isn't timed, and it labels, packs and saves nothing.
PEER = """
import itertools, json, sys, time, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
began, tokens = time.perf_counter(), 0
with open(sys.argv[2]) as lines:
    for batch in itertools.batched(lines, 1000):
        encoded = tokenizer.apply_chat_template([json.loads(line)["messages"] for line in batch], return_dict=True)
        tokens += sum(map(len, encoded["input_ids"]))
print(time.perf_counter() - began, tokens)
"""


@dataclass
class Prepared:
    seconds: float
    peak_bytes: int
    samples: int
    tokens: int
    percent_full: float


def repeat(source: Path, path: Path, size: int) -> Path:
    """The source's conversations over and over, up to `size` bytes."""
    text = "".join(json.dumps(record) + "\n" for record in read_lines(source))
    with path.open("w") as file:
        for _ in range(max(1, round(size / len(text)))):
            file.write(text)
    return path


def run_ballast(bench: Bench, data: Path, offline: bool = True) -> Prepared:
    datasets = [{"path": str(data), "type": "chat_template"}]
    config = bench.config({"datasets": datasets, "sequence_len": ROW_TOKENS, "sample_packing": True})
    script = (
        f'{"HF_HUB_OFFLINE=1" if offline else ""} ballast prepare "$0" 2>"$0.log" || {{ cat "$0.log" >&2; exit 1; }}'
    )
    shown = execute(sys.executable, "-S", "-c", MEASURE, "sh", "-c", script, config)
    shutil.rmtree(bench.folder / "prepared")
    report = Path(f"{config}.log").read_text()
    [(samples, tokens, full)] = re.findall(r"Training: (\d+) samples, (\d+) tokens, \d+ rows, ([\d.]+)% full", report)
    seconds, peak = shown.split()[-2:]
    return Prepared(float(seconds), int(peak), int(samples), int(tokens), float(full))


def prepare(bench: Bench) -> None:
    """`ballast prepare` on 50 and 500 MB of conversations, beside apply_chat_template; takes 3 GB of disk"""
    source = (bench.data or DEMO_DATA).resolve()
    full = run_ballast(bench, source, offline=False).percent_full  # which also downloads the model
    line = f"rows of {ROW_TOKENS} tokens from {source.name} are {full}% full"
    # The demo's data is too little to fill its rows, and its samples too short to stand for real ones in memory.
    bench.report(f"{line}; the target is 96% for GSM8K, given with --data", full >= 96 or bench.data is None)

    data = bench.folder / "data.jsonl"
    small = run_ballast(bench, repeat(source, data, 50 * MEGABYTE))
    seconds, tokens = execute(sys.executable, "-c", PEER, MODEL, data).split()[-2:]
    bench.report(f"{small.tokens:,} tokens, and {int(tokens):,} from transformers", small.tokens == int(tokens))
    ratio = float(seconds) / small.seconds
    line = (
        f"50 MB on {len(os.sched_getaffinity(0))} cores: {small.seconds:.1f} s, and transformers {float(seconds):.1f} s"
    )
    bench.report(f"{line}: {ratio:.1f} times as fast; the target is 3", ratio >= 3)

    large = run_ballast(bench, repeat(source, data, 500 * MEGABYTE))
    growth = (large.seconds / large.tokens) / (small.seconds / small.tokens)
    line = f"500 MB: {large.seconds:.1f} s, or {growth:.2f} times as long for each token"
    bench.report(f"{line}; the target is under 1.2", growth < 1.2)
    each = (large.peak_bytes - small.peak_bytes) / (large.samples - small.samples)
    line = f"peak memory: {mebibytes(small.peak_bytes)} for 50 MB, {mebibytes(large.peak_bytes)} for 500 MB"
    line += f", or {each:.0f} bytes for each further sample; the target is under 1.5 times as much for GSM8K"
    bench.report(line, large.peak_bytes < 1.5 * small.peak_bytes or bench.data is None)

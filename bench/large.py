"""Jobs that are too large for one rank's memory: rows that ranks share, and state on a disk."""

import os
import statistics
import time
from pathlib import Path

import transformers

from bench import peers
from bench.peer_job import PeerJob
from bench.runs import Bench, Run, execute, mebibytes, on_two_cores


def random_llama(folder: Path, width: int, layers: int) -> str:
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": 1000}
    config = transformers.LlamaConfig(num_attention_heads=16, num_key_value_heads=4, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def shared_rows(bench: Bench) -> None:
    """one row of 16,384 tokens on 1, 2 and 4 ranks of one thread: a rank's activations, and the step"""
    usual = {"base_model": random_llama(bench.folder / "model", 512, 2), "global_batch_size": 1}
    usual |= {"gradient_checkpointing": False, "sharding": "full", "keep_gathered": False}

    def train(ranks: int, tokens: int) -> Run:
        settings = {"context_parallel_size": ranks, "max_steps": 1, "mlp_tile_tokens": tokens}
        return bench.train(ranks, usual | settings | bench.random_rows(1, tokens, 1000), on_two_cores())

    runs = {ranks: train(ranks, 16384) for ranks in (1, 2, 4)}
    # What a row adds to the resident memory of the same job with a few tokens.
    added = {n: run.largest("peak_host_bytes") - train(n, 16).largest("peak_host_bytes") for n, run in runs.items()}
    for ranks, size in added.items():
        excess = size * ranks / added[1]
        bench.report(f"on {ranks}: {mebibytes(size)}, {excess:.2f} times 1/N; the target is 1.25", excess <= 1.25)
    pairs = [(runs[1], runs[2]), *((train(1, 16384), train(2, 16384)) for _ in range(2))]
    seconds = [[run.steps[0]["step_seconds"] for run in pair] for pair in pairs]
    gain = statistics.median(one / two for one, two in seconds)
    bench.report(", ".join(f"{one:.1f} s and {two:.1f} s" for one, two in seconds))
    bench.report(f"two ranks are {gain:.2f} times as fast; the target is 1.7", gain >= 1.7)


def disk_rates(folder: Path, size: int) -> tuple[float, float]:
    """The most bytes a second that dd reads, and writes over what is there, past the page cache, in three tries."""
    file = folder / "rates"

    def rate(*words: str) -> float:
        began = time.perf_counter()
        execute("dd", "bs=64M", f"count={size >> 26}", *words)
        return (size >> 26 << 26) / (time.perf_counter() - began)

    writing = ("if=/dev/zero", f"of={file}", "oflag=direct", "conv=notrunc")
    tries = [(rate(*writing), rate(f"if={file}", "of=/dev/null", "iflag=direct")) for _ in range(3)]
    written, read = map(max, zip(*tries, strict=True))
    file.unlink()
    return read, written


def from_disk(bench: Bench) -> None:
    """a full fine-tune of 240M weights from the disk under $TMPDIR, in host memory of a quarter of its state"""
    model = random_llama(bench.folder / "model", 1024, 16)
    weights = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    state = 4 * weights
    rows = bench.random_rows(2, 8, 1000)
    places = {"folder": str(bench.folder), "parameters": "nvme", "optimizer": "nvme"}
    settings = rows | {"base_model": model, "offload": places, "max_steps": 6, "global_batch_size": 2}
    limit = [
        "env",
        "SLURMD_NODENAME=here",
        f"SLURM_MEM_PER_NODE={state // 4 >> 20}",
        f"OMP_NUM_THREADS={os.cpu_count()}",
    ]
    run = bench.train(1, settings, limit)
    read, written = disk_rates(bench.folder, state)
    peak = run.largest("peak_host_bytes")
    bench.report(f"{mebibytes(state)} of state in {mebibytes(peak)}: {state / peak:.1f} times", 4 * peak <= state)
    # Both passes read the weights, and the gradients are written. The update reads four arrays and writes three.
    least = 6 * weights / read + 4 * weights / written
    seconds = [step["step_seconds"] for step in run.steps[1:]]
    step = statistics.median(seconds)
    bench.report(f"the disk reads {read / 1e9:.2f} GB/s and writes {written / 1e9:.2f}, which allows {least:.2f} s")
    spread = f"{step:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    bench.report(f"a step takes {spread}: {least / step:.0%} of that rate; the target is 80%", least / step >= 0.8)
    job = PeerJob("DeepSpeed", model, rows["datasets"][0]["path"], steps=4, disk=str(bench.folder))
    peer = peers.measure(bench, job)
    bench.report(f"DeepSpeed on 2 ranks: {peer.spread}, in {mebibytes(peer.peak_bytes)} each")

"""What saving and consolidating cost."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers

from bench import peers
from bench.memory import generate_model
from bench.peer_job import PeerJob
from bench.runs import BUILD, ROOT, Bench, Settings, execute, mebibytes

# A child starts with its parent's peak memory, so the parent must be small.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def saves(bench: Bench) -> None:
    """how long a save of the full model holds up 2 ranks, a row of 512 tokens each, beside FSDP2 and DeepSpeed"""
    every = {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 1, "max_steps": 23}
    model, rows = peers.model_in_fp32(bench), bench.random_rows(8, 512)
    steps = bench.train(2, rows | every | {"global_batch_size": 2}).steps[4:]
    waits = [sum(step.get("save_wait_seconds", 0) for step in steps[at : at + 4]) for at in range(0, len(steps), 4)]
    after = statistics.median(step["step_seconds"] for step in steps[::4])
    usual = statistics.median(step["step_seconds"] for step in steps[2::4] + steps[3::4])
    blocked = max(waits)
    bench.report(f"Ballast blocks for {blocked:.4f} s, at worst of {len(waits)} saves")
    bench.report(f"the next step takes {after:.2f} s, and others {usual:.2f} s: {after / usual - 1:+.0%}")
    for peer in peers.NAMES:
        job = PeerJob(peer, model, rows["datasets"][0]["path"], steps=3, saves=True)
        seconds = statistics.median(peers.measure(bench, job).save_seconds)
        line = f"{peer} blocks for {seconds:.2f} s: a ratio of {blocked / seconds:.4f}; the target is under 0.1"
        bench.report(line, blocked < seconds / 10)


def make_checkpoint(folder: Path, model: Path, ranks: int, lora_rank: int) -> None:
    with torch.device("meta"):
        network = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(model))
        if lora_rank:
            network = peft.get_peft_model(network, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    lines = "".join(
        f"{name.replace('.default', '')} {' '.join(map(str, tensor.shape))}\n"
        for name, tensor in network.named_parameters()
        if tensor.requires_grad
    )
    words = [BUILD / "bench/make_checkpoint", folder, model, ranks, lora_rank]
    subprocess.run([str(word) for word in words], input=lines, text=True, check=True)


def consolidate(bench: Bench, model: Path, ranks: int, lora_rank: int, *options: str) -> tuple[float, int]:
    """Seconds and peak resident bytes, with none of the checkpoint in the page cache."""
    run, output = bench.folder / "run", bench.folder / "output"
    make_checkpoint(run, model, ranks, lora_rank)
    for shard in run.rglob("*.h5"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    shown = execute(sys.executable, "-S", "-c", MEASURE, "ballast", "consolidate", run, "-o", output, *options)
    assert json.loads((output / "ballast.json").read_text())["step"] == 1
    for folder in (run, output):
        shutil.rmtree(folder)
    seconds, peak = shown.split()[-2:]
    return float(seconds), int(peak)


def consolidation(bench: Bench) -> None:
    """time and peak memory of `ballast consolidate`, from checkpoints of noise; takes 12 GB of disk"""
    seconds, peak = consolidate(bench, ROOT / "configs/recipes/shapes/llama-2-70b", 64, 16)
    line = f"a rank-16 adapter of Llama 2 70B from 64 shards: {seconds:.1f} s, {mebibytes(peak)}"
    bench.report(f"{line}; the target is under 5 s and 200 MiB", seconds < 5 and peak < 200 * 2**20)

    # Its embedding alone is 1 GiB in fp32.
    shape: Settings = {"hidden_size": 2048, "intermediate_size": 5632, "head_dim": 64}
    peaks: dict[str, list[int]] = {"a full model": [], "--merge": []}
    for layers in (2, 20):
        model = bench.folder / f"model-{layers}"
        generate_model(model, "llama-3.1-8b", shape | {"num_hidden_layers": layers})
        peaks["a full model"].append(consolidate(bench, model, 8, 0)[1])
        peaks["--merge"].append(consolidate(bench, model, 8, 16, "--merge")[1])
    for name, (few, many) in peaks.items():
        line = f"{name}: {mebibytes(few)} with 2 layers, {mebibytes(many)} with 20"
        bench.report(f"{line}; the target is under 512 MiB, and within 10%", many < min(512 * 2**20, 1.1 * few))

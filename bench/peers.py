"""Starts peer_rank.py under FSDP2 or DeepSpeed."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from bench.peer_job import Figures, PeerJob
from bench.runs import BUILD, MODEL, Bench, execute, on_two_cores

NAMES = ("FSDP2", "DeepSpeed")
DEEPSPEED = "deepspeed==0.20.3"
KEEP_HEAP = "GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"


def python_with_deepspeed() -> Path:
    """In a small environment on top of this one, since no test needs it."""
    folder = BUILD / DEEPSPEED.replace("==", "-")
    if not (folder / "installed").exists():
        execute(sys.executable, "-m", "venv", "--system-site-packages", folder)
        execute(folder / "bin/python", "-m", "pip", "install", DEEPSPEED)
        (folder / "installed").touch()
    return folder / "bin/python"


def model_in_fp32(bench: Bench) -> str:
    """Ballast would keep frozen weights in their files' bf16, and so have less to hold and gather than the peers."""
    folder = bench.folder / "fp32"
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(folder)
    return str(folder)


def with_torchrun(*words: object) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    execute(*on_two_cores(), *launcher, "--no-python", *words)


def measure(bench: Bench, job: PeerJob, start_ranks: Callable[..., object] = with_torchrun) -> Figures:
    python = python_with_deepspeed() if job.peer == "DeepSpeed" else Path(sys.executable)
    bench.configs += 1
    job_file = bench.folder / f"peer-{bench.configs}.json"
    job_file.write_text(json.dumps(vars(job)))
    launched = time.time()
    start_ranks("env", *[KEEP_HEAP] * job.keeps_heap, python, "-m", "bench.peer_rank", job_file)
    figures = Figures(**json.loads(job_file.with_suffix(".figures").read_text()))
    figures.first_step_began -= launched
    return figures

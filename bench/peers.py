"""Starts peer_rank.py under FSDP2 or DeepSpeed."""

import json
import sys
from pathlib import Path

from bench.runs import BUILD, MODEL, Bench, execute

NAMES = ("FSDP2", "DeepSpeed")
DEEPSPEED = "deepspeed==0.20.3"


def python_with_deepspeed() -> Path:
    """In a small environment on top of this one, since no test needs it."""
    folder = BUILD / DEEPSPEED
    if not (folder / "installed").exists():
        execute(sys.executable, "-m", "venv", "--system-site-packages", folder)
        execute(folder / "bin/python", "-m", "pip", "install", DEEPSPEED)
        (folder / "installed").touch()
    return folder / "bin/python"


def measure(bench: Bench, peer: str) -> dict[str, float]:
    python = python_with_deepspeed() if peer == "DeepSpeed" else Path(sys.executable)
    folder = bench.folder / peer
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    execute(python, *launcher, "-m", "bench.peer_rank", peer, MODEL, folder)
    figures: dict[str, float] = json.loads((folder / "figures.json").read_text())
    return figures

import argparse
import sys
import tempfile
from pathlib import Path

import transformers

from bench import (
    beside_peers,
    busy_queue,
    ceilings,
    checkpoints,
    generation,
    gpu,
    gpu_kernels,
    gpu_peaks,
    gpu_profile,
    large,
    memory,
    mirror,
    mixing,
    preferences,
    prepare,
    quality,
    restarts,
    speed,
)
from bench.runs import Bench

BENCHMARKS = {
    "full": beside_peers.full,
    "lora": beside_peers.lora,
    "chat": beside_peers.chat,
    "slow-link": beside_peers.slow_link,
    "adamw": ceilings.adamw,
    "earlier": speed.earlier,
    "qlora-speed": speed.qlora_speed,
    "experts": mixing.experts,
    "delta-net": mixing.delta_net,
    "scaling": speed.scaling,
    "straggler": speed.straggler,
    "gpu-kernels": gpu_kernels.kernels,
    "gpu-lora": gpu.lora,
    "gpu-qlora": gpu.qlora,
    "gpu-full": gpu.full,
    "gpu-experts": gpu.experts,
    "gpu-hybrid": gpu.hybrid,
    "gpu-peaks": gpu_peaks.peaks,
    "gpu-profile": gpu_profile.profile,
    "sharding": memory.sharding,
    "real-size": memory.real_size,
    "shared-rows": large.shared_rows,
    "disk": large.from_disk,
    "saves": checkpoints.saves,
    "consolidation": checkpoints.consolidation,
    "restarts": restarts.restarts,
    "mirror": mirror.mirror,
    "joining": restarts.joining,
    "busy-queue": busy_queue.busy_queue,
    "prepare": prepare.prepare,
    "generate": generation.generation,
    "demo": quality.demo,
    "dpo": preferences.dpo,
    "demo-dpo": preferences.demo_dpo,
    "precision": quality.precision,
    "qlora": quality.qlora,
}
GPU = ["gpu-kernels", "gpu-lora", "gpu-qlora", "gpu-full", "gpu-experts", "gpu-hybrid"]


def main() -> int:
    listing = "\n".join(f"  {name:<15}{benchmark.__doc__}" for name, benchmark in BENCHMARKS.items())
    listing += f"\n  {'gpu':<15}{', '.join(GPU)}; without a GPU, each is rehearsed on tiny shapes"
    parser = argparse.ArgumentParser("./run bench", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="those to run; all but real-size if none is named")
    parser.add_argument(
        "--data", type=Path, help="conversations for `chat`, `dpo`, `generate` and `prepare`, in place of the demo's"
    )
    arguments = parser.parse_args()
    names = [part for name in arguments.names for part in (GPU if name == "gpu" else [name])]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"{', '.join(sorted(unknown))}: choose from gpu, {', '.join(BENCHMARKS)}")

    transformers.logging.disable_progress_bar()
    missed = 0
    for name in names or [name for name in BENCHMARKS if name != "real-size"]:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="ballast-bench-") as folder:
            bench = Bench(Path(folder), arguments.data)
            BENCHMARKS[name](bench)
            missed += bench.missed
    return 1 if missed else 0


sys.exit(main())

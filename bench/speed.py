"""How fast Ballast trains."""

import os
import statistics
import subprocess

from bench.memory import generate_model
from bench.runs import DEMO_DATA, LORA, Bench, Settings, execute, mebibytes


def chat(bench: Bench) -> None:
    """tokens a second and peak memory: LoRA on conversations, 2 ranks, a packed row of 512 tokens each"""
    data = {"path": str((bench.data or DEMO_DATA).resolve()), "type": "chat_template"}
    run = bench.train(2, LORA | {"datasets": [data], "sequence_len": 512, "sample_packing": True, "max_steps": 12})
    execute("ballast", "consolidate", run.folder, "-o", bench.folder / "adapter")
    rates = [step["tokens_per_second"] for step in run.steps[1:]]
    bench.report(f"{statistics.median(rates):.0f} tokens/s, from {min(rates):.0f} to {max(rates):.0f}")
    peak, planned = run.largest("peak_host_bytes"), run.largest("planned_host_bytes")
    bench.report(f"{mebibytes(peak)} resident on a rank, of {mebibytes(planned)} planned", peak <= planned)


def pinned(*cores: int) -> list[str]:
    """Words before the rank program that keep rank i on cores[i]."""
    script = f'cores=({" ".join(map(str, cores))}); exec taskset -c "${{cores[OMPI_COMM_WORLD_RANK]}}" "$@"'
    return ["bash", "-c", script, "bash"]


def straggler(bench: Bench) -> None:
    """2 ranks, 16 rows a step, and two busy loops on the second rank's core: beside both speeds, and equal shares"""
    fast, slow = sorted(os.sched_getaffinity(0))[:2]
    model = bench.folder / "model"
    shape = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2, "head_dim": 64}
    generate_model(model, "llama-2-7b", shape | {"num_attention_heads": 8, "num_key_value_heads": 8})
    job = LORA | bench.random_rows(16, 256) | {"base_model": str(model), "global_batch_size": 16}

    def rate(cores: list[int], settings: Settings, counted: int = 3) -> float:
        run = bench.train(len(cores), job | {"max_steps": counted} | settings, pinned(*cores))
        return statistics.median(step["tokens_per_second"] for step in run.steps[-counted:])

    loop = ["taskset", "-c", str(slow), "sh", "-c", "while :; do :; done"]
    loops = [subprocess.Popen(loop) for _ in range(2)]
    try:
        speeds = [rate([fast], {}), rate([slow], {"global_batch_size": 4})]
        even = rate([fast, slow], {"batch_shares": [1, 1]})
        balanced = rate([fast, slow], {"max_steps": 8}, counted=5)
    finally:
        for process in loops:
            process.kill()
            process.wait()
    bench.report(
        f"alone: {speeds[0]:.0f} and {speeds[1]:.0f} tokens/s; equal shares {even:.0f}; balanced {balanced:.0f}"
    )
    bench.report(f"{balanced / sum(speeds):.0%} of the two added up; the target is 90%", balanced >= 0.9 * sum(speeds))
    bench.report(f"{balanced / even:.2f} times equal shares; the target is 1.7", balanced >= 1.7 * even)

"""How fast Ballast trains."""

import statistics

from bench.runs import DEMO_DATA, LORA, Bench, execute, mebibytes


def chat(bench: Bench) -> None:
    """tokens a second and peak memory: LoRA on conversations, 2 ranks, a packed row of 512 tokens each"""
    data = {"path": str((bench.data or DEMO_DATA).resolve()), "type": "chat_template"}
    run = bench.train(2, LORA | {"datasets": [data], "sequence_len": 512, "sample_packing": True, "max_steps": 12})
    execute("ballast", "consolidate", run.folder, "-o", bench.folder / "adapter")
    rates = [step["tokens_per_second"] for step in run.steps[1:]]
    bench.report(f"{statistics.median(rates):.0f} tokens/s, from {min(rates):.0f} to {max(rates):.0f}")
    peak, planned = run.largest("peak_host_bytes"), run.largest("planned_host_bytes")
    bench.report(f"{mebibytes(peak)} resident on a rank, of {mebibytes(planned)} planned", peak <= planned)

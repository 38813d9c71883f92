"""Ballast beside transformers with peft, on one GPU."""

import statistics
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from bench.memory import generate_model
from bench.runs import LORA, Bench, Settings, mebibytes, read_lines

STEPS = 8
WARM_STEPS = 2


def time_transformers(model_folder: Path, rows: Any, lora: bool) -> float:
    """The median step, as its Trainer takes it with `bf16: true`: fp32 masters, autocast, clipping, fused AdamW."""
    device = rows.device.type
    half = torch.float16 if device == "cuda" and torch.cuda.get_device_capability()[0] < 8 else torch.bfloat16
    dtype = half if lora and device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype).to(device).train()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast(device, half, enabled=device == "cuda"):
            loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        weights[-1].sum().item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_STEPS:])


def beside_transformers(bench: Bench) -> None:
    """tokens a second beside transformers with peft, on 4 blocks of Llama 2 7B; without a GPU, a tiny rehearsal"""
    on_gpu = torch.cuda.is_available()
    tiny = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_attention_heads": 4}
    shape: Settings = {"num_hidden_layers": 4} | ({} if on_gpu else tiny | {"num_key_value_heads": 4})
    model = bench.folder / "model"
    generate_model(model, "llama-2-7b", shape)
    data = bench.random_rows(2, 2048 if on_gpu else 64)
    job = data | {"base_model": str(model), "device": "cuda" if on_gpu else "cpu", "global_batch_size": 2}
    # Ballast first: PyTorch's context would take memory from it.
    runs = {name: bench.train(1, job | it | {"max_steps": STEPS}) for name, it in (("LoRA", LORA), ("full", {}))}
    ids = [row["input_ids"] for row in read_lines(Path(data["datasets"][0]["path"]))]
    rows = torch.tensor(ids, device=job["device"])
    bench.report(f"on {torch.cuda.get_device_name() if on_gpu else 'the CPU, as there is no GPU'}")
    for name, run in runs.items():
        ours = statistics.median(step["step_seconds"] for step in run.steps[WARM_STEPS:])
        theirs = time_transformers(model, rows, name == "LoRA")
        bench.report(f"{name}: {rows.numel() / ours:,.0f} tokens/s, {theirs / ours:.2f} times transformers' rate")
        peak, planned = run.largest("peak_device_bytes"), run.largest("planned_device_bytes")
        bench.report(f"  {mebibytes(peak)} of device memory, of {mebibytes(planned)} planned", peak <= planned)
        if on_gpu:
            bench.report(f"  transformers reserved {mebibytes(torch.cuda.max_memory_reserved())}, and its context")
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

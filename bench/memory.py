"""Peak memory beside the plan."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from bench.runs import LORA, ROOT, Bench, Settings, mebibytes


def sharding(bench: Bench) -> None:
    """a rank's resident memory on 1 rank and on 4: full fine-tune, recomputed, a row of 512 tokens each"""
    settings = bench.random_rows(8, 512) | {"gradient_checkpointing": True, "max_steps": 2}
    peaks = []
    for ranks in (1, 4):
        run = bench.train(ranks, settings)
        peaks.append(run.largest("peak_host_bytes"))
        planned = run.largest("planned_host_bytes")
        bench.report(f"on {ranks}: {mebibytes(peaks[-1])}, of {mebibytes(planned)} planned", peaks[-1] <= planned)
    bench.report(f"ratio {peaks[1] / peaks[0]:.2f}; the target is under 0.5", peaks[1] < peaks[0] / 2)


def generate_model(folder: Path, shape: str, changes: Settings) -> None:
    """Random weights, a file for each tensor, so that only one is ever in memory."""
    config = transformers.AutoConfig.from_pretrained(ROOT / "configs/recipes/shapes" / shape, **changes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = dict(transformers.LlamaForCausalLM(config).named_parameters())
    noise = (0.02 * torch.randn(1_000_003)).to(config.dtype)
    for name, tensor in tensors.items():
        values = noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()].view(tensor.shape)
        save_file({name: values + 1 if tensor.dim() == 1 else values}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def real_size(bench: Bench) -> None:
    """steps at Llama 2 7B's and Yi 34B's sizes on simulated GPUs; takes 14 GB of disk and 18 GiB of memory"""
    small_devices = {"device_memory": "2GiB"} | bench.random_rows(2, 32)
    one_card = {"adapter": "qlora", "simulated_gpu": "rtx3090", "device_memory": "23GiB"} | bench.random_rows(1, 1400)
    for shape, changes, ranks, settings in (
        ("llama-2-7b", {}, 2, small_devices),
        ("yi-34b-200k", {"num_hidden_layers": 2}, 1, one_card | {"optimizer": "adamw_bnb_8bit"}),
    ):
        model = bench.folder / shape
        generate_model(model, shape, changes)
        run = bench.train(ranks, LORA | {"base_model": str(model), "device": "simulated", "max_steps": 1} | settings)
        shutil.rmtree(model)
        bench.report(f"{shape} on {ranks}: loss {run.steps[0]['loss']:.3f}, {run.steps[0]['step_seconds']:.0f} s")
        for place, figure, least in (("device", "touched_device_bytes", 0.97), ("host", "peak_host_bytes", 0.9)):
            peak, planned = run.largest(figure), run.largest(f"planned_{place}_bytes")
            met = least * planned <= peak <= planned
            bench.report(f"  {place}: {mebibytes(peak)} used, of {mebibytes(planned)} planned", met)

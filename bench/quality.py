"""What a real model learns, beside fp32 and beside transformers with peft and bitsandbytes."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from bench.runs import DEMO_DATA, LORA, MODEL, ROOT, Bench, Run, Settings, execute, read_lines

Sample = dict[str, list[int]]
HELD_OUT = 20
CHATS: Settings = {
    "datasets": [{"path": str(DEMO_DATA), "type": "chat_template"}],
    "sequence_len": 128,
    "shuffle": False,
    "val_set_size": HELD_OUT,
    "global_batch_size": 4,
    "lr_scheduler": "constant",
}


def exported(bench: Bench, config: Path, *options: str) -> list[Sample]:
    execute("ballast", "prepare", config, "--export", bench.folder / "export.jsonl", *options)
    return read_lines(bench.folder / "export.jsonl")


def mean_loss(model: Any, samples: list[Sample]) -> Any:
    counts = [sum(label != -100 for label in sample["labels"][1:]) for sample in samples]
    losses = [model(**{key: torch.tensor([ids]) for key, ids in sample.items()}).loss for sample in samples]
    return sum(count * loss for count, loss in zip(counts, losses, strict=True)) / sum(counts)


def demo(bench: Bench) -> None:
    """the demo's evaluation loss and answers, beside peft's with its adapter"""
    config, run = ROOT / "configs/demo/lora.yaml", Run(bench.folder / "demo")
    execute(ROOT / "scripts/demo.sh", "--set", f"output_dir={run.folder}")
    trained = exported(bench, config)
    held_out = [sample for sample in exported(bench, config, "--set", "val_set_size=0") if sample not in trained]
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "final")
    with torch.no_grad():
        theirs = mean_loss(adapted, held_out).item()
    first, last = run.evaluations[0], run.evaluations[-1]
    bench.report(f"from {first:.6f} to {last:.6f}", last < first)
    bench.report(f"peft: {theirs:.6f}; the target is within 0.001", abs(theirs - last) < 1e-3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder / "final")
    for prompt in ("What is the capital of Peru?", "Why is the sea salty?", "Write a poem about sharding."):
        own = json.loads(execute("ballast", "generate", run.folder, "--prompt", prompt, "--json"))
        chat = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        ids = adapted.generate(**asked, max_new_tokens=128, do_sample=False)[0].tolist()
        bench.report(
            f"{len(own['ids'])} tokens, which are peft's: {own['text'][:60]!r}", own["prompt_ids"] + own["ids"] == ids
        )


def precision(bench: Bench) -> None:
    """evaluation loss after 20 steps of a full fine-tune, in each precision; the target is within 2% of fp32"""
    exact = bench.train(2, CHATS).evaluations
    bench.report(f"fp32: {exact[-1]:.4f}, from {exact[0]:.4f}")
    for name, settings in {
        "bf16": {"device": "simulated", "simulated_gpu": "a100-80gb"},
        "fp16": {"device": "simulated", "simulated_gpu": "v100-32gb"},
        "8-bit AdamW": {"optimizer": "adamw_bnb_8bit"},
    }.items():
        loss = bench.train(2, CHATS | settings).evaluations[-1]
        bench.report(f"{name}: {loss:.4f}, {loss / exact[-1] - 1:+.2%}", abs(loss / exact[-1] - 1) < 0.02)


def qlora(bench: Bench) -> None:
    """evaluation loss after 20 steps of LoRA, QLoRA, and bitsandbytes' QLoRA, all from the same adapter"""
    start = bench.train(1, CHATS | LORA | {"learning_rate": 0, "max_steps": 1, "val_set_size": 0}).folder / "final"
    settings = CHATS | {"lora_model_dir": str(start), "learning_rate": 5e-4}
    for adapter in ("lora", "qlora"):
        losses = bench.train(2, settings | {"adapter": adapter}).evaluations
        bench.report(f"{adapter}: {losses[-1]:.4f}, from {losses[0]:.4f}")

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    base = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, quantization_config=transformers.BitsAndBytesConfig.from_dict(nf4)
    )
    # In training mode throughout: its CPU path for inference repacks the weights for good. There is no dropout.
    model = peft.PeftModel.from_pretrained(base, start, is_trainable=True).train()
    samples = exported(bench, bench.config(CHATS | {"val_set_size": 0}))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, settings["learning_rate"], weight_decay=0)
    evaluate = torch.no_grad()(lambda: mean_loss(model, samples[-HELD_OUT:]).item())
    before = evaluate()
    for first in range(0, len(samples) - HELD_OUT, CHATS["global_batch_size"]):
        optimizer.zero_grad()
        mean_loss(model, samples[first : first + CHATS["global_batch_size"]]).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    bench.report(f"bitsandbytes: {evaluate():.4f}, from {before:.4f}")

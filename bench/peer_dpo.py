"""An epoch of DPO by TRL's own trainer, on the CPU in fp32. preferences.py starts it."""

import json
import resource
import sys
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    pairs = datasets.Dataset.from_list([json.loads(line) for line in Path(job["pairs"]).read_text().splitlines()])
    usual = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "num_train_epochs": 1}
    arguments = trl.DPOConfig(str(job_file.with_suffix("")), learning_rate=1e-5, **usual | job["arguments"])
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job["lora"] else None
    began = time.perf_counter()
    trl.DPOTrainer(model, args=arguments, train_dataset=pairs, peft_config=adapter).train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    job_file.with_suffix(".figures").write_text(json.dumps([time.perf_counter() - began, peak]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

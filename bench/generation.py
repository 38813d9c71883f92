"""Batched generation beside transformers'."""

import json
import re
import subprocess
import time

import torch
import transformers

from bench.runs import DEMO_DATA, MODEL, Bench, on_two_cores, read_lines

PROMPTS = 64
LONGEST = 48


def by_transformers(asked: list[list[int]], batch_size: int) -> tuple[list[list[int]], float]:
    """Returns the answers and the seconds that they took. Prompts of like lengths share a batch, to spare padding."""
    torch.set_num_threads(2)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    order = sorted(range(len(asked)), key=lambda at: len(asked[at]))
    answers, start = {}, time.perf_counter()
    for first in range(0, len(order), batch_size):
        chosen = order[first : first + batch_size]
        batch = tokenizer.pad({"input_ids": [asked[at] for at in chosen]}, return_tensors="pt")
        rows = model.generate(**batch, max_new_tokens=LONGEST, do_sample=False)[:, batch["input_ids"].shape[1] :]
        for at, ids in zip(chosen, rows.tolist(), strict=True):
            answers[at] = ids[: ids.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in ids else ids
    return [answers[at] for at in range(len(asked))], time.perf_counter() - start


def generation(bench: Bench) -> None:
    """greedy answers to 64 prompts, and to 4 one at a time: one process of two threads, in fp32, without loading"""
    for count, own_size, their_sizes in ((PROMPTS, PROMPTS, (16, PROMPTS)), (4, 1, (1,))):
        prompts = bench.folder / "prompts.jsonl"
        prompts.write_text("".join(json.dumps(record) + "\n" for record in read_lines(bench.data or DEMO_DATA)[:count]))
        config = bench.config({})
        words = ["generate", config, "--prompts", prompts, "--json", "--max-tokens", LONGEST, "--batch-size", own_size]
        command = [*on_two_cores(), "OMP_NUM_THREADS=2", "ballast", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds = float(re.findall(r"in all, in ([\d.]+) s", done.stderr)[0])
        ours = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
        tokens = sum(len(it["ids"]) for it in ours)
        bench.report(f"{count} prompts, {tokens} new tokens: Ballast {seconds:.1f} s, in batches of {own_size}")
        theirs = []
        for size in their_sizes:
            answers, their_seconds = by_transformers([it["prompt_ids"] for it in ours], size)
            same = sum(it["ids"] == ids for it, ids in zip(ours, answers, strict=True))
            line = f"  transformers in batches of {size}: {their_seconds:.1f} s, and {same} of its answers are the same"
            bench.report(line, same == count)
            theirs.append(their_seconds)
        bench.report(
            f"  {min(theirs) / seconds:.2f} times the fastest's speed; the target is 1", seconds <= min(theirs)
        )

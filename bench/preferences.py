"""DPO beside TRL's, and the example that takes the demo's model further."""

import json
import sys

import transformers

from bench import peers
from bench.runs import DEMO_DATA, LORA, MODEL, ROOT, Bench, Run, Settings, execute, mebibytes, on_two_cores, read_lines

PAIRS = 16
BATCH = 4
TWO_THREADS = [*on_two_cores(), "OMP_NUM_THREADS=2"]
# TRL's arguments, and whether glibc's malloc keeps its heap.
PEERS: dict[str, tuple[Settings, bool]] = {
    "TRL as it comes": ({}, False),
    "TRL at its fastest": ({"gradient_checkpointing": False}, True),
    "TRL at its leanest": (
        {"precompute_ref_log_probs": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
        False,
    ),
}


def dpo(bench: Bench) -> None:
    """an epoch of DPO on 16 pairs, with the reference's pass: one process of two threads, in fp32"""
    model = peers.model_in_fp32(bench)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    talks = [record["messages"] for record in read_lines(bench.data or DEMO_DATA)[:PAIRS]]
    records = ({"prompt": it[:-1], "chosen": it[-1:], "rejected": talks[at - 1][-1:]} for at, it in enumerate(talks))
    pairs = bench.folder / "pairs.jsonl"
    pairs.write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = {"base_model": model, "rl": "dpo", "datasets": [{"path": str(pairs)}], "sequence_len": 512}
    settings |= {"global_batch_size": BATCH, "learning_rate": 1e-5}
    for lora in (False, True):
        run = bench.train(1, settings | (LORA if lora else {}), TWO_THREADS)
        # Saving the result is left out, as TRL saves none. Loading is counted here, and not for TRL.
        seconds, peak = run.steps[-1]["time"] - run.launched, run.largest("peak_host_bytes")
        tokens = sum(step["tokens"] for step in run.steps)
        bench.report(f"{'LoRA' if lora else 'full'}, {tokens} tokens: Ballast {seconds:.1f} s, {mebibytes(peak)}")
        theirs = []
        for name, (arguments, keeps_heap) in PEERS.items():
            job_file = bench.folder / "peer.json"
            arguments = {"per_device_train_batch_size": BATCH, "max_length": 512} | arguments
            job_file.write_text(json.dumps({"model": model, "pairs": str(pairs), "lora": lora, "arguments": arguments}))
            execute(*TWO_THREADS, *[peers.KEEP_HEAP] * keeps_heap, sys.executable, "-m", "bench.peer_dpo", job_file)
            theirs.append(json.loads(job_file.with_suffix(".figures").read_text()))
            bench.report(f"  {name}: {theirs[-1][0]:.1f} s, {mebibytes(theirs[-1][1])}")
        speed, memory = min(it[0] for it in theirs) / seconds, peak / min(it[1] for it in theirs)
        bench.report(f"  {speed:.2f} times the fastest's speed; the target is 2", speed >= 2)
        bench.report(f"  {memory:.2f} of the leanest's memory; the target is 0.5", memory <= 0.5)


def demo_dpo(bench: Bench) -> None:
    """the reward accuracy on held-out pairs, as DPO takes the demo's model further"""
    first, second = Run(bench.folder / "demo"), Run(bench.folder / "dpo")
    launch = ["ballast", "launch", "-n", "2", "--set", f"dataset_prepared_path={bench.folder / 'prepared'}"]
    execute(*launch, ROOT / "configs/demo/lora.yaml", "--set", f"output_dir={first.folder}")
    start = f"lora_model_dir={first.folder / 'final'}"
    execute(*launch, ROOT / "configs/demo/dpo.yaml", "--set", f"output_dir={second.folder}", "--set", start)
    lines = [line for line in read_lines(second.folder / "metrics.jsonl") if "eval_loss" in line]
    for line in lines:
        accuracy = line["eval_reward_accuracy"]
        text = f"step {line['step']}: accuracy {accuracy:.2f}, margin {line['eval_reward_margin']:.2f}"
        bench.report(text, line is not lines[-1] or accuracy > 0.8)

"""`train --profile`, and the counts in it that guard the speed without a clock."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import oracle
from jobs import LLAMA, LORA, OFFLOAD_ALL, QLORA, SIMULATED, Job, ballast, random_sample, write_model

COSTS = Path(__file__).with_name("step_costs.json")
FIXED = {
    "global_batch_size": 4,
    "micro_batch_size": 1,
    "wave_size": 2,
    "max_steps": 2,
    "sharding": "full",
    "keep_gathered": False,
    "gradient_checkpointing": False,
    "batch_shares": [1, 1],
}
STEPS = {
    "full": {},
    "full, recomputed": {"gradient_checkpointing": True},
    "full, in two waves": {"wave_size": 1},
    "LoRA": LORA,
    "QLoRA with dropout": QLORA | {"lora_dropout": 0.1},
    "bf16, offloaded": SIMULATED | OFFLOAD_ALL | {"bf16": True},
}


def profile_of(run):
    return json.loads((run.folder / "profile.json").read_text())


def even_job(folder, model, length=40, prompt=10):
    return Job(folder, model, [random_sample(seed, length, prompt) for seed in range(8)], **FIXED)


def counts_of(job, **changes):
    return profile_of(job.train(2, options=["--profile"], **changes))["ranks"][0]["counts"]


@pytest.mark.parametrize("name", STEPS)
def test_a_step_costs_what_it_did(tmp_path, llama, name):
    counts = {key: round(count) for key, count in counts_of(even_job(tmp_path, llama), **STEPS[name]).items()}
    costs = json.loads(COSTS.read_text())
    if "BALLAST_UPDATE_COSTS" in os.environ:
        costs[name] = counts
        COSTS.write_text(json.dumps(costs, indent=2) + "\n")
    assert counts == costs[name], "If that is meant, run this test with BALLAST_UPDATE_COSTS=1"


@pytest.mark.parametrize("changes", [{}, LORA], ids=["full", "lora"])
def test_model_flops_are_the_products_that_a_step_needs_and_no_recomputation(tmp_path, llama, changes):
    job = even_job(tmp_path, llama, prompt=0)
    plain, recomputed = (
        job.train(2, options=["--profile"], gradient_checkpointing=again, **changes) for again in (False, True)
    )
    flops = profile_of(plain)["model_flops"]
    assert profile_of(recomputed)["model_flops"] == flops
    assert plain.steps[1]["model_flops_per_second"] * plain.steps[1]["step_seconds"] == pytest.approx(flops)

    model = oracle.load(llama, plain.final) if changes else oracle.load(llama)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not changes or "lora_" in name or "embed" in name)
    with FlopCounterMode(display=False) as counter:
        ids = torch.tensor([job.samples[0]["input_ids"]])
        model(ids, logits_to_keep=torch.arange(39)).logits.sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    attention = 12 * LLAMA["num_hidden_layers"] * LLAMA["num_attention_heads"] * LLAMA["head_dim"] * (40 * 41 // 2)
    assert flops == 4 * (products + attention)


def test_the_counts_grow_as_the_arithmetic_does(tmp_path):
    def counts(layers, length=40, prompt=10, **changes):
        folder = tmp_path / f"{layers}-{length}-{prompt}-{len(changes)}"
        model = write_model(folder / "model", num_hidden_layers=layers)
        return counts_of(even_job(folder, model, length, prompt), sequence_len=400, mlp_tile_tokens=400, **changes)

    base, double, deep, long, answers = counts(2), counts(4), counts(20), counts(2, 400, 100), counts(2, prompt=39)
    assert deep == {name: base[name] + 9 * (double[name] - base[name]) for name in base}
    assert [name for name in base if long[name] > 10 * base[name]] == []
    assert base["matmul_flops"] - answers["matmul_flops"] == 2 * 29 * 6 * 211 * 42  # no head for unlabelled tokens
    many = counts(2, global_batch_size=8, wave_size=4)
    assert (many["gathered_bytes"], many["reduced_bytes"]) == (base["gathered_bytes"], base["reduced_bytes"])


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, SIMULATED | OFFLOAD_ALL], ids=["plain", "offloaded"])
def test_a_profile_accounts_for_the_step_and_changes_no_result(job, changes):
    changes |= {"batch_shares": [1, 1], "deterministic": True}
    run = job.train(2, options=["--profile"], **changes)
    assert run.curve == job.train(2, **changes).curve
    profile = profile_of(run)
    assert (profile["first_step"], profile["last_step"], len(profile["ranks"])) == (2, 6, 2)
    assert run.log.count("waiting for reductions") == 1
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    for number, rank in enumerate(profile["ranks"]):
        phases = rank["phases"]
        assert sum(phases.values()) == pytest.approx(rank["step_seconds"]) and min(phases.values()) >= 0
        assert all(phases[name] > 0 for name in ("matmul", "attention", "element_wise", "optimizer"))
        assert phases["waiting_for_gathers"] > 0 and (phases["waiting_for_copies"] > 0) == ("offload" in changes)
        spans = [event for event in events if event["pid"] == number and event["ph"] == "X"]
        assert {"step 2", "step 6", "gather", "reduce", "adamw"} <= {event["name"] for event in spans}
        products = sum(event["dur"] for event in spans if event["name"] == "matmul")
        assert products / 5e6 == pytest.approx(phases["matmul"], rel=1e-3)


def test_a_supervised_run_of_one_step_is_profiled_too(job):
    ballast("launch", job.config(max_steps=1), "-n", 2, "--profile")
    assert json.loads((job.output / "profile.json").read_text())["first_step"] == 1

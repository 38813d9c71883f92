"""The plan is true."""

import itertools
import json
import random
import subprocess

import pytest
import torch

from families import FAMILIES
from jobs import (
    LORA,
    OFFLOAD_ALL,
    ON_DISK,
    QLORA,
    SCATTERED,
    SIMULATED,
    Job,
    command,
    offload,
    random_sample,
    write_model,
)

WIDE = {"hidden_size": 256, "intermediate_size": 700, "num_attention_heads": 8, "head_dim": 32, "vocab_size": 1500}
SHAPES = {
    "untied": WIDE,
    "tied": WIDE | {"tie_word_embeddings": True, "num_key_value_heads": 8, "dtype": torch.bfloat16},
    "gptj": {"family": "gptj", "n_embd": 256, "n_head": 4, "n_inner": 1024, "vocab_size": 1500},
}
METHODS = {
    "full": {},
    "full8bit": {"optimizer": "adamw_8bit"},
    "adafactor": {"optimizer": "adafactor"},
    "lora": LORA | {"lora_dropout": 0.1},
    "qlora": QLORA,
    "int8": LORA | {"load_in_8bit": True},
}
PRECISIONS = {"fp32": {}, "bf16": {"bf16": True}, "fp16": {"bf16": "auto", "simulated_gpu": "v100-16gb"}}
OFFLOADS = [parts for size in range(4) for parts in itertools.combinations(OFFLOAD_ALL["offload"], size)]
LAYOUTS = {
    "on-disk": (2, ON_DISK),
    "scattered": (1, SCATTERED),
    "shared-rows": (2, offload() | {"context_parallel_size": 2}),
    "two-groups": (4, SCATTERED | {"context_parallel_size": 2, "gradient_checkpointing": True}),
    "4-bit": (2, offload() | {"optimizer": "adamw_torch_4bit"}),
    "unequal-slices": (3, OFFLOAD_ALL | {"context_parallel_size": 3, "batch_shares": [3, 1, 2]}),
}


def combinations():
    """Each method with each precision, twice; and every shape, offload and number of ranks several times."""
    choose = random.Random(0).choice
    pairs = 2 * list(itertools.product(METHODS, PRECISIONS))
    for (method, precision), offloaded in zip(pairs, itertools.cycle(OFFLOADS)):
        case = (choose(list(SHAPES)), method, precision, offloaded, choose([1, 2, 3]))
        yield pytest.param(*case[:3], offload(*offloaded), case[4], id="-".join([*case[:3], *offloaded, str(case[4])]))
    for method, precision, (name, (ranks, layout)) in zip(
        [*METHODS, *reversed(METHODS)], itertools.cycle([*PRECISIONS, "bf16"]), itertools.cycle(LAYOUTS.items())
    ):
        yield pytest.param(choose(list(SHAPES)), method, precision, layout, ranks, id=f"{method}-{precision}-{name}")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_model(tmp_path_factory.mktemp(name), **shape) for name, shape in SHAPES.items()}


def full_rows(count, length):
    return [random_sample(seed, length) for seed in range(count)]


@pytest.mark.parametrize(("shape", "method", "precision", "layout", "ranks"), list(combinations()))
def test_load_train_evaluate_save_and_resume_within_the_plan(tmp_path, models, shape, method, precision, layout, ranks):
    """Also pitfall 23: the device has no byte more for saving or evaluating than the plan of a step gives it."""
    rows = full_rows(max(15, 4 * ranks + 3), 64)  # so that both steps have a whole batch
    job = Job(tmp_path, models[shape], rows, sequence_len=64, global_batch_size=2 * ranks, val_set_size=3)
    job.settings |= SIMULATED | METHODS[method] | PRECISIONS[precision] | layout
    planned = [rank["device_bytes"] for rank in job.plan(ranks)["ranks"]]
    for steps in (1, 2):
        run = job.train(ranks, output="run", device_memory=planned, max_steps=steps)
        assert ("Resuming" in run.log) == (steps == 2) and steps in run.evaluations
        for plan, rank in zip(planned, run.summary["ranks"], strict=True):
            assert 0.97 * plan <= rank["touched_device_bytes"] <= rank["peak_device_bytes"] <= plan
            assert rank["planned_device_bytes"] == plan
            assert rank["peak_host_bytes"] <= rank["planned_host_bytes"]


@pytest.mark.parametrize(
    ("family", "method"), list(zip(FAMILIES, itertools.cycle(["lora", "full", "qlora"]), strict=False))
)
def test_every_family_keeps_within_its_plan(tmp_path, family, method):
    shape = FAMILIES[family] | ({"intermediate_size": 700, "vocab_size": 1500} if "longrope" in family else WIDE)
    job = Job(tmp_path, write_model(tmp_path / "model", **shape), full_rows(5, 64), sequence_len=64, val_set_size=1)
    job.settings |= SIMULATED | METHODS[method] | {"bf16": True, "global_batch_size": 4, "max_steps": 1}
    job.settings |= {"gradient_checkpointing": method != "full"}
    planned = job.plan()["ranks"][0]["device_bytes"]
    (rank,) = job.train(device_memory=planned).summary["ranks"]
    assert 0.97 * planned <= rank["touched_device_bytes"] <= rank["peak_device_bytes"] <= planned


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "vocab_size": 16000}
    shape |= {"num_attention_heads": 8, "head_dim": 128}
    return write_model(tmp_path_factory.mktemp("large"), dtype=torch.bfloat16, **shape)


@pytest.mark.parametrize("settings", [{}, SIMULATED | OFFLOAD_ALL | {"bf16": True}], ids=["cpu", "offloaded"])
def test_a_large_jobs_resident_memory_is_within_a_tenth_of_its_plan(tmp_path, large_model, settings):
    job = Job(tmp_path, large_model, full_rows(1, 16), max_steps=1, **settings)
    (rank,) = job.train().summary["ranks"]
    assert 2 << 30 < 0.9 * rank["planned_host_bytes"] <= rank["peak_host_bytes"] <= rank["planned_host_bytes"]


def test_pitfall_22_each_rank_reads_only_its_own_range(tmp_path, large_model):
    job = Job(tmp_path, large_model, full_rows(1, 16), max_steps=1, sharding="full", **LORA)
    # A shell's count of the bytes read includes those of the children that it has waited for.
    count = f"ballast train {job.config()} && grep rchar /proc/$$/io > {tmp_path}/read-$OMPI_COMM_WORLD_RANK"
    subprocess.run([*command(ranks=4)[:-1], "sh", "-c", count], check=True, timeout=240)
    size = (large_model / "model.safetensors").stat().st_size
    shares = [int((tmp_path / f"read-{rank}").read_text().split()[1]) / size for rank in range(4)]
    # Each reads its quarter, and a quarter of the tensors for their checksums. The first also compares the head's rows.
    shares[0] -= 16000 * 1024 * 2 / size
    assert all(0.48 < share < 0.54 for share in shares), shares


def test_pitfall_23_no_buffer_holds_the_logits_of_all_the_tokens(job):
    def loss_bytes(**changes):
        buffers = job.plan(**SIMULATED, micro_batch_size=1, mlp_tile_tokens=2048, **changes)["ranks"][0]["buffers"]
        return next(buffer["bytes"] for buffer in buffers if buffer["name"] == "loss")

    assert loss_bytes(sequence_len=65536, val_set_size=9) == loss_bytes(sequence_len=2048)


def test_a_job_one_byte_short_is_refused_before_anything_is_loaded(job):
    job.settings |= SIMULATED | offload() | {"gradient_checkpointing": True, "micro_batch_size": 1, "wave_size": 1}
    needed = job.plan(2, keep_gathered=False)["ranks"][0]["device_bytes"]
    run = job.train(2, status=3, device_memory=needed - 1)
    assert "1 B short" in run.error and "offload.optimizer: auto" in run.error
    assert not run.folder.exists()


def test_pitfall_24_offload_beyond_the_hosts_memory_is_refused_with_the_figures(tmp_path, llama):
    huge = tmp_path / "huge"  # no weights: nothing may be loaded
    huge.mkdir()
    shape = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 1000}
    (huge / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | shape))
    error = Job(tmp_path, huge, **SIMULATED, **OFFLOAD_ALL).train(2, status=3).error
    assert "node 0 needs" in error and "TiB of host memory and has" in error


def test_pitfall_26_the_models_maximum_context_costs_nothing(tmp_path):
    runs = [
        Job(tmp_path, write_model(tmp_path / str(length), max_position_embeddings=length)).train(output=f"{length}-run")
        for length in (64, 200_000, 2_000_000_000)
    ]
    ranks = [run.summary["ranks"][0] for run in runs]
    assert len({(rank["planned_device_bytes"], rank["planned_host_bytes"]) for rank in ranks}) == 1
    assert max(rank["peak_host_bytes"] for rank in ranks) < ranks[0]["peak_host_bytes"] + (4 << 20)

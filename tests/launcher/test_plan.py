"""`ballast plan`, on the recipes under configs/."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from jobs import ballast
from places import ROOT

RECIPES = ROOT / "configs/recipes"
REFUSED = RECIPES / "refuse-llama2-70b-full-1x16gb.yaml"
RECORD = Path(__file__).with_name("planned_bytes.json")
LEANEST = {"gradient_checkpointing": "true", "keep_gathered": "false", "wave_size": 1, "mlp_tile_tokens": 512}
LEANEST |= {"snapshot_to_host": "false"}


def plan(recipe, *options, status=0, **settings):
    overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    return json.loads(ballast("plan", recipe, "--json", *overrides, *options, status=status).stdout)


def peaks(planned):
    return {
        "device": max(rank["device_bytes"] for rank in planned["ranks"]),
        "host": max(node["host_bytes"] for node in planned["nodes"]),
    }


@pytest.mark.parametrize("recipe", sorted(set(RECIPES.glob("*.yaml")) - {REFUSED}), ids=lambda path: path.stem)
def test_pitfall_25_a_recipe_fits_and_has_not_grown(recipe):
    """After a deliberate change, BALLAST_UPDATE_PLANS=1 records the new bytes."""
    chosen = plan(recipe)
    assert chosen["fits"]
    for rank in chosen["ranks"]:
        on_device = sum(buffer["bytes"] for buffer in rank["buffers"] if buffer["place"] == "device")
        assert on_device == rank["device_bytes"] <= rank["device_capacity_bytes"]
    assert all(node["host_bytes"] <= node["host_capacity_bytes"] for node in chosen["nodes"])
    for share in ("state_share", "batch_share"):
        assert sum(rank[share] for rank in chosen["ranks"]) == pytest.approx(1)

    # The search would hide a buffer's growth by recomputing more, so the bytes are also held at fixed settings.
    fixed = LEANEST | {key: json.dumps(chosen["settings"][key]) for key in ("sharding", "micro_batch_size")}
    fixed |= {f"offload.{kind}": places for kind, places in chosen["settings"]["placement"].items()}
    fixed["context_parallel_size"] = chosen["settings"]["context_parallel_size"]
    found = {"chosen": peaks(chosen), "leanest": peaks(plan(recipe, **fixed))}
    recorded = json.loads(RECORD.read_text())
    if os.environ.get("BALLAST_UPDATE_PLANS"):
        recorded[recipe.stem] = found
        RECORD.write_text(json.dumps(recorded, indent=2) + "\n")
    for settings, places in found.items():
        for place, size in places.items():
            assert size <= 1.01 * recorded[recipe.stem][settings][place], (settings, place)


def test_a_job_that_cannot_fit_is_told_by_how_much_and_each_remedy_works():
    refused = plan(REFUSED, status=3)
    assert not refused["fits"] and refused["host_shortfall_bytes"] > 1 << 40
    message = ballast("plan", REFUSED, status=3).stderr
    assert re.search(r"node 0 needs 1\.\d+ TiB of host memory and has 64.00 GiB: 1\.\d+ TiB short", message)
    adapter, host, device, nodes, disk = refused["remedies"]
    assert all(remedy in message for remedy in refused["remedies"])

    assert adapter == "adapter: qlora, with lora_r: 16 and lora_target_linear: true"
    plan(REFUSED, adapter="qlora", lora_r=16, lora_alpha=32, lora_target_linear="true")
    plan(REFUSED, **{"cluster.nodes.0.host_memory": host.removesuffix(" of host memory on each node")})
    plan(REFUSED, device_memory=device.removesuffix(" of memory on each device"))
    plan(REFUSED, **{"cluster.nodes.0.local_disk": disk.split(" free")[0], "offload.folder": "/local"})
    extra = int(nodes.split()[0])
    plan(REFUSED, **{"cluster.nodes.0.count": 1 + extra})
    plan(REFUSED, status=3, **{"cluster.nodes.0.count": extra})


def spare_bytes(planned):
    return min(rank["device_capacity_bytes"] - rank["device_bytes"] for rank in planned["ranks"])


@pytest.mark.parametrize(("memory", "margin"), [("30GiB", 768 << 20), ("50GiB", 1 << 30)])
def test_a_plan_counts_a_gibibyte_for_nccl_and_keeps_a_margin_free(memory, margin):
    planned = plan(RECIPES / "llama2-70b-lora-4xa100.yaml", "--retune", device_memory=memory)
    for rank in planned["ranks"]:
        assert {it["name"]: it["bytes"] for it in rank["buffers"]}["NCCL"] == 1 << 30
        assert rank["device_margin_bytes"] == margin
    assert planned["keeps_margin"] and spare_bytes(planned) >= margin


def test_the_margin_is_kept_by_leaner_settings_and_a_job_that_fits_only_without_it_says_so():
    recipe = RECIPES / "llama3-8b-full-4x32gb.yaml"
    roomy = plan(recipe, "--retune", device_memory="70GiB")
    tight = plan(recipe, "--retune", device_memory=peaks(roomy)["device"])
    assert tight["keeps_margin"] and tight["settings"] != roomy["settings"]

    least = (1 << 30) + plan(recipe, "--retune", device_memory="1GiB", status=3)["device_shortfall_bytes"]
    for spare, keeps in ((0, False), (767 << 20, False), (768 << 20, True)):
        planned = plan(recipe, "--retune", device_memory=least + spare)
        assert planned["fits"] and planned["keeps_margin"] == keeps and spare_bytes(planned) >= spare // 2
        table = ballast("plan", recipe, "--retune", "--set", f"device_memory={least + spare}").stdout
        assert ("fits only without the usual margin" in table) != keeps


def test_a_fixed_setting_is_changed_only_under_retune():
    recipe = RECIPES / "llama2-70b-lora-4xa100.yaml"
    refused = plan(recipe, status=3, device_memory="20GiB")
    assert refused["settings"]["offload"]["parameters"] == "none"
    assert any(remedy.startswith("offload.parameters: auto") for remedy in refused["remedies"])
    retuned = plan(recipe, "--retune", device_memory="20GiB")["settings"]
    assert (retuned["offload"]["parameters"], retuned["global_batch_size"]) == ("cpu", 4)
    assert "--retune would make it" in ballast("plan", recipe).stdout


def test_faster_gpus_get_more_rows_and_larger_ones_more_state():
    ranks = plan(RECIPES / "llama2-70b-lora-mixed.yaml", **{"offload.parameters": "none", "sharding": "full"})["ranks"]
    v100, a100, h100 = ranks[0], ranks[4], ranks[8]
    assert [rank["compute_type"] for rank in (v100, a100, h100)] == ["fp16", "bf16", "bf16"]
    assert v100["rows"] < a100["rows"] < h100["rows"] and sum(rank["rows"] for rank in ranks) == 128
    assert v100["state_share"] < a100["state_share"] < h100["state_share"]


def test_the_planned_disk_space_is_what_a_checkpoint_takes(job):
    planned = job.plan(2)["disk"]
    shards = list((job.train(2).folder / "checkpoint-10").glob("*.h5"))
    assert sum(shard.stat().st_size for shard in shards) == pytest.approx(planned["checkpoint_bytes"], rel=0.15)


def test_the_command_links_nothing_that_is_slow_to_load():
    program = Path(shutil.which("ballast")).read_bytes()
    assert b"libyaml-cpp" in program and not re.search(rb"lib(torch|c10|mpi|cuda)\w*\.so", program)


def test_the_demo_plans_and_there_is_no_config_that_is_never_planned(tmp_path):
    demo = ROOT / "configs/demo/lora.yaml"
    assert set((ROOT / "configs").rglob("*.y*ml")) == {demo, demo.with_name("dpo.yaml"), *RECIPES.glob("*.yaml")}
    smollm2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    smollm2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(smollm2))  # as the tests download nothing
    assert plan(demo, "-n", 2, base_model=tmp_path)["fits"]
    adapter = {"lora_model_dir": "null", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": "true"}
    assert plan(demo.with_name("dpo.yaml"), "-n", 2, base_model=tmp_path, **adapter)["fits"]

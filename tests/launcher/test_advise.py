"""`ballast advise` for described nodes, and for what sinfo says at other sites. No Slurm is needed."""

import json
import os

import pytest
import yaml

from jobs import ballast
from places import ROOT
from submitted import stand_in

LLAMA = {"base_model": str(ROOT / "configs/recipes/shapes/llama-2-7b"), "device": None, "bf16": "auto"}
LLAMA |= {"sequence_len": 2048, "global_batch_size": 64, "max_steps": 5000}
NODES = {"count": 4, "gpus": 4, "gpu": "a40", "host_memory": "256GiB"}


def advise(job, status=0, env=None, **changes):
    return json.loads(ballast("advise", job.config(**changes), "--json", status=status, env=env).stdout)


def test_each_way_is_what_plan_gives_for_its_config(job):
    nodes = [NODES | {"device_memory": "40GiB"}, NODES | {"gpu": "t4", "count": 1, "host_memory": "16GiB"}]
    advice = advise(job, **LLAMA, cluster={"nodes": nodes})
    assert len(advice["ways"]) == 3 and "can't run on the t4 GPUs" in advice["notes"][0]
    for way in advice["ways"]:
        plan = job.plan(0, **LLAMA, **yaml.safe_load(way["config"]))
        assert plan["fits"] and [rank["device_capacity_bytes"] for rank in plan["ranks"]] == [40 << 30] * way["gpus"]
        hours = plan["estimate"]["step_seconds"] * 5000 / 3600
        assert way["estimate"] == pytest.approx({"hours": hours, "gpu_hours": hours * way["gpus"]})
    assert advice["chosen"] == 2 and advice["ways"][2]["gpus"] == 16
    assert not advise(job, 3, **LLAMA, cluster={"nodes": nodes[1:]})["ways"]


def test_the_steps_are_those_of_the_run(job):
    job.settings |= {"max_steps": None, "num_epochs": 1.5, "val_set_size": 2}
    assert advise(job, device=None, cluster={"nodes": [NODES]})["ways"][0]["steps"] == job.train().summary["steps"]


def test_a_slower_network_makes_the_estimate_longer(job):
    def seconds(**network):
        return job.plan(0, **LLAMA, cluster={"nodes": [NODES]} | network)["estimate"]["step_seconds"]

    assert seconds() == seconds(network="100Gbit") == seconds(network="100000 Mbit/s") < seconds(network="2.5Gbps")
    assert "such as 100Gbit" in ballast("plan", job.config(cluster={"network": "100GB"}), status=2).stderr


def test_the_ways_in_which_sites_name_their_gpus(job):
    lines = [
        "n1 typed up 1-00:00:00 1-infinite 512000 idle gpu:nvidia_rtx_a6000:4(S:0-1),nic:1 (null)",
        "n2 sized up infinite 1-infinite 512000 mixed gpu:A100-SXM4-80GB:4 (null)",
        "n3 featured up infinite 1-infinite 512000 allocated gpu:4 cores16,v100,volta32gb",
        "n4 small up 10:00 1 512000 idle gpu:l4:1,gpu:l40s:1 (null)",
        "n5 sliced up infinite 1-infinite 512000 idle gpu:a100_1g.5gb:7 a100",
        "n6 closed down infinite 1-infinite 512000 idle gpu:h200:4 (null)",
        "n7 typed up infinite 1-infinite 512000 drained gpu:h200:4 (null)",
        "n8 cpus up infinite 1-infinite 512000 idle (null) (null)",
    ]
    folder = stand_in(job.folder, "sinfo", "cat <<'END'\n{}\nEND".format("\n".join(lines)))
    stand_in(job.folder, "sbatch", "echo 'sbatch: Job 1 to start at 1 using 1 processors'")
    advice = advise(job, env={"PATH": f"{folder}:{os.environ['PATH']}"}, device=None)
    groups = [yaml.safe_load(way["config"])["cluster"]["nodes"][0] for way in advice["ways"] if way["gpus"] == 1]
    assert [(it["gpu"], it.get("gres"), it.get("constraint"), it["time"]) for it in groups] == [
        ("a6000", "gpu:nvidia_rtx_a6000:1", None, "0:30:00"),
        ("a100-80gb", "gpu:A100-SXM4-80GB:1", None, "0:30:00"),
        ("v100-32gb", None, "v100&volta32gb", "0:30:00"),
        ("l4", "gpu:l4:1", None, "10:00"),
        ("l40s", "gpu:l40s:1", None, "10:00"),
    ]
    (note,) = advice["notes"]
    assert "a100_1g.5gb GPUs in the partition sliced are left out" in note


def test_the_users_options_and_slurms_limits_are_kept(job):
    folder = stand_in(
        job.folder, "sinfo", "echo 'n1 gpu up 7-00:00:00 1-infinite 2048000 idle gpu:a100:16 sm_80,vram40,ib'"
    )
    stand_in(job.folder, "sbatch", "[[ $* != *gpu:a100:[124],* ]] && echo QOSMaxGRESPerUser && exit 1; exit 0")
    stand_in(job.folder, "scontrol", "echo ClusterName = test")
    env = {"PATH": f"{folder}:{os.environ['PATH']}"}
    advice = advise(job, env=env, **LLAMA, slurm={"constraint": "ib", "gres": "scratch:9", "time": "UNLIMITED"})
    assert [(way["gpus"], way["refusal"]) for way in advice["ways"]] == [
        (1, None),
        (2, None),
        (4, None),
        (8, "QOSMaxGRESPerUser"),
    ]
    (nodes,) = yaml.safe_load(advice["ways"][advice["chosen"]]["config"])["cluster"]["nodes"]
    assert {
        "gpu": "a100-40gb",
        "constraint": "vram40&ib",
        "gres": "gpu:a100:4,scratch:9",
        "time": "7-00:00:00",
    }.items() <= nodes.items()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"slurm": {"gres": "gpu:1"}}, "slurm.gres fixes"),
        ({"slurm": {"ntasks_per_node": 4}}, "fixes the GPUs or the tasks"),
        ({"cluster": {"nodes": [NODES | {"gpu": "a1000"}]}}, "isn't a known GPU"),
        ({"device": "cpu"}, "chooses between GPUs"),
    ],
)
def test_a_config_that_leaves_no_choice_is_refused(job, settings, words):
    assert words in ballast("advise", job.config(**LLAMA | settings), status=2).stderr

"""State that lies on the device, on the host and on a disk, unit by unit."""

import errno
import itertools
import json
from pathlib import Path

import pytest

import oracle
from jobs import LORA, ON_DISK, QLORA, SCATTERED, SCRATCH, SIMULATED, Job, ballast, placed, random_sample, write_model
from launches import Launch, saved_steps
from parity import assert_same_training, make_job

PLACES = ("none", "cpu", "nvme")
SMALL_WAVES = {"micro_batch_size": 1, "wave_size": 2, "keep_gathered": False}
SAVING = {"save_strategy": "steps", "save_steps": 2}
SCRATCH_FILE = f"{SCRATCH}/#*"  # how /proc shows a file that has no name


@pytest.fixture(scope="module")
def job_and_oracle(tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp("full"), False, max_steps=3, warmup_steps=0, **SIMULATED, **SMALL_WAVES)
    return job, oracle.train(job)


@pytest.mark.gpu
@pytest.mark.parametrize("places", list(itertools.product(PLACES, repeat=3)), ids="-".join)
def test_every_mix_of_places_matches_transformers(job_and_oracle, places):
    job, expected = job_and_oracle
    assert_same_training(job, job.train(1 + places.count("cpu") % 2, **placed(*places)), expected)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A block's optimizer state is several of the chunks in which it is read, and a chunk ends inside a tensor."""
    shape = {"hidden_size": 258, "intermediate_size": 900, "num_hidden_layers": 2}
    return write_model(tmp_path_factory.mktemp("wide"), **shape)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "adamw_8bit"},
        {"optimizer": "adamw_torch_4bit"},
        {"optimizer": "adafactor"},
        QLORA | {"lora_r": 200},
        {"bf16": True},
    ],
    ids=["adamw", "8-bit", "4-bit", "adafactor", "qlora", "bf16"],
)
def test_state_that_is_read_in_chunks_trains_saves_and_resumes_as_in_memory(tmp_path, wide, settings):
    # One row a step: a sum in another order could tip a moment or a bf16 weight to its next level.
    job = Job(tmp_path, wide, max_steps=4, global_batch_size=1, max_grad_norm=0, **SIMULATED, **SAVING, **settings)
    expected = job.train(**placed("cpu", "cpu", "cpu"))
    first = job.train(**ON_DISK)
    resumed = job.train(2, resume_from_checkpoint=str(first.folder / "checkpoint-2"), state_shares=[5, 1], **SCATTERED)
    assert first.curve == pytest.approx(expected.curve, rel=1e-6)
    assert resumed.column("loss") == pytest.approx(expected.column("loss")[2:], rel=1e-5)


def test_a_checkpoint_from_the_disk_has_the_bits_of_one_from_memory(job):
    job.settings |= {"deterministic": True, "max_steps": 3} | SMALL_WAVES
    runs = [job.train(2, **places) for places in (placed(), ON_DISK)]
    in_memory, from_disk = ((run.final / "model.safetensors").read_bytes() for run in runs)
    assert in_memory == from_disk and runs[0].curve == runs[1].curve


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_without_clipping_the_host_updates_during_the_backward_pass(tmp_path, lora):
    job = make_job(tmp_path, lora, {"tie_word_embeddings": True}, max_grad_norm=0, max_steps=4, **SIMULATED, **SAVING)
    expected = oracle.train(job)
    assert_same_training(job, job.train(2, **SCATTERED, **SMALL_WAVES), expected)

    def overlaps(**changes):
        run = job.train(options=["--profile"], max_steps=2, **placed(optimizer="cpu"), **changes)
        events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
        names = [event["name"] for event in events]  # in the order in which the work was queued
        return "attention_backward" in names[names.index("adamw") :]

    assert overlaps() and not overlaps(max_grad_norm=1)


def test_a_loss_that_is_not_finite_updates_nothing_early(tmp_path):
    model = oracle.load(write_model(tmp_path / "model"))
    model.model.embed_tokens.weight.data[200] = float("nan")
    model.save_pretrained(tmp_path / "model")
    samples = [{"input_ids": ids, "labels": ids} for ids in ([1, 2, 3, 4], [1, 200, 3, 4])]
    job = Job(tmp_path, tmp_path / "model", samples, max_grad_norm=0, warmup_steps=0, **SIMULATED, **SCATTERED)
    assert "row 2 of the prepared data" in job.train(2, status=1).error


def test_auto_offloads_as_few_units_as_it_must_and_uses_a_disk_only_if_it_has_one(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_attention_heads": 32, "model_type": "llama"}))
    job = Job(tmp_path, tmp_path, device="cuda", bf16=True, sequence_len=2048, global_batch_size=8)

    def plan(status=0, folder=None, **node):
        nodes = [{"count": 1, "gpus": 1, "gpu": "h100-80gb"} | node]
        config = job.config(cluster={"nodes": nodes}, offload={"folder": folder})
        return json.loads(ballast("plan", config, "--json", status=status).stdout)

    roomy = plan(host_memory="256GiB", folder="/local", local_disk="1TiB")
    (rank,) = roomy["ranks"]
    a_block = 16 * 4096 * (4 * 4096 + 3 * 11008)
    assert roomy["settings"]["placement"]["optimizer"].startswith("cpu:") and roomy["nodes"][0]["disk_bytes"] == 0
    assert 0 <= rank["device_capacity_bytes"] - rank["device_margin_bytes"] - rank["device_bytes"] < a_block

    (tight,) = (it.partition(" of")[0] for it in plan(3, host_memory="24GiB")["remedies"] if "host memory" in it)
    assert plan(host_memory=tight, folder="/local", local_disk="1TiB")["nodes"][0]["disk_bytes"] == 0
    refused = plan(3, host_memory="24GiB", local_disk="1TiB")
    assert refused["nodes"][0]["disk_bytes"] == 0 and "offload.folder" in refused["remedies"][-1]
    needed = int(refused["remedies"][-1].split()[0])
    (node,) = plan(host_memory="24GiB", folder="/local", local_disk=f"{needed}GiB")["nodes"]
    assert 0 < node["disk_bytes"] <= needed << 30 and node["disk_bytes_written_each_day"] > 100 * node["disk_bytes"]
    assert not plan(3, host_memory="24GiB", folder="/local", local_disk=f"{needed - 1}GiB")["fits"]


def scratch_files(ranks):
    links = (link for rank in ranks for link in Path(f"/proc/{rank}/fd").iterdir())
    return [link for link in links if link.exists() and str(link.readlink()).startswith(f"{SCRATCH}/#")]


def test_the_scratch_files_are_as_planned_and_no_kill_can_leave_one(job, disk):
    job.settings |= ON_DISK | SAVING
    planned = job.plan(2)["nodes"][0]["disk_bytes"]
    disk.set("create */checkpoint-2.* hold")
    with Launch(job, 2, disk.env) as launch:
        launch.wait_until(lambda: launch.has_taken(2))
        files = [file.stat() for file in scratch_files(launch.ranks())]
    assert sum(file.st_size for file in files) == planned
    assert [(file.st_nlink, file.st_mode & 0o77) for file in files] == [(0, 0)] * 2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("write", errno.ENOSPC, "No space left"),
        ("write", errno.EIO, "Can't write"),
        ("read", errno.EIO, "Can't read"),
    ],
    ids=["full", "failed-write", "failed-read"],
)
def test_a_disk_that_fails_ends_all_ranks_and_costs_no_checkpoint(job, disk, call, error, words):
    job.settings |= ON_DISK | SAVING
    expected = job.train(2).curve
    disk.set("create */checkpoint-4.* hold")
    with Launch(job, 2, disk.env, output="run") as launch:
        launch.wait_until(lambda: launch.has_taken(4) and (launch.folder / "checkpoint-2").exists())
        disk.set(f"{call} {SCRATCH_FILE} {error}")
        failed = launch.finish(1)
    assert words in failed.error and f"offload.folder, {SCRATCH}" in failed.error and "resume" in failed.error
    assert saved_steps(failed.folder)
    for step in saved_steps(failed.folder):
        ballast("inspect", failed.folder / f"checkpoint-{step}", "--verify")
    assert job.train(2, output="run").curve == pytest.approx(expected, rel=1e-6)


def test_a_save_that_cannot_read_the_disk_is_tried_again(job, disk):
    disk.set("create */checkpoint-2.* hold")
    with Launch(job, 2, disk.env, **placed(optimizer="nvme"), **SAVING) as launch:
        launch.wait_until(lambda: launch.has_taken(2))
        disk.set(f"fetch {SCRATCH_FILE} {errno.EIO}")
        launch.wait_until(lambda: "wasn't saved" in launch.log)
        disk.set()
        run = launch.finish()
    assert "Can't read the offloaded state" in run.log and run.final.exists()


def test_a_disk_that_has_filled_since_the_plan_is_found_before_training(job, disk):
    disk.set(f"reserve {SCRATCH_FILE} {errno.ENOSPC}")
    run = job.train(2, status=3, env=disk.env, **ON_DISK)
    assert "No space left" in run.error and "Free some space" in run.error and not run.steps


@pytest.mark.parametrize(
    ("folder", "reason"),
    [("/no/such/folder", "No such file"), ("/dev/shm", "in memory"), ("$NOT_SET_ANYWHERE/a", "isn't set")],
)
def test_a_useless_folder_is_an_error_if_it_is_needed_and_else_a_warning(job, folder, reason):
    assert reason in job.train(2, status=2, **placed(optimizer="nvme", folder=folder)).error
    log = job.train(2, max_steps=1, offload={"folder": folder}).log
    assert log.count(reason) == 1 and "does without any" in log


def test_a_supervisor_blames_the_rank_whose_disk_is_gone(job):
    wrapper = [
        "sh",
        "-c",
        f'export NODE_DISK={SCRATCH}; [ $OMPI_COMM_WORLD_RANK = 0 ] || NODE_DISK=/gone; exec "$@"',
        "sh",
    ]
    config = job.config(cluster={"rank_wrapper": wrapper}, **placed(optimizer="nvme", folder="$NODE_DISK"))
    log = ballast("launch", config, "-n", 2, status=1).stderr
    assert "rank 1" in log and "/gone" in log and "Restart" in log


def test_the_folder_may_name_a_variable_and_nvme_needs_one(job):
    run = job.train(max_steps=1, env={"NODE_DISK": SCRATCH}, **placed(optimizer="nvme", folder="${NODE_DISK}"), **LORA)
    assert "optimizer (nvme)" in run.log
    assert "Add offload.folder" in job.train(status=2, offload={"optimizer": "nvme"}).error
    for wrong in ("cpu:", "cpu:-1", "cpu:1+cpu:2", "ssd:3", "cpu:1+", ["cpu"]):
        assert "cpu:12+nvme:40" in job.train(status=2, **placed(wrong)).error


def test_a_job_trains_saves_and_resumes_in_less_memory_than_its_state(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 64}
    model = write_model(tmp_path / "model", num_hidden_layers=12, **shape)
    job = Job(tmp_path, model, [random_sample(0, 16)], offload={"folder": SCRATCH}, lr_scheduler="constant")
    assert 4 * (model / "model.safetensors").stat().st_size > 690 << 20
    limit = {"SLURMD_NODENAME": "here", "SLURM_MEM_PER_NODE": "450"}
    for steps in (1, 2):
        run = job.train(output="run", max_steps=steps, env=limit)
        (rank,) = run.summary["ranks"]
        assert "nvme" in run.log and ("Resuming" in run.log) == (steps == 2)
        assert rank["peak_host_bytes"] <= rank["planned_host_bytes"] <= 450 << 20

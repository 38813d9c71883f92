"""When a run saves, and what it does about a disk that is slow, full or failing."""

import errno
import os
import subprocess
import time

import h5py
import pytest
from safetensors.torch import load_file

from jobs import LORA, OFFLOAD_ALL, SIMULATED, ballast, command
from launches import Launch, saved_steps


def every(steps):
    return {"save_strategy": "steps", "save_steps": steps}


def shard_contents(checkpoint):
    found = {}
    for path in checkpoint.glob("rank-*.h5"):
        with h5py.File(path, locking=False) as shard:
            for field in set(shard) - {"blocks"}:
                found |= {(path.name, field, name): part[:].tobytes() for name, part in shard[field].items()}
    assert found
    return found


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "held", "goes_on"),
    [
        ({}, "sync", True),
        ({"snapshot_to_host": False}, "write", False),
        (SIMULATED | {"snapshot_to_host": True, "optimizer": "adafactor"}, "write", True),
        (SIMULATED | {"snapshot_to_host": False, "optimizer": "adamw_8bit"}, "write", False),
        (SIMULATED | OFFLOAD_ALL | LORA, "write", False),
    ],
    ids=["slow-sync", "in-place", "from-a-snapshot", "from-the-device", "offloaded"],
)
def test_training_goes_on_beside_a_save_and_never_changes_what_is_saved(job, disk, settings, held, goes_on):
    job.settings |= settings | every(6) | {"deterministic": True, "sharding": "full"}
    expected = shard_contents(job.train(2).folder / "checkpoint-6")
    disk.set(f"{held} */checkpoint-6.*/rank-00001.h5 hold")
    with Launch(job, 2, disk.env) as launch:
        launch.wait_until(lambda: launch.has_taken(10 if goes_on else 6))
        time.sleep(0.5)
        assert launch.has_taken(7) == goes_on and saved_steps(launch.folder) == []
        disk.set()
        run = launch.finish()
    assert shard_contents(run.folder / "checkpoint-6") == expected
    assert goes_on or run.steps[6]["save_wait_seconds"] > 0.1


def test_saves_by_epoch_by_time_and_for_recovery(job):
    assert saved_steps(job.train(save_strategy="epoch", saves_per_epoch=1).folder) == [5, 10]
    job.settings |= {"max_steps": 1_000_000, "save_total_limit": 3}
    for settings, kept, mark in (
        ({"save_seconds": 0.01}, 3, "\n"),
        ({"recovery_save_seconds": 0.01}, 2, ", for recovery\n"),
    ):
        with Launch(job, 1, **settings) as launch:
            launch.wait_until(lambda launch=launch, kept=kept: launch.log.count("Saved ") > kept)
            launch.process.terminate()
            run = launch.finish(75)
        steps = saved_steps(run.folder)
        assert all(f"checkpoint-{step}{mark}" in run.log for step in steps[:-1])
        assert len([step for step in steps if f"checkpoint-{step}{mark}" in run.log]) == kept


@pytest.mark.parametrize(
    "rule",
    [
        f"write */checkpoint-4.*/rank-00001.h5 {errno.ENOSPC}",
        f"sync */checkpoint-4.*/rank-00000.h5 {errno.EIO}",
        f"rename */checkpoint-4.* {errno.EIO}",
    ],
    ids=lambda rule: rule.split()[0],
)
def test_pitfall_18_a_failed_save_keeps_the_older_ones_and_training_goes_on(job, disk, rule):
    disk.set(rule)
    run = job.train(2, env=disk.env, **every(2))
    assert run.log.count("warning:") == 1 and "Step 4 wasn't saved" in run.log
    assert os.strerror(int(rule.split()[-1])) in run.log
    assert saved_steps(run.folder) == [2, 6, 8, 10]
    assert not list(run.folder.glob(".ballast-claims/*/*.tmp"))


def test_pitfall_18_saves_that_keep_failing_stop_the_run(job, disk):
    job.settings |= every(1)
    disk.set(f"write */checkpoint-[3-9].*.h5 {errno.ENOSPC}")
    run = job.train(2, status=1, env=disk.env, output="run")
    assert "5 saves in a row have failed" in run.error and "No space left" in run.error
    assert (saved_steps(run.folder), run.summary["status"]) == ([1, 2], "failed")
    assert job.train(2, output="run").curve == job.train(2).curve


def test_pitfall_18_the_last_save_and_the_metrics_wait_for_space(job, disk):
    disk.set(f"write */metrics.jsonl {errno.ENOSPC}", f"write *.h5 {errno.ENOSPC}")
    with Launch(job, 2, disk.env) as launch:
        launch.wait_until(lambda: "Step 10 wasn't saved" in launch.log)
        disk.set()
        run = launch.finish()
    assert run.column("step") == list(range(1, 11)) and load_file(run.final / "model.safetensors")


def test_the_last_save_is_tried_again_however_many_failed_before_it(job, disk):
    disk.set(f"write *.h5 {errno.ENOSPC}")
    with Launch(job, 1, disk.env, **every(2)) as launch:
        launch.wait_until(lambda: "Step 10 wasn't saved" in launch.log)
        disk.set()
        assert saved_steps(launch.finish().folder) == [10]


def test_a_checkpoint_that_cant_be_deleted_is_only_a_warning(job, disk):
    disk.set(f"rename */checkpoint-2 {errno.EIO}")
    run = job.train(env=disk.env, save_total_limit=1, **every(2))
    assert "cannot delete" in run.log and saved_steps(run.folder) == [2, 10]


def test_pitfall_18_a_disk_that_is_too_small_is_said_before_step_1(job):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root")
    (small := job.folder / "small").mkdir()

    def train_within(script, **changes):
        words = command("train", job.config(output="small/run", **changes))
        return subprocess.run(
            ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', small, *words], capture_output=True, text=True
        )

    three_megabytes = 'mount -t tmpfs -o size=3m small "$0"'  # a checkpoint takes 0.9
    refused = train_within(three_megabytes, **every(2))
    assert refused.returncode == 3 and "save_total_limit" in refused.stderr and "step 1/" not in refused.stderr
    fitted = train_within(three_megabytes, save_total_limit=1, **every(2))
    assert fitted.returncode == 0 and "wasn't saved" not in fitted.stderr, fitted.stderr
    chatty = train_within(three_megabytes, max_steps=5000)
    assert chatty.returncode == 3 and "the logs 3.3 MiB" in chatty.stderr, chatty.stderr
    for size, makes_them in (("1600k", False), ("2600k", True)):
        tight = train_within(three_megabytes.replace("3m", size), recovery_save_seconds=0.001, max_steps=300)
        assert tight.returncode == 0 and "wasn't saved" not in tight.stderr, tight.stderr
        assert (", for recovery" in tight.stderr) == makes_them != ("no room for recovery" in tight.stderr)


def test_a_second_job_is_refused_and_consolidating_works_while_the_first_trains(job):
    job.settings |= LORA | every(1) | {"max_steps": 1_000_000, "save_total_limit": 1}
    with Launch(job, output="run") as launch:
        launch.wait_until(lambda: "Saved " in launch.log)
        assert "in use by another job" in job.train(status=2, output="run").error
        for number in range(10):
            ballast("consolidate", launch.folder, "-o", job.folder / f"merged-{number}", "--merge")
        launch.process.terminate()
        assert "warning" not in launch.finish(75).log

"""Checkpoints, as a whole run writes and reads them."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import time

import pytest
from safetensors.torch import load_file

import oracle
from jobs import LORA, OFFLOAD_ALL, QLORA, SIMULATED, Job, Run, ballast, command, random_samples, write_lines
from launches import saved_steps


def rewind(folder, step):
    """Leaves a finished run as a kill just after that step's save would have, but for its later metrics."""
    shutil.rmtree(folder / "final")
    for saved in saved_steps(folder):
        if saved > step:
            shutil.rmtree(folder / f"checkpoint-{saved}")


def read_or_end(terminal):
    with contextlib.suppress(OSError):  # which is how a terminal ends
        return terminal.read1()
    return b""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {}),
        (LORA | {"lora_dropout": 0.1}, {}),
        (QLORA, SIMULATED | OFFLOAD_ALL),
        ({"optimizer": "adafactor"} | SIMULATED, {"state_shares": [1, 0, 2]}),
    ],
    ids=["full", "lora", "qlora", "adafactor"],
)
def test_pitfall_14_saved_on_two_ranks_and_resumed_on_three(job, before, after):
    del job.settings["global_batch_size"], job.settings["max_steps"]
    job.settings |= before | {"num_epochs": 2, "save_strategy": "steps", "save_steps": 3, "val_set_size": 3}
    unbroken = job.train(2, output="run", micro_batch_size=2)
    rewind(unbroken.folder, 3)
    resumed = job.train(3, output="run", micro_batch_size=1, **after)
    assert "Resuming from" in resumed.log and "keeps its global batch of 4 rows" in resumed.log
    assert resumed.column("step") == list(range(1, 11))
    assert resumed.column("world_size") == [2] * 3 + [3] * 7
    assert resumed.curve == pytest.approx(unbroken.curve, rel=1e-5)


@pytest.mark.parametrize("step", [5, 7], ids=["at-an-epochs-end", "in-the-second-epoch"])
def test_pitfall_15_a_resumed_run_takes_the_same_samples(job, step):
    job.settings |= {
        "shuffle": True,
        "deterministic": True,
        "max_steps": 12,
        "save_strategy": "steps",
        "save_steps": step,
    }
    unbroken = job.train(2, output="run")
    tokens = unbroken.column("tokens")
    assert tokens[:5] != tokens[5:10] and sum(tokens[:5]) == sum(tokens[5:10])
    rewind(unbroken.folder, step)
    resumed = job.train(2, output="run")
    assert f"at step {step} of 12" in resumed.log
    assert (resumed.column("tokens"), resumed.curve) == (tokens, unbroken.curve)


def test_8_bit_moments_and_the_loss_scale_are_restored(job):
    job.settings |= SIMULATED | {"optimizer": "paged_adamw_8bit", "fp16": True, "global_batch_size": 1}
    job.settings |= {"save_strategy": "steps", "save_steps": 6}
    unbroken = job.train(2, output="run")
    assert unbroken.column("loss_scale")[5] < 65536
    rewind(unbroken.folder, 6)
    resumed = job.train(3, output="run")
    assert resumed.column("loss_scale") == unbroken.column("loss_scale")
    assert resumed.curve == pytest.approx(unbroken.curve, rel=1e-5)


def test_pitfall_21_an_adapter_has_every_tensor_whole(job, llama, tmp_path):
    run = job.train(4, **LORA, sharding="full", state_shares=[1, 0, 1, 5])
    ballast("consolidate", run.folder, "-o", tmp_path / "consolidated")
    expected = load_file(oracle.write_adapter(tmp_path / "peft", llama) / "adapter_model.safetensors")
    for folder in (run.final, run.folder / "checkpoint-10/adapter", tmp_path / "consolidated"):
        tensors = load_file(folder / "adapter_model.safetensors")
        assert {name: it.shape for name, it in tensors.items()} == {name: it.shape for name, it in expected.items()}
        assert all(tensor.all() for tensor in tensors.values())
    (run.folder / "checkpoint-10/rank-00002.h5").unlink()
    assert "rank-00002.h5" in ballast("consolidate", run.folder, "-o", tmp_path / "broken", status=2).stderr
    assert not (tmp_path / "broken").exists()


def test_a_merged_model_gives_the_adapters_logits(job, llama, tmp_path):
    run = job.train(2, **LORA)
    ballast("consolidate", run.folder, "-o", tmp_path / "merged", "--merge")
    merged, adapted = oracle.load(tmp_path / "merged"), oracle.load(llama, run.final)
    assert oracle.relative_error(oracle.logits(merged, job.samples), oracle.logits(adapted, job.samples)) < 1e-5


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job):
    job.settings |= {"save_strategy": "steps", "save_steps": 4}
    unbroken = job.train(2, output="run")
    rewind(unbroken.folder, 8)
    shard = unbroken.folder / "checkpoint-8/rank-00001.h5"
    damaged = bytearray(shard.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    shard.write_bytes(damaged)
    ballast("inspect", shard.parent, "--verify", status=1)
    resumed = job.train(2, output="run")
    assert str(shard) in resumed.log and "at step 4 of 10" in resumed.log
    assert resumed.curve == unbroken.curve


def test_a_changed_run_is_refused_untouched_and_a_longer_one_goes_on(job):
    run = job.train(output="run", max_steps=4)
    before = contents(run.folder)
    assert "learning_rate: was 0.002, is 0.01" in job.train(2, 2, output="run", learning_rate=0.01).error
    assert "may only grow" in job.train(2, 2, output="run", max_steps=3).error
    other = [{"path": str(write_lines(job.folder / "other.jsonl", job.samples[1:]))}]
    assert "the prepared data" in job.train(2, 2, output="run", datasets=other).error
    assert contents(run.folder) == before

    assert job.train(output="run", max_steps=4).curve == run.curve
    assert job.train(output="run", max_steps=6).column("step") == [1, 2, 3, 4, 5, 6]
    fresh = job.train(output="run", options=["--fresh"], max_steps=2, learning_rate=0.01)
    assert fresh.column("step") == [1, 2]
    assert (run.folder / "previous-run-1/checkpoint-6").is_dir()


def test_old_checkpoints_go_and_the_resolved_config_runs_as_it_is(job):
    run = job.train(2, save_strategy="steps", save_steps=3, save_total_limit=2)
    assert sorted(path.name for path in run.folder.glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-9"]
    assert json.loads(ballast("inspect", run.folder, "--verify", "--json").stdout)["step"] == 10
    assert (run.summary["status"], run.summary["steps"], len(run.summary["ranks"])) == ("completed", 10, 2)
    again = job.folder / "again"
    done = ballast("train", run.folder / "config.resolved.yaml", "--set", f"output_dir={again}", ranks=2)
    assert Run(again, done).curve == run.curve


@pytest.mark.parametrize(("ranks", "sent"), [(1, signal.SIGTERM), (2, signal.SIGUSR1)])
def test_a_signal_stops_the_run_after_a_checkpoint(tmp_path, llama, ranks, sent):
    job = Job(tmp_path, llama, random_samples(9), max_steps=1_000_000)
    config = job.config()
    metrics = job.output / "metrics.jsonl"
    with subprocess.Popen(command("train", config, ranks=ranks), stderr=subprocess.DEVNULL) as process:
        try:
            while not (metrics.exists() and metrics.stat().st_size):
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(sent)
            assert process.wait(60) == 75
        finally:
            process.terminate()
    summary = json.loads((job.output / "summary.json").read_text())
    assert summary["status"] == "stopped"
    ballast("inspect", job.output / f"checkpoint-{summary['steps']}", "--verify")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_bar_and_the_log_plain_lines(job, ranks):
    ours, theirs = pty.openpty()
    config = job.config(max_steps=3)
    subprocess.run(command("train", config, ranks=ranks), stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(theirs)
    with os.fdopen(ours, "rb") as terminal:
        shown = b"".join(iter(lambda: read_or_end(terminal), b"")).decode()
    assert "\x1b[2K" in shown and "tokens/s" in shown
    log = (job.output / "train.log").read_text()
    assert "\x1b" not in log and "step 2/3  loss" in log

"""Runs that are killed again and again. scripts/soak.sh asks for many more kills."""

import os
import random
import re
import time

import pytest

from jobs import LORA, OFFLOAD_ALL, SIMULATED, Job, ballast
from launches import Launch, saved_steps

KILLS = int(os.environ.get("BALLAST_KILLS", "3"))
SEED = int(os.environ.get("BALLAST_KILL_SEED", "0"))
STEPS = 60
KINDS = [{}, LORA | {"lora_dropout": 0.1}, SIMULATED | {"optimizer": "adafactor"}, SIMULATED | OFFLOAD_ALL | LORA]


def kill_once(job, ranks, chance):
    """Returns when the kill came, or None if the run had finished."""
    before = max(saved_steps(job.folder / "run"), default=0)
    with Launch(job, ranks, output="run") as launch:
        # Every step saves, so most moments are inside a save.
        moment = "starting" if chance.random() < 0.25 else "training"
        step = min(before + chance.randint(1, 8), STEPS)
        if moment == "starting":
            launch.wait_until(launch.ranks)
        else:
            launch.wait_until(lambda: launch.has_taken(step) or "Done:" in launch.log)
        time.sleep(chance.uniform(0, 0.8 if moment == "starting" else 0.05))
        victims = launch.ranks()
        launch.kill(victims if chance.random() < 0.5 else chance.sample(victims, min(1, len(victims))))
        status = launch.process.wait(60)
    assert "error:" not in launch.log and "warning:" not in launch.log, launch.log
    if "step " in launch.log and before:
        assert f"at step {before} of" in launch.log
    announced = [int(step) for step in re.findall(r"Saved .*checkpoint-(\d+)", launch.log)]
    saved = saved_steps(launch.folder)
    assert max(saved, default=0) >= max([before, *announced])
    for step in saved:
        ballast("inspect", launch.folder / f"checkpoint-{step}", "--verify")
    if status == 0:
        return None
    if any(launch.folder.glob(".ballast-claims/*/checkpoint-*")):
        return "saving"
    return "training" if launch.has_taken(before + 1) else "starting"


@pytest.mark.parametrize("same_layout", [False, True], ids=["other-ranks-each-time", "deterministic"])
def test_pitfall_17_killed_at_random_moments(tmp_path, llama, same_layout):
    chance = random.Random(SEED)
    wanted = max(2, KILLS // 4) if same_layout else KILLS
    moments, worst, ranks = [], 0.0, 2
    while len(moments) < wanted:
        number = len(list(tmp_path.iterdir()))
        (folder := tmp_path / str(number)).mkdir()
        job = Job(folder, llama, max_steps=STEPS, shuffle=True, val_set_size=3, eval_steps=7, **KINDS[number % 4])
        job.settings |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "deterministic": same_layout}
        unbroken = job.train(2)
        while len(moments) < wanted and not (folder / "run/final").exists():
            ranks = 2 if same_layout else chance.choice([other for other in (1, 2, 3, 4) if other != ranks])
            moments += filter(None, [kill_once(job, ranks, chance)])
        resumed = job.train(2, output="run")
        assert resumed.column("step") == list(range(1, STEPS + 1))
        worst = max(worst, *(abs(a / b - 1) for a, b in zip(resumed.curve, unbroken.curve, strict=True)))
        assert worst <= (0 if same_layout else 1e-4)
        if same_layout:
            (ours,), (theirs,) = (run.final.glob("*.safetensors") for run in (resumed, unbroken))
            assert ours.read_bytes() == theirs.read_bytes()
    counts = {moment: moments.count(moment) for moment in sorted(set(moments))}
    print(f"\n{len(moments)} kills, while {counts}; the largest relative error is {worst:.1e}")

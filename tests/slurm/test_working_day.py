"""Choosing what to ask Slurm for, and sweeps, on a real cluster."""

import json
import subprocess

import pytest
import yaml

from browser import Page
from jobs import SIMULATED, Run
from submitted import finish

GRID = ["--sweep", "learning_rate=[0.002, 1e-4]", "--sweep", "weight_decay=[0.1, 0]"]


@pytest.mark.site("two-partitions")
def test_advice_is_a_config_that_submit_takes(cluster, held):
    def advise(*options, status=0, **changes):
        return cluster.run("ballast", "advise", held.config(**SIMULATED | changes), *options, status=status)

    busy = cluster.run(
        "sbatch", "--parsable", "-p", "volta", "--exclusive", "-t", "15", "-o", "/dev/null", "--wrap", "sleep 900"
    )
    held.wait_until(lambda: cluster.job_field(busy.stdout.strip(), "JobState") == "RUNNING")
    advice = json.loads(advise("--json").stdout)
    ways = {way["gpu"]: way for way in reversed(advice["ways"])}
    assert {gpu: way["partition"] for gpu, way in ways.items()} == {
        "v100-16gb": "volta",
        "a100-40gb": "newer",
        "h100-80gb": "newer",
    }
    assert ways["v100-16gb"]["seconds_to_start"] > 600 and ways["h100-80gb"]["seconds_to_start"] < 60
    assert "20:00" in ways["v100-16gb"]["config"] and "smaller model, a100-40gb" in str(advice["notes"])
    assert advice["ways"][advice["chosen"]]["partition"] == "newer" and len(cluster.queue()) == 1
    cluster.run("scancel", busy.stdout.strip())
    refused = advise(status=1, slurm={"partition": "volta", "reservation": "none-such"}).stdout
    assert "Slurm refuses 1 x v100-16gb" in refused and "h100" not in refused

    printed = advise(slurm={"partition": "newer"}).stdout
    chosen = yaml.safe_load(printed[printed.index("# The way") :])
    cluster.run("ballast", "submit", held.config(**SIMULATED | chosen), "--profile")
    finish(cluster, held)
    assert (held.output / "profile.json").exists()


def test_a_sweep_finishes_through_a_killed_node_and_a_stop(cluster, held):
    held.hold(5)
    nodes = held.on_nodes({"count": 2, "cpus": 3})
    config = held.config(**nodes, elastic={"grow": False}, val_set_size=4, eval_steps=7)
    sweep = held.output

    def submit():
        return cluster.run("ballast", "submit", config, *GRID)

    def runs():
        return cluster.status(sweep)["runs"]

    first = submit()
    assert (
        len(first.stdout.split()) == 4 and len([it for it in (held.folder / "prepared").iterdir() if it.is_dir()]) == 1
    )
    held.wait_until(lambda: runs()[0]["step"] == 5)
    assert not submit().stdout, "runs that are under way are left alone"
    cluster.control("kill-node", "n2")
    held.wait_until(lambda: runs()[0]["restarts"])
    cluster.run("ballast", "stop", sweep, "--no-wait")
    held.release()
    held.wait_until(lambda: cluster.is_idle() and {run["state"] for run in runs()} == {"stopped"})
    assert len(submit().stdout.split()) == 4
    held.wait_until(lambda: {run["state"] for run in runs()} == {"completed"} and cluster.is_idle())
    assert not submit().stdout, "finished runs aren't queued again"

    for run in runs():
        settings = {key: float(run["settings"][key]) for key in ("learning_rate", "weight_decay")}
        swept = Run(sweep / run["folder"], subprocess.CompletedProcess([], 0, stderr=""))
        assert swept.curve == pytest.approx(held.train(val_set_size=4, eval_steps=7, **settings).curve, rel=1e-4)
    cluster.run("ballast", "report", sweep)
    page = Page(sweep / "report.html")
    assert len(page.all("span", "swatch")) == 4 and page.text.count("the lowest") == 1

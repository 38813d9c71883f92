"""A run as TensorBoard's own reader and a real browser see it."""

import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from browser import Page
from jobs import ballast, write_lines

MARKUP = '</title></svg><img src=x onerror="document.title=1"><b>&amp;'


def scalars_of(run):
    events = EventAccumulator(str(run.folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_each_metric_once_after_a_resume_from_an_earlier_step(job):
    settings = {"output": "run", "val_set_size": 4, "eval_steps": 2, "save_steps": 3, "save_strategy": "steps"}
    job.train(max_steps=5, **settings)
    shutil.rmtree(job.output / "checkpoint-5")
    run = job.train(2, max_steps=8, wandb_project="mine", **settings)
    assert run.log.count(f"wandb sync -p PROJECT {run.folder}/tensorboard") == 1
    expected = {}
    for line in map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines()):
        for key in line.keys() - {"step", "time"}:
            tag = key.replace("eval_", "eval/") if key.startswith("eval_") else f"train/{key}"
            expected.setdefault(tag, []).append((line["step"], pytest.approx(line[key], rel=1e-7)))
    assert scalars_of(run) == expected and len(expected["train/loss"]) == 8 and "eval/loss" in expected
    assert len(scalars_of(job.train(max_steps=2, options=["--fresh"], **settings))["train/loss"]) == 2


def test_tensorboard_can_be_turned_off_and_cannot_end_a_run(job):
    assert not (job.train(max_steps=1, use_tensorboard=False).folder / "tensorboard").exists()
    (job.folder / "run").mkdir()
    (job.folder / "run/tensorboard").touch()
    assert job.train(output="run", max_steps=3).log.count("TensorBoard gets no more") == 1


def test_the_report_shows_the_run_and_keeps_text_as_text(job):
    run = job.train(2, output="<b>run & 'co'", val_set_size=4, eval_steps=5, save_steps=4, save_strategy="steps")
    state = json.loads((run.folder / "launch/state.json").read_text())
    state["restarts"] = [{"time": "<b>", "step": 6, "cause": MARKUP, "is_failure": True}]
    (run.folder / "launch/state.json").write_text(json.dumps(state))
    assert ballast("report", run.folder).stdout == f"{run.folder}/report.html\n"
    page = Page(run.folder / "report.html")
    assert not page.all("img") + page.all("b") + page.all("script")
    assert MARKUP in page.text and run.folder.name in page.text and "checkpoint-8" in page.text
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)

    curves = [[float(point.split(",")[1]) for point in line["points"].split()] for line in page.all("polyline")]
    assert [len(curve) for curve in curves] == [10, 3, 10, 10, 10, 10]
    losses = run.column("loss")
    slope = (curves[0][-1] - curves[0][0]) / (losses[-1] - losses[0])
    assert slope < 0 and curves[0] == pytest.approx([curves[0][0] + slope * (x - losses[0]) for x in losses], abs=2)
    assert (len(page.all("path", "restart")), len(page.all("path", "checkpoint"))) == (6, 18)
    assert [(int(bar["value"]), int(bar["max"])) for bar in page.all("progress")] == [
        (rank[f"peak_{place}_bytes"], rank[f"planned_{place}_bytes"])
        for rank in run.summary["ranks"]
        for place in ("device", "host")
    ]


def test_the_report_of_a_long_run_that_was_killed_is_small(tmp_path):
    lines = [{"step": step, "loss": None if step == 7 else 1 / step, "grad_norm": 0} for step in range(1, 100_001)]
    metrics = write_lines(tmp_path / "metrics.jsonl", lines)
    with metrics.open("a") as file:
        file.write('{"step": 100001, "lo')
    ballast("report", tmp_path, "-o", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert len(text) < 100_000 and "1e-05 at step 100000" in text and "nan" not in text
    assert "isn't an .html file" in ballast("report", tmp_path, "-o", metrics, status=2).stderr


def test_several_runs_side_by_side(job):
    job.settings |= {"val_set_size": 4, "eval_steps": 2, "max_steps": 6}
    runs = [job.train(output="a/<b>"), job.train(output="b/run", learning_rate=0.3), job.train(val_set_size=0)]
    folders = [run.folder for run in runs]
    compared = json.loads(ballast("status", *folders, "--json").stdout)
    for run, shown in zip(runs[:2], compared["runs"], strict=False):
        step, best = min(run.evaluations.items(), key=lambda item: item[1])
        assert (shown["eval_loss"], shown["best_eval_loss"], shown["best_eval_step"]) == (
            run.evaluations[6],
            best,
            step,
        )
        assert (run.summary["eval_loss"], run.summary["best_eval_loss"]) == (run.evaluations[6], best)
    assert compared["best"] == str(min(runs[:2], key=lambda run: min(run.evaluations.values())).folder)
    assert [float(run["settings"]["learning_rate"]) for run in compared["runs"]] == [2e-3, 0.3, 2e-3]
    assert set(compared["runs"][0]["settings"]) == {"learning_rate", "val_set_size"}
    assert compared["runs"][2]["eval_loss"] is None and len(ballast("status", *folders).stdout.splitlines()) == 4

    ballast("report", *folders, "-o", job.folder / "all.html")
    page = Page(job.folder / "all.html")
    assert "a/<b>" in page.text and not page.all("b") and len({it["style"] for it in page.all("g")}) == 3
    assert [len(line["points"].split()) for line in page.all("polyline")][:6] == [6, 6, 6, 4, 4, 0]
    assert "holds no run" in ballast("status", folders[0], job.folder, status=2).stderr

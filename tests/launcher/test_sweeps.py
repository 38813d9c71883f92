"""What a sweep would submit, and what it refuses. No Slurm is needed."""

import pytest
import yaml

from jobs import ballast, write_lines


def sweep(job, *axes, status=0, options=("--dry-run",), **changes):
    words = [word for axis in axes for word in ("--sweep", axis)]
    return ballast("submit", job.config(**changes), *words, *options, status=status)


def frozen(job):
    return {it.parents[1].name: yaml.safe_load(it.read_text()) for it in job.output.glob("*/launch/*.yaml")}


def test_a_grid_has_a_folder_for_each_run_whatever_the_order(job):
    sweep(job, "seed=[1, 2]", "learning_rate=[1e-4, 0.5]")
    runs = frozen(job)
    assert {name: (float(it["learning_rate"]), it["seed"]) for name, it in runs.items()} == {
        f"learning_rate={rate},seed={seed}": (float(rate), seed) for rate in ("1e-4", "0.5") for seed in (1, 2)
    }
    sweep(job, "learning_rate=[0.5, 1e-4]", "seed=[2, 1]")
    assert frozen(job).keys() == runs.keys()


def test_values_of_any_form_stay_apart_and_within_the_sweeps_folder(job):
    texts = ["../a b", "../a/b", "$(x) 'é' #", "x" * 300]
    sweep(
        job,
        f"cluster.env.NOTE={texts}",
        "lora_target_modules=[[q_proj, v_proj]]",
        adapter="lora",
        lora_r=2,
        lora_alpha=2,
    )
    runs = frozen(job).values()
    assert sorted(it["cluster"]["env"]["NOTE"] for it in runs) == sorted(texts)
    assert all(it["lora_target_modules"] == ["q_proj", "v_proj"] for it in runs)


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        (["seed"], "no list of values"),
        (["seed=1,2"], "no list of values"),
        (["seed=[]"], "no list of values"),
        (["seed=[1"], "--sweep seed"),
        (["seed=[1, 1]"], "a value twice"),
        (["seed=[1]", "seed=[2]"], "Give it once"),
        (["output_dir=[a, b]"], "can't vary output_dir"),
        (["cluster.env.HF_HOME=[a, b]"], "share their caches"),
        (["sede=[1, 2]"], "sede"),
        ([f"seed={list(range(20))}", f"max_steps={list(range(1, 21))}"], "limit of 256"),
    ],
)
def test_a_bad_sweep_is_refused(job, axes, words):
    assert words in sweep(job, *axes, status=2).stderr and not job.output.exists()


def test_nothing_is_queued_unless_every_run_fits(job):
    done = sweep(job, "device_memory=[1GiB, 8KiB]", status=3, options=(), device="simulated")
    assert "Planning device_memory=8KiB" in done.stderr and not job.output.exists()


def test_a_sweep_and_a_run_do_not_share_a_folder(job):
    job.train(output="run", max_steps=1)
    assert "holds a run of its own" in sweep(job, "seed=[1]", status=2, output="run").stderr
    (job.folder / "sweep").mkdir()
    (job.folder / "sweep/.ballast-sweep").touch()
    assert "holds a sweep" in sweep(job, status=2, output="sweep").stderr
    assert "holds a sweep" in job.train(status=2, output="sweep").error
    sweep(job, output="tried")
    sweep(job, "seed=[1]", output="tried")


def test_complete_runs_are_left_alone_and_still_held_to_their_data(job):
    job.train(output="sweep/seed=1", seed=1, max_steps=3)
    for steps in (3, 2):
        done = sweep(job, "seed=[1]", options=(), output="sweep", max_steps=steps)
        assert "is completed, and is left" in done.stderr and not done.stdout
    write_lines(job.folder / "data.jsonl", job.samples[1:])
    assert (
        "data" in sweep(job, "seed=[2, 1]", status=2, options=(), output="sweep", max_steps=3).stderr.split("error:")[1]
    )
    assert not (job.output / "seed=2").exists()

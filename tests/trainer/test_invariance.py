"""Nothing that only trades memory for speed changes the result."""

import re

import pytest

from jobs import LORA, OFFLOAD_ALL, ON_DISK, QLORA, SCATTERED, SIMULATED, Job, offload, random_samples, write_model
from places import ROOT

METHODS = {
    "full": ({}, {}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "gptj": ({"family": "gptj"}, {}),
    "lora-dropout": ({}, LORA | {"lora_dropout": 0.2}),
    "qlora": ({"hidden_size": 96, "intermediate_size": 411}, QLORA),
    "int8": ({"hidden_size": 96, "intermediate_size": 411}, LORA | {"load_in_8bit": True}),
    "adafactor": ({}, {"optimizer": "adafactor"}),
}
PLAIN = {"gradient_checkpointing": False, "sharding": "full"}
SMALL_WAVES = {"micro_batch_size": 1, "wave_size": 1, "keep_gathered": False}
LEANEST = SIMULATED | OFFLOAD_ALL | SMALL_WAVES | {"gradient_checkpointing": True, "mlp_tile_tokens": 7}
# The number of ranks, and the settings.
LAYOUTS = {
    "recomputed": (1, {"gradient_checkpointing": True, "micro_batch_size": 2, "wave_size": 2}),
    "tiled": (1, {"mlp_tile_tokens": 13}),
    "uneven": (3, SMALL_WAVES | {"batch_shares": [3, 0, 1], "state_shares": [0, 1, 2.5]}),
    "replicated": (2, {"sharding": "replicate_frozen", "keep_gathered": True}),
    "simulated": (2, SIMULATED | offload() | SMALL_WAVES),
    "parameters-offloaded": (2, SIMULATED | offload("parameters") | SMALL_WAVES),
    "optimizer-offloaded": (1, SIMULATED | offload("optimizer") | SMALL_WAVES),
    "activations-offloaded": (1, SIMULATED | offload("activations") | {"micro_batch_size": 1, "wave_size": 3}),
    "leanest": (3, LEANEST),
    "leanest-alone": (1, LEANEST),
    "scattered": (2, LEANEST | SCATTERED | {"context_parallel_size": 2, "wave_size": 2}),
    "on-disk": (2, SMALL_WAVES | ON_DISK),
}


@pytest.fixture(scope="module", params=METHODS)
def job_and_curve(request, tmp_path_factory):
    model, settings = METHODS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    samples = random_samples(41, longest=30)
    job = Job(folder, write_model(folder / "model", **model), samples, sample_packing=True, val_set_size=6)
    job.settings |= PLAIN | settings | {"max_steps": 6}
    return job, job.train().curve


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_curve_does_not_depend_on_the_layout(job_and_curve, layout):
    job, curve = job_and_curve
    ranks, settings = LAYOUTS[layout]
    assert job.train(ranks, **settings).curve == pytest.approx(curve, rel=1e-5)


def test_some_blocks_are_recomputed_when_only_some_fit(job):
    job.settings |= SIMULATED | offload() | {"micro_batch_size": 5, "mlp_tile_tokens": 240}
    cap = job.plan(gradient_checkpointing=False)["ranks"][0]["device_bytes"] - 1
    run = job.train(device_memory=cap)
    assert re.search("[12] of 3 blocks recomputed", run.log)
    assert run.curve == pytest.approx(job.train().curve, rel=1e-5)


def test_dropout_is_drawn_from_the_seed_and_is_off_in_evaluation(job):
    job.settings |= LORA | {"val_set_size": 3}
    plain, dropped = job.train(), job.train(lora_dropout=0.5)
    assert dropped.evaluations[0] == plain.evaluations[0]
    assert dropped.column("grad_norm")[0] != pytest.approx(plain.column("grad_norm")[0], rel=1e-3)
    assert job.train(lora_dropout=0.5).curve == dropped.curve
    assert job.train(lora_dropout=0.5, seed=1).curve != dropped.curve


@pytest.mark.parametrize(("optimizer", "error"), [("adamw_bnb_8bit", 2e-3), ("adamw_torch_4bit", 2e-2)])
def test_adamw_in_fewer_bits_is_the_same_on_any_ranks(job, optimizer, error):
    # One row a step: a sum in another order could tip a moment to the next of its levels.
    job.settings |= {"optimizer": optimizer, "global_batch_size": 1, "max_grad_norm": 0}
    losses = job.train().column("loss")
    assert job.train(3, state_shares=[1, 3, 2]).column("loss") == losses
    # A GPU's attention adds in another order than the CPU's, so it is compared with itself.
    on_gpu = job.train(**SIMULATED, **offload()).column("loss")
    assert job.train(2, **SIMULATED, **OFFLOAD_ALL).column("loss") == on_gpu
    assert job.train(optimizer="adamw_torch").column("loss") == pytest.approx(losses, rel=error)


def waits():
    """Each place where the trainer makes a stream, or the host, wait for another."""
    for path in sorted((ROOT / "trainer").rglob("*.cpp")):
        if path.parent.name in ("doctor", "profile"):
            continue  # no step depends on them
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.search(r"device_?\.(wait|follow|synchronize)\(", line):
                yield f"{path.relative_to(ROOT)}:{number}"


@pytest.mark.parametrize("wait", list(waits()))
def test_every_wait_is_needed(job, wait):
    """The layouts above pass with all the waits. Without any one, the simulated device finds a race."""
    job.settings |= SIMULATED | SMALL_WAVES | {"max_steps": 3, "sharding": "full"}
    layouts = [(2, LEANEST), (1, offload("optimizer")), (2, offload("parameters")), (2, offload())]
    far = [(2, LEANEST | SCATTERED | {"context_parallel_size": 2}), (1, LEANEST | ON_DISK)]
    layouts = far + layouts if re.search("disk_store|shared_rows", wait) else layouts + far
    runs = (job.train(ranks, None, env={"BALLAST_SIMULATED_SKIP_WAIT": wait}, **it) for ranks, it in layouts)
    assert any(run.status == 1 and "A race on the simulated device" in run.log for run in runs)

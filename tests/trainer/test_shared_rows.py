"""Ranks that share each row learn what one rank learns."""

import json

import pytest
import yaml

import oracle
from families import FAMILIES
from jobs import LORA, QLORA, SCATTERED, SIMULATED, Job, ballast, offload, random_sample, random_samples, write_model
from launches import Launch
from parity import assert_same_training, make_job

# Each two fill a row, so a step has the same samples whether they are packed or not. No edge between two samples is at
# an edge between two ranks' slices.
SAMPLES = [random_sample(seed, length, 2) for seed, length in enumerate([41, 7, 22, 26, 25, 23, 13, 35, 30, 18, 9, 39])]
UNPACKED = {"global_batch_size": 6, "max_steps": 4, "warmup_steps": 1}
PACKED = {"sample_packing": True, "global_batch_size": 3}
LEAN = {"gradient_checkpointing": True, "mlp_tile_tokens": 7, "micro_batch_size": 1, "sharding": "full"}
WHOLE_ROWS = {"gemma2": "capped", "qwen3_next": "delta net", "qwen3_5": "delta net", "qwen3_5_moe_text": "delta net"}


@pytest.fixture(scope="module", params=["full", "lora"])
def job_and_oracle(request, tmp_path_factory):
    """The model has 6 query heads and 2 key heads."""
    job = make_job(tmp_path_factory.mktemp(request.param), request.param == "lora", samples=SAMPLES, **UNPACKED)
    return job, oracle.train(job)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "size", "settings"),
    [
        (2, 2, {}),
        (3, 3, PACKED | LEAN),
        (4, 4, PACKED),
        (4, 2, PACKED | LEAN | SIMULATED),
        (3, 2, {"batch_shares": [1, 5, 3]}),
        (3, 3, PACKED | SIMULATED | SCATTERED | {"batch_shares": [4, 0, 1], "state_shares": [0, 2, 1]}),
    ],
    ids=["two", "three", "four", "two-groups", "a-smaller-group", "unequal"],
)
def test_groups_match_transformers(job_and_oracle, ranks, size, settings):
    job, expected = job_and_oracle
    run = job.train(ranks, context_parallel_size=size, **settings)
    assert f"{size} ranks to a row" in run.log and ("the last group has 1" in run.log) == (ranks % size > 0)
    assert_same_training(job, run, expected)


@pytest.mark.parametrize("family", ["gptj", "gpt_neox", *sorted(set(FAMILIES) - set(WHOLE_ROWS))])
def test_each_family_shares_its_rows(tmp_path, family):
    """The families' own tests compare one rank with transformers."""
    shape = FAMILIES.get(family, {"family": family})
    job = Job(tmp_path, write_model(tmp_path / "model", **shape), SAMPLES, max_steps=2, warmup_steps=0, **PACKED)
    job.settings["adam_epsilon"] = 1e-6  # as a gradient of about 1e-8 would turn its rounding into a whole step
    shared = job.train(3, context_parallel_size=3, gradient_checkpointing=len(family) % 2 == 0, **SIMULATED)
    assert shared.curve == pytest.approx(job.train().curve, rel=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
def test_a_layer_that_needs_whole_rows_is_refused_by_name_and_auto_does_without(tmp_path, family):
    job = Job(tmp_path, write_model(tmp_path / "model", **FAMILIES[family]))
    error = job.train(2, status=2, context_parallel_size=2).error
    assert WHOLE_ROWS[family] in error and "global_batch_size to 5" in error
    planned = job.plan(2, sequence_len=4096, global_batch_size=1)
    assert planned["settings"]["context_parallel_size"] == 1


@pytest.mark.parametrize("heads", [(1, 1), (5, 5), (8, 4)], ids=str)
def test_any_number_of_heads_on_ranks_of_any_number_of_threads(tmp_path, heads):
    model = write_model(tmp_path / "model", hidden_size=40, num_attention_heads=heads[0], num_key_value_heads=heads[1])
    job = Job(tmp_path, model, max_steps=3)
    expected = pytest.approx(job.train().curve, rel=1e-5)
    assert job.train(3, context_parallel_size=3).curve == expected
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    assert job.train(2, context_parallel_size=2, env=threads).curve == expected


def test_rows_with_fewer_tokens_than_the_group_has_ranks(tmp_path, llama):
    samples = [random_sample(seed, length) for seed, length in enumerate([2, 3, 2, 9, 2])]
    job = Job(tmp_path, llama, samples, global_batch_size=2, max_steps=4)
    run = job.train(4, context_parallel_size=4, micro_batch_size=1)
    assert run.column("tokens") == [5, 11, 2, 5]
    assert_same_training(job, run, oracle.train(job))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, LORA | {"lora_dropout": 0.3}),
        ({"hidden_size": 96, "intermediate_size": 411}, QLORA),
        (FAMILIES["qwen3_moe"], {"model_config": {"output_router_logits": True, "router_aux_loss_coef": 0.5}}),
    ],
    ids=["dropout", "qlora", "auxiliary-loss"],
)
def test_random_draws_evaluations_and_every_metric_are_those_of_whole_rows(tmp_path, model, settings):
    job = Job(tmp_path, write_model(tmp_path / "model", **model), random_samples(41, longest=30), **settings)
    job.settings |= {"sample_packing": True, "val_set_size": 6, "max_steps": 4}
    shared, whole = job.train(4, context_parallel_size=2, micro_batch_size=2, wave_size=2), job.train()
    assert shared.curve == pytest.approx(whole.curve, rel=1e-5)
    for name in {"tokens", "token_accuracy", "router_loss", "busiest_expert_share"} & set(whole.steps[0]):
        assert shared.column(name) == pytest.approx(whole.column(name), rel=1e-5), name


def test_a_killed_run_resumes_with_another_group_and_other_places(job, disk):
    job.settings |= {"shuffle": True, "val_set_size": 3, "eval_steps": 4, "save_strategy": "steps", "save_steps": 1}
    expected = job.train().curve
    for step, ranks, settings in [(3, 2, SIMULATED | SCATTERED), (7, 3, {})]:
        disk.set(f"create */checkpoint-{step}.* hold")
        with Launch(job, ranks, disk.env, output="run", context_parallel_size=ranks, **settings) as launch:
            saved = launch.folder / f"checkpoint-{step - 1}"
            launch.wait_until(lambda step=step, saved=saved: launch.has_taken(step) and saved.exists())
    resumed = job.train(4, output="run", context_parallel_size=2, offload=SCATTERED["offload"] | {"optimizer": "nvme"})
    assert "at step 6 of" in resumed.log and resumed.curve == pytest.approx(expected, rel=1e-4)


def test_a_loss_that_is_not_finite_names_its_row_once(tmp_path):
    model = oracle.load(write_model(tmp_path / "model"))
    model.model.embed_tokens.weight.data[200] = float("nan")
    model.save_pretrained(tmp_path / "model")
    samples = [{"input_ids": ids, "labels": ids} for ids in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 200, 6])]
    error = Job(tmp_path, tmp_path / "model", samples).train(2, status=1, context_parallel_size=2).error
    assert "on row 2 of the prepared data" in error


@pytest.mark.parametrize(
    ("settings", "rows", "group"),
    [
        ({}, 48, 1),
        ({"context_parallel_size": 4}, 12, 4),
        ({"sequence_parallel_degree": 2}, 24, 2),
        ({"tensor_parallel_size": 2, "dp_shard_size": 2, "dp_replicate_size": 2, "context_parallel_size": 1}, 24, 1),
        ({"tensor_parallel_size": 2, "context_parallel_size": 2, "dp_shard_size": 2}, 12, 4),
    ],
    ids=lambda it: "-".join(it) if isinstance(it, dict) else None,
)
def test_the_default_batch_is_axolotls_and_retuning_keeps_it(job, settings, rows, group):
    job.settings |= {"global_batch_size": None, "micro_batch_size": 2, "gradient_accumulation_steps": 3} | settings
    done = ballast("plan", job.config(), "--json", "-n", 8)
    chosen = json.loads(done.stdout)["settings"]
    assert (chosen["global_batch_size"], chosen["context_parallel_size"]) == (rows, group)
    assert done.stderr.count("It trains the same result") == ("dp_shard_size" in settings)
    retuned = json.loads(ballast("plan", job.config(), "--json", "-n", 8, "--retune").stdout)
    assert retuned["settings"]["global_batch_size"] == rows


def test_the_config_that_a_run_records_gives_the_same_run(job):
    job.settings |= {"global_batch_size": None, "tensor_parallel_size": 2, "context_parallel_size": 2, "max_steps": 2}
    run = job.train(4, **SCATTERED)
    recorded = yaml.safe_load((run.folder / "config.resolved.yaml").read_text())
    assert (recorded["context_parallel_size"], recorded["global_batch_size"]) == (4, 1)
    job.settings = recorded
    assert job.train(4).curve == run.curve


def test_a_last_group_that_is_too_small_for_a_row_gets_none(job):
    job.settings |= (
        SIMULATED | offload() | {"sequence_len": 1 << 16, "context_parallel_size": 3, "global_batch_size": 8}
    )
    job.settings |= {"micro_batch_size": 1, "wave_size": 1, "gradient_checkpointing": True, "mlp_tile_tokens": 512}
    cap = max(rank["device_bytes"] for rank in job.plan(3)["ranks"])
    assert [rank["rows"] for rank in job.plan(4, device_memory=cap + 4096)["ranks"]] == [8, 8, 8, 0]


def test_the_ranks_of_a_tensor_parallel_group_all_get_work(job):
    job.settings |= SIMULATED | {"sequence_len": 2040, "global_batch_size": None, "micro_batch_size": 1}
    assert [rank["rows"] for rank in job.plan(3, tensor_parallel_size=3)["ranks"]] == [1, 1, 1]


def test_auto_shares_a_row_only_if_that_fits_better_or_is_faster(job):
    job.settings |= SIMULATED | {"sequence_len": 1 << 16}
    assert job.plan(2, global_batch_size=2)["settings"]["context_parallel_size"] == 1
    assert job.plan(2, global_batch_size=1)["settings"]["context_parallel_size"] == 2

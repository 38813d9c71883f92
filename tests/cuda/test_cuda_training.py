"""Whole runs with `device: cuda`, through the stand-ins, beside transformers and peft."""

import json

import pytest

import nf4
import oracle
from families import FAMILIES
from jobs import LORA, OFFLOAD_ALL, SCATTERED, Job, ballast, model_with_tokenizer, offload, random_sample, write_model
from parity import assert_same_training, make_job
from stand_ins import ONE_H100, V100_AND_H100, environment, total, train

# Every size suits tensor cores and 16-byte accesses, as a real model's do, but for the vocabulary of 211.
ALIGNED = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
GPUS = pytest.mark.parametrize("gpus", [ONE_H100, V100_AND_H100], ids=["h100", "v100-and-h100"])


@pytest.fixture(scope="module", params=["full", "lora", "qlora"])
def job_and_oracle(request, tmp_path_factory):
    method = request.param
    job = make_job(tmp_path_factory.mktemp(method), method != "full", ALIGNED, sharding="full")
    if method != "qlora":
        return job, oracle.train(job)
    job.settings["adapter"] = "qlora"
    base = oracle.load(job.settings["base_model"], job.settings["lora_model_dir"], trainable=True)
    return job, oracle.train(job, nf4.quantised(base))


def shares(gpus):
    """Both GPUs get rows, and their shards are unequal."""
    return {"batch_shares": [2, 3], "state_shares": [1, 2]} if len(gpus) == 2 else {}


@GPUS
@pytest.mark.parametrize(
    "offloaded",
    [offload(), OFFLOAD_ALL, SCATTERED | {"context_parallel_size": 2}],
    ids=["on-device", "offloaded", "scattered-and-shared"],
)
def test_it_learns_what_transformers_learns_and_resumes_on_other_gpus(job_and_oracle, gpus, offloaded):
    job, expected = job_and_oracle
    run = train(job, gpus, save_strategy="steps", save_steps=6, **offloaded, **shares(gpus))
    assert "warning" not in run.log and total(run, "copies that wait for pageable memory") == 0
    others = V100_AND_H100 if gpus == ONE_H100 else ONE_H100
    resumed = train(job, others, resume_from_checkpoint=str(run.folder / "checkpoint-6"), **offloaded, **shares(others))
    assert resumed.column("step") == [7, 8, 9, 10]
    resumed.steps[:0] = run.steps[:6]
    for it in (run, resumed):
        assert_same_training(job, it, expected, nf4.quantised if job.settings.get("adapter") == "qlora" else None)


@GPUS
def test_half_precision_follows_within_its_rounding_and_keeps_to_aligned_products(job_and_oracle, gpus):
    """The adapter's rank is 5, so neither it nor the vocabulary is a multiple of 8."""
    job, expected = job_and_oracle
    run = train(job, gpus, bf16="auto", **shares(gpus))
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=2**-8)
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=8 * 2**-8)
    assert ("loss_scale" in run.steps[0]) == (gpus == V100_AND_H100)
    assert total(run, "flash attention") > 0
    assert total(run, "aligned products") > 0 == total(run, "unaligned products")


def test_a_v100_shares_rows_with_an_h100_in_half_precision_and_the_plan_holds(job_and_oracle):
    job, expected = job_and_oracle
    run = train(job, V100_AND_H100, bf16="auto", context_parallel_size=2, **SCATTERED, **shares(V100_AND_H100))
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=2**-8)
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=8 * 2**-8)
    assert all(rank["peak_device_bytes"] <= rank["planned_device_bytes"] for rank in run.summary["ranks"])


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "olmo3", "granite", "phi3"])
def test_the_other_kinds_of_layer_in_fp32_and_in_half_precision(tmp_path, family):
    """With an adapter's rank of 8, the products of the B matrices are launched together."""
    base = write_model(tmp_path / "model", **FAMILIES[family] | ALIGNED)
    adapter = oracle.write_adapter(
        tmp_path / "adapter", base, r=8, modules_to_save=["k_norm"] if "olmo" in family else None
    )
    job = Job(tmp_path, base, adapter="lora", lora_model_dir=str(adapter), max_steps=2, warmup_steps=0)
    job.settings["adam_epsilon"] = 1e-6  # as a gradient of about 1e-8 would turn its rounding into a whole step
    expected = oracle.train(job)
    assert_same_training(job, train(job, gradient_checkpointing=True), expected)
    run = train(job, V100_AND_H100, bf16="auto", **shares(V100_AND_H100))
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=2**-8)
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=8 * 2**-8)
    assert total(run, "aligned products") > 0 == total(run, "unaligned products")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({}, offload("optimizer") | {"optimizer": "adamw_8bit", "max_grad_norm": 0}),
        ({}, SCATTERED | {"max_grad_norm": 0}),
        ({"family": "gptj"}, offload("parameters") | {"optimizer": "adafactor"}),
        ({"family": "gpt_neox"}, LORA | {"lora_dropout": 0.2, "load_in_8bit": True, "micro_batch_size": 1}),
        ({"family": "qwen3"} | ALIGNED, {"optimizer": "adamw_8bit", "gradient_checkpointing": True}),
        ({"family": "mistral", "sliding_window": 7}, {"sample_packing": True, "sharding": "full"}),
    ],
    ids=["offloaded-8-bit", "early-updates", "gptj-adafactor", "neox-int8-dropout", "qwen3-8-bit", "packed-window"],
)
def test_other_models_and_methods_follow_the_cpu(tmp_path, model, settings):
    # Two steps: after that, a moment that tips to another of its 256 levels would show.
    steps = 2 if settings.get("optimizer") == "adamw_8bit" else 4
    job = Job(tmp_path, write_model(tmp_path / "model", **model), max_steps=steps, warmup_steps=0, val_set_size=3)
    run = train(job, ["a100-40gb"] * 2, options=["--profile"], **settings)
    on_cpu = job.train(**{key: value for key, value in settings.items() if key != "offload"})
    assert run.curve == pytest.approx(on_cpu.curve, rel=1e-4)
    assert json.loads((run.folder / "profile.json").read_text())["ranks"][1]["counts"]["gathered_bytes"] > 0


def test_a_large_odd_vocabulary_keeps_to_aligned_products(tmp_path):
    """The head is too large to copy. A V100 beside an H100 also converts it a part at a time."""
    model = write_model(
        tmp_path / "model", **ALIGNED | {"hidden_size": 288, "vocab_size": 32001, "num_hidden_layers": 1}
    )
    job = Job(tmp_path, model, max_steps=1, global_batch_size=2)
    run = train(job, V100_AND_H100, bf16="auto", batch_shares=[1, 1])
    assert total(run, "aligned products") > 0 == total(run, "unaligned products")
    assert run.curve == pytest.approx(job.train().curve, rel=2**-8)


def test_the_optimizer_takes_as_many_launches_for_an_adapter_of_many_tensors_as_of_few(tmp_path):
    job = Job(tmp_path, write_model(tmp_path / "model", **ALIGNED), max_steps=1, **LORA | {"lora_r": 8})

    def calls(**targets):
        run = train(job, options=["--profile"], **targets)
        names = [event["name"] for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"]]
        return names.count("adamw"), names.count("sum_squares")

    assert calls() == calls(lora_target_linear=False, lora_target_modules=["q_proj"]) == (3, 3)


@pytest.mark.parametrize("manner", ["fast", "slow", "wrong", "greedy", "absent"])
def test_cudnn_takes_the_samples_that_fill_a_row_only_if_it_is_right_and_faster(tmp_path, manner):
    samples = [random_sample(seed, length) for seed, length in enumerate([48, 20, 9, 48, 48, 30, 17, 48])]
    job = Job(tmp_path, write_model(tmp_path / "model", **ALIGNED), samples, max_steps=3, sample_packing=True)
    run = train(job, stand_in={"cudnn": manner}, bf16=True, micro_batch_size=5)
    reasons = {"wrong": "gave other numbers", "greedy": "planned scratch memory", "absent": "not compiled with cuDNN"}
    assert reasons.get(manner, "cuDNN took") in run.log and "warning" not in run.log
    in_the_trial = 4 * 2 * 5  # attempts, passes and rows
    assert ("on rank 0: cuDNN (" in run.log) == (total(run, "cuDNN attention") > in_the_trial) == (manner == "fast")
    (rank,) = run.summary["ranks"]
    assert rank["peak_device_bytes"] <= rank["planned_device_bytes"]
    exact = job.train()
    assert run.column("loss") == pytest.approx(exact.column("loss"), rel=2**-8)
    assert run.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=8 * 2**-8)


@pytest.mark.parametrize(
    ("model", "length", "settings"),
    [({}, 47, {}), ({}, 48, {"deterministic": True}), ({"family": "mistral", "sliding_window": 7}, 48, {})],
    ids=["short-samples", "deterministic", "window"],
)
def test_cudnn_is_not_tried_where_it_does_not_apply(tmp_path, model, length, settings):
    job = Job(tmp_path, write_model(tmp_path / "model", **ALIGNED, **model), [random_sample(0, length)], max_steps=1)
    assert total(train(job, bf16=True, **settings), "cuDNN attention") == 0


@pytest.mark.parametrize(
    ("stand_in", "env", "reason"),
    [({}, {"BALLAST_CUDNN": "0"}, "BALLAST_CUDNN is 0"), ({"memory_mib": 1700}, {}, "no room")],
    ids=["turned-off", "small-gpu"],
)
def test_cudnn_is_not_tried_if_it_is_turned_off_or_would_eat_the_margin(tmp_path, stand_in, env, reason):
    job = Job(tmp_path, write_model(tmp_path / "model", **ALIGNED), [random_sample(0, 48)], max_steps=1)
    run = train(job, stand_in=stand_in, env=env, bf16=True)
    assert reason in run.log and "warning" not in run.log and total(run, "cuDNN attention") == 0


def test_generate_gives_the_answer_that_it_gives_on_the_cpu(tmp_path):
    job = Job(tmp_path, model_with_tokenizer(tmp_path / "model"), max_steps=1, **LORA)
    words = ("generate", job.train().folder, "--prompt", "Ahoy", "--max-tokens", 3, "--json", "--device")
    on_gpus = ballast(*words, "cuda", ranks=2, env=environment(["a100-40gb"] * 2))
    assert json.loads(on_gpus.stdout) == json.loads(ballast(*words, "cpu").stdout)
    broken = environment(wrong_products=1)
    assert "--reference-fallback" in ballast(*words, "cuda", env=broken, status=1).stderr
    assert ballast(*words, "cuda", "--reference-fallback", env=broken).stdout == on_gpus.stdout


@pytest.mark.parametrize(("family", "adapted"), [("gpt_oss", True), ("qwen3_next", False), ("gemma4_text", False)])
def test_experts_sinks_and_the_delta_net_follow_the_cpu(tmp_path, family, adapted):
    """Every expert is chosen in half precision, where a near tie could otherwise go the other way."""
    base = write_model(tmp_path / "model", **FAMILIES[family] | ALIGNED)
    job = Job(tmp_path, base, max_steps=2, warmup_steps=0, global_batch_size=2, adam_epsilon=1e-6)
    if adapted:
        job.settings |= {"adapter": "qlora", "lora_model_dir": str(oracle.write_adapter(tmp_path / "adapter", base))}
    assert train(job, gradient_checkpointing=True).curve == pytest.approx(job.train().curve, rel=1e-4)
    experts = FAMILIES[family].get("num_experts", 5)
    job.settings |= {"model_config": {"top_k_experts" if "gemma" in family else "num_experts_per_tok": experts}}
    job.settings["max_steps"] = 1
    run, on_cpu = train(job, V100_AND_H100, bf16="auto", batch_shares=[1, 1]), job.train()
    assert run.column("loss") == pytest.approx(on_cpu.column("loss"), rel=2**-8)
    assert run.column("grad_norm") == pytest.approx(on_cpu.column("grad_norm"), rel=8 * 2**-8)

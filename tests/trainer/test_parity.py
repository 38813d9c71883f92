"""Ballast learns what transformers and peft learn."""

import json

import pytest
import torch

import oracle
from jobs import LORA, SIMULATED, Job, random_sample, random_samples, write_model
from parity import assert_same_training, make_job

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["full", "full-tied", "lora", "lora-tied"])
def job_and_oracle(request, tmp_path_factory):
    model = {"tie_word_embeddings": "tied" in request.param}
    job = make_job(tmp_path_factory.mktemp(request.param), "lora" in request.param, model, sharding="full")
    return job, oracle.train(job)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_ten_steps_match_on_any_number_of_ranks(job_and_oracle, ranks):
    job, expected = job_and_oracle
    run = job.train(ranks)
    assert run.column("step") == list(range(1, 11))
    assert set(run.column("world_size")) == {ranks}
    assert_same_training(job, run, expected)


MODELS = {
    "gptj": {"family": "gptj"},
    "mistral-window": {"family": "mistral", "sliding_window": 7},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3"},
    "gpt-neox": {"family": "gpt_neox"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one-key-head": {"num_key_value_heads": 1},
    "no-grouping": {"num_key_value_heads": 6},
    "one-block": {"num_hidden_layers": 1},
    "padding-token": {"pad_token_id": 7},
    "padding-token-tied": {"pad_token_id": 7, "tie_word_embeddings": True},
    "bf16-shards": {"dtype": torch.bfloat16, "shard_size": "40KB"},
    "fp16": {"dtype": torch.float16},
}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("model", MODELS)
def test_other_models(tmp_path, model, lora):
    job = make_job(tmp_path, lora, MODELS[model])
    assert_same_training(job, job.train(2), oracle.train(job))


@pytest.mark.parametrize(
    "settings",
    [
        {"lr_scheduler": "linear", "warmup_steps": 3},
        {"lr_scheduler": "constant", "warmup_steps": 0, "max_grad_norm": 0},
        {"lr_scheduler": "constant_with_warmup", "warmup_steps": 1, "max_grad_norm": 100},
        {"adam_beta1": 0.7, "adam_beta2": 0.95, "adam_epsilon": 1e-4, "weight_decay": 3, "max_grad_norm": 0.05},
        {"lr_scheduler": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 4}},
        {
            "warmup_steps": 3,
            "lr_scheduler": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"num_decay_steps": 3, "num_stable_steps": 2, "min_lr_ratio": 0.2}
            | {"warmup_type": "1-sqrt", "decay_type": "1-sqrt"},
        },
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_schedules_and_hyperparameters(job, settings):
    assert_same_training(job, job.train(**settings), oracle.train(job, **settings))


def test_the_cosine_can_end_early_and_stay_at_its_lowest_rate(job):
    rates = job.train(cosine_min_lr_ratio=0.1, cosine_constant_lr_ratio=0.6).column("learning_rate")
    assert rates == pytest.approx(
        [*job.train(cosine_min_lr_ratio=0.1, max_steps=6).column("learning_rate"), *[2e-4] * 4]
    )


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_adafactor(tmp_path, lora):
    job = make_job(tmp_path, lora, optimizer="adafactor")
    expected = oracle.train(job)
    for ranks in (1, 3):
        assert_same_training(job, job.train(ranks), expected)


def test_a_new_adapter_starts_as_the_base_model_and_learns_as_in_peft(job, llama):
    settings = LORA | {"lora_target_linear": False, "lora_target_modules": ["v_proj", "down_proj"]}
    job.settings |= settings | {"peft_use_rslora": True}
    start = job.train(max_steps=1, learning_rate=0)
    assert start.column("loss") == pytest.approx([oracle.loss(oracle.load(llama), job.samples[:5])], rel=1e-5)
    first = dict(oracle.load(llama, start.final).named_parameters())
    for name, weight in first.items():
        if "lora_A" in name:
            assert 0.9 < weight.abs().max() * weight.shape[1] ** 0.5 <= 1, "uniform, as in torch.nn.Linear"
    assert sum("lora_A" in name for name in first) == 6
    assert_same_training(job, job.train(3), oracle.train(job, lora_model_dir=start.final))


def test_evaluation_gives_the_mean_over_the_held_out_tokens(job, llama):
    run = job.train(3, val_set_size=7, eval_steps=4)
    assert list(run.evaluations) == [0, 4, 8, 10]
    assert run.evaluations[0] == pytest.approx(oracle.loss(oracle.load(llama), job.samples[-7:]), rel=1e-5)
    assert run.evaluations[10] == pytest.approx(oracle.loss(oracle.load(run.final), job.samples[-7:]), rel=1e-5)


def test_tokens_and_their_accuracy_are_counted(tmp_path, llama):
    model = oracle.load(llama)
    guessed = model.generate(torch.tensor([[5, 6]]), max_new_tokens=9, min_new_tokens=9, do_sample=False)[0].tolist()
    samples = [{"input_ids": guessed, "labels": guessed}, random_sample(0, 20, prompt=10)]
    hits = torch.cat([oracle.logits(model, [it])[:-1].argmax(1) == torch.tensor(it["labels"][1:]) for it in samples])
    run = Job(tmp_path, llama, samples, max_steps=1).train(2)
    assert run.column("tokens") == [31]
    assert run.column("token_accuracy") == [hits.sum().item() / 20] != [0]


@pytest.mark.parametrize(
    ("ranks", "micro_batch"), [(1, 2), (1, 1), (2, 1)], ids=["one-batch", "two-micro-batches", "two-ranks"]
)
def test_pitfall_1_short_and_long_samples_weigh_by_their_tokens(tmp_path, llama, ranks, micro_batch):
    samples = [random_sample(1, 9, prompt=7), random_sample(2, 203, prompt=3)]
    job = Job(tmp_path, llama, samples, sequence_len=203, global_batch_size=2, max_steps=4)
    assert_same_training(job, job.train(ranks, micro_batch_size=micro_batch), oracle.train(job))


def test_pitfall_2_packed_samples_do_not_see_each_other(tmp_path, llama):
    # Labelled from their first tokens, which the sample before must not be trained to predict.
    samples = [random_sample(seed, length) for seed, length in enumerate((17, 2, 29))]
    job = Job(tmp_path, llama, samples, max_steps=4)
    run = job.train(sample_packing=True, global_batch_size=1)
    assert run.column("tokens") == [48] * 4
    assert_same_training(job, run, oracle.train(job))


def test_pitfall_3_an_eos_that_is_also_the_pad_token_is_trained(tmp_path):
    samples = [{"input_ids": [9, 8, 7, 2], "labels": [-100, -100, -100, 2]}, random_sample(0, 30)]
    job = Job(tmp_path, write_model(tmp_path / "model", pad_token_id=2), samples, max_steps=4)
    assert_same_training(job, job.train(), oracle.train(job))


def test_pitfall_8_long_and_unlabelled_samples_are_dropped_and_an_idle_rank_adds_zero(tmp_path, llama):
    useless = [random_sample(0, 49), random_sample(1, 9, prompt=9)]
    job = Job(tmp_path, llama, [*useless, random_sample(2, 20)], max_steps=4)
    run = job.train(3)
    assert "1 longer than" in run.log and "1 with no" in run.log
    job.samples = job.samples[2:]
    assert_same_training(job, run, oracle.train(job))
    assert "sequence_len" in Job(tmp_path, llama, useless).train(2, status=2, output="none-left").error


ROPE = {
    "theta": {"rope_type": "default", "rope_theta": 50.0},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0},
}


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("kind", ROPE)
def test_pitfall_11_rope_scaling_is_honoured(tmp_path, llama, kind, spelling):
    rope = {"rope_theta": 10000.0} | ROPE[kind]
    if kind in ("llama3", "yarn"):
        rope["original_max_position_embeddings"] = 64
    model = write_model(tmp_path / "model", rope_parameters=rope, max_position_embeddings=256)
    job = Job(tmp_path, model, max_steps=3)
    expected = oracle.train(job)
    unscaled = oracle.loss(oracle.load(llama), job.samples[:5])
    assert expected.column("loss")[0] != pytest.approx(unscaled, rel=3e-4), "the scaling must matter"
    if spelling == "rope_scaling":
        config = json.loads((model / "config.json").read_text())
        old = config.pop("rope_parameters")
        old["type"] = old.pop("rope_type")
        (model / "config.json").write_text(json.dumps(config | {"rope_theta": old.pop("rope_theta"), spelling: old}))
    assert_same_training(job, job.train(), expected)


def test_pitfall_27_three_rows_for_two_ranks(tmp_path, llama):
    job = Job(tmp_path, llama, random_samples(3), global_batch_size=2, max_steps=6)
    assert_same_training(job, job.train(2), oracle.train(job))


OLD_SPELLINGS = {
    "pythia": (
        {"family": "gpt_neox", "use_parallel_residual": False, "hidden_act": "gelu_fast"},
        {"rotary_pct": 0.6, "rotary_emb_base": 300},
    ),
    "mistral": (
        {"family": "mistral", "num_attention_heads": 16, "num_key_value_heads": 8},
        {"num_key_value_heads": ...},
    ),
    "qwen2": (
        {"family": "qwen2"},
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0, "layer_types": ...},
    ),
    "qwen3": ({"family": "qwen3", "head_dim": 128, "attention_bias": True}, {"head_dim": ..., "rope_theta": 70.0}),
}


@pytest.mark.parametrize("name", OLD_SPELLINGS)
def test_old_spellings_and_absent_keys_with_recomputation(tmp_path, name):
    model, edits = OLD_SPELLINGS[name]
    job = make_job(tmp_path, False, model, max_steps=4, gradient_checkpointing=True, micro_batch_size=2)
    path = tmp_path / "model/config.json"
    config = json.loads(path.read_text()) | {"rope_parameters": ...} | edits
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    assert_same_training(job, job.train(**SIMULATED), oracle.train(job))

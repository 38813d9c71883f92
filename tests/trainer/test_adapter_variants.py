"""DoRA, ranks by module, chosen blocks, trained tokens and rates by group, beside peft."""

import json

import peft.optimizers
import pytest
import torch
import xxhash

import nf4
import oracle
import stand_ins
from families import FAMILIES
from jobs import LORA, QLORA, SCATTERED, SIMULATED, Job, ballast, model_with_tokenizer, write_lines, write_model
from parity import assert_same_training

UNEVEN = {"batch_shares": [3, 1, 2], "state_shares": [1, 0, 3], "sharding": "full"}
LEAN = {"gradient_checkpointing": True, "mlp_tile_tokens": 19, "micro_batch_size": 2}
SHORT = {"max_steps": 4, "warmup_steps": 0, "adam_epsilon": 1e-6}
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 9},
    "alpha_pattern": {"up_proj": 3, "layers.2.self_attn.v_proj": 40},
}
TOKENS = [9, 10, 11, 200, 7, 3]
# The model, and peft's settings.
VARIANTS = {
    "dora": ({"attention_bias": True}, {"use_dora": True}),
    "dora-on-some": (
        {"family": "gpt_neox"},
        {"use_dora": True, "target_modules": ["query_key_value", "dense_4h_to_h"]},
    ),
    "dora-with-patterns": (
        {},
        {"use_dora": True, "use_rslora": True, "target_modules": ["k_proj", "v_proj", "up_proj"]} | PATTERNS,
    ),
    "dora-hybrid": (FAMILIES["qwen3_5"] | {"inside": None}, {"use_dora": True}),
    "dora-gemma": (FAMILIES["gemma2"], {"use_dora": True, "trainable_token_indices": TOKENS}),
    "patterns": ({"num_key_value_heads": 6}, PATTERNS),
    "tokens": ({"pad_token_id": 7}, {"trainable_token_indices": TOKENS}),
    "tokens-tied": ({"tie_word_embeddings": True, "dtype": torch.bfloat16}, {"trainable_token_indices": TOKENS}),
    "tokens-of-both": (
        FAMILIES["granite"] | {"tie_word_embeddings": False},
        {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [4, 9]}},
    ),
}


def job_from_peft(folder, model, variant, **settings):
    base = write_model(folder / "model", **model)
    adapter = oracle.write_adapter(folder / "adapter", base, **variant)
    return Job(folder, base, adapter="lora", lora_model_dir=str(adapter), **SHORT | settings)


def assert_merges(job, run, expected):
    ballast("consolidate", run.folder, "-o", run.folder / "merged", "--merge", "--dtype", "fp32")
    logits = (oracle.logits(it, job.samples[:4]) for it in (oracle.load(run.folder / "merged"), expected.model))
    assert oracle.relative_error(*logits) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_peft_on_uneven_ranks_and_after_a_merge(tmp_path, name):
    job = job_from_peft(tmp_path, *VARIANTS[name], save_strategy="steps", save_steps=2)
    expected = oracle.train(job)
    run = job.train(gradient_checkpointing=False)
    assert_same_training(job, run, expected)
    resumed = job.train(
        3, resume_from_checkpoint=str(run.folder / "checkpoint-2"), **UNEVEN, **LEAN, **SIMULATED, **SCATTERED
    )
    resumed.steps[:0] = run.steps[:2]
    assert_same_training(job, resumed, expected)
    assert_merges(job, resumed, expected)


@pytest.mark.parametrize("method", [LORA, QLORA], ids=["lora", "qlora"])
def test_a_new_adapter_with_all_of_them_starts_as_its_base_model_and_learns_as_in_peft(tmp_path, method):
    base = write_model(tmp_path / "model", hidden_size=96, intermediate_size=411)
    job = Job(tmp_path, base, **SHORT, **method, peft_use_dora=True, peft_layers_to_transform=[0, 2])
    job.settings |= {"lora_rank_pattern": {"0.mlp.up_proj": 3, "up_proj": 8}, "lora_alpha_pattern": {"q_proj": 2}}
    job.settings["peft_trainable_token_indices"] = TOKENS

    def quantised(model):
        """Ballast quantises the blocks that have no adapter too."""
        with torch.no_grad(), nf4.default_kernel():
            for name, weight in model.named_parameters():
                if method == QLORA and name.endswith(("_proj.weight", "_proj.base_layer.weight")):
                    weight.copy_(nf4.round_trip(weight)[0].view_as(weight))
        return model

    start = job.train(2, max_steps=1, learning_rate=0)
    assert start.column("loss") == pytest.approx([oracle.loss(quantised(oracle.load(base)), job.samples[:5])], rel=1e-5)
    first = quantised(oracle.load(base, start.final, trainable=True))
    layers = first.base_model.model.model.layers
    assert [layers[at].mlp.up_proj.r["default"] for at in (0, 2)] == [3, 8] and not hasattr(layers[1].mlp.up_proj, "r")
    assert layers[0].self_attn.q_proj.scaling["default"] == 2 / 5
    run = job.train(3, **UNEVEN, **LEAN)
    assert_same_training(job, run, oracle.train(job, first), quantised)


def uniform(key, counter):
    """Ballast's random draws, as io/random.h defines them."""
    return (mix(key, counter) >> 40) / 2**24


def mix(key, counter):
    bits = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def draws(key, tokens, columns):
    return torch.tensor([[uniform(mix(key, token), column) for column in range(columns)] for token in range(tokens)])


def test_dora_with_dropout_is_pefts_with_the_same_masks(tmp_path):
    job = job_from_peft(
        tmp_path, {}, {"use_dora": True, "lora_dropout": 0.3, "target_modules": ["k_proj", "v_proj", "down_proj"]}
    )
    job.settings |= {"max_steps": 1, "global_batch_size": 1}
    model = oracle.load(job.settings["base_model"], job.settings["lora_model_dir"], trainable=True)
    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default"):
            key = mix(
                mix(42, 1), xxhash.xxh3_64_intdigest(name.replace("lora_dropout.default", "lora_A.weight").encode())
            )
            module.forward = lambda x, key=key: x * (draws(key, *x.shape[1:]) >= 0.3) / 0.7
    expected = oracle.train(job, model)
    for run in (job.train(gradient_checkpointing=False), job.train(2, context_parallel_size=2, **LEAN)):
        assert_same_training(job, run, expected)


@pytest.mark.parametrize("family", ["llama", "granite", "gemma3_text"])
def test_neftune_is_transformers_with_the_same_draws_and_is_off_in_evaluation(tmp_path, family, monkeypatch):
    base = write_model(tmp_path / "model", **FAMILIES.get(family, {}))
    job = Job(tmp_path, base, neftune_noise_alpha=5, **SHORT | {"max_steps": 1, "global_batch_size": 1})
    model = oracle.load(base)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "uniform_", lambda x, _, high: (2 * draws(mix(42, 1), *x.shape[1:]) - 1) * high)
        expected = oracle.train(job, model)
    assert_same_training(job, job.train(2, context_parallel_size=2), expected)
    job.settings |= {"sample_packing": True, "global_batch_size": 4, "val_set_size": 3, "max_steps": 2}
    alone = job.train()
    assert job.train(3, context_parallel_size=2, **SIMULATED).curve == pytest.approx(alone.curve, rel=1e-5)
    plain = job.train(neftune_noise_alpha=None)
    assert plain.evaluations[0] == alone.evaluations[0] and plain.column("loss")[0] != alone.column("loss")[0]


def test_lora_plus_is_pefts(tmp_path):
    job = job_from_peft(tmp_path, {}, {"use_dora": True}, loraplus_lr_ratio=4)
    model = oracle.load(job.settings["base_model"], job.settings["lora_model_dir"], trainable=True)
    optimizer = peft.optimizers.create_loraplus_optimizer(
        model, torch.optim.AdamW, lr=2e-3, loraplus_lr_ratio=4, loraplus_weight_decay=0.1, eps=1e-6
    )
    assert_same_training(job, job.train(3, **UNEVEN), oracle.train(job, model, own_optimizer=optimizer))


@pytest.mark.parametrize(
    "setting", [{"embedding_lr": 5e-4}, {"embedding_lr_scale": 0.25}], ids=lambda it: next(iter(it))
)
def test_the_embedding_and_the_head_have_a_rate_of_their_own_and_no_decay(job, llama, setting):
    model = oracle.load(llama)
    groups = [{"params": []}, {"params": [], "lr": 5e-4, "weight_decay": 0}, {"params": [], "weight_decay": 0}]
    for name, weight in model.named_parameters():
        groups[2 if "norm" in name else "layers" not in name]["params"].append(weight)
    optimizer = torch.optim.AdamW(groups, lr=2e-3, weight_decay=0.1)
    assert_same_training(job, job.train(2, **setting), oracle.train(job, model, own_optimizer=optimizer))


def test_a_new_token_is_learnt_without_the_rest_of_the_tables(tmp_path):
    base = model_with_tokenizer(tmp_path / "model")
    path = write_lines(tmp_path / "text.jsonl", [{"text": "a<new>"}])
    job = Job(tmp_path, base, datasets=[{"path": str(path), "type": "completion"}], tokens=["<new>"], **LORA)
    job.settings |= {"learning_rate": 0.05, "max_steps": 20}
    advice = "peft_trainable_token_indices: {embed_tokens: [258], lm_head: [258]}"
    assert (
        advice in job.train(status=2).error and advice in job.train(status=2, peft_trainable_token_indices=[258]).error
    )
    run = job.train(2, peft_trainable_token_indices={"embed_tokens": [258], "lm_head": [258]})
    assert "warning" not in run.log
    assert json.loads(ballast("generate", run.folder, "--prompt", "a", "--json").stdout)["ids"] == [258, 1]
    assert (
        "List the adapter's tokens first"
        in job.train(status=2, lora_model_dir=str(run.final), tokens=["<a>", "<new>"]).error
    )
    ballast("consolidate", run.folder, "-o", tmp_path / "merged", "--merge")
    merged, original = oracle.load(tmp_path / "merged"), oracle.load(base)
    assert torch.equal(merged.lm_head.weight[:258], original.lm_head.weight)
    assert oracle.logits(merged, [{"input_ids": [66]}]).argmax() == 258


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ({}, {"lora_rank_pattern": {"qproj": 2}}, "matches the end of no adapted"),
        ({}, {"lora_alpha_pattern": {"(": 2}}, "isn't a regular expression"),
        ({}, {"peft_layers_to_transform": [3]}, "blocks are 0 to 2"),
        ({}, {"peft_trainable_token_indices": [211]}, "0 to 210"),
        ({}, {"peft_trainable_token_indices": [2, 2]}, "an id twice"),
        ({}, {"peft_trainable_token_indices": {"norm": [2]}}, "is neither"),
        ({}, {"peft_trainable_token_indices": [2], "lora_modules_to_save": ["embed_tokens"]}, "the same table whole"),
        (
            {"tie_word_embeddings": True},
            {"peft_trainable_token_indices": {"embed_tokens": [1], "lm_head": [2]}},
            "ties",
        ),
        (FAMILIES["mixtral"], {"peft_use_dora": True, "lora_target_parameters": ["down_proj"]}, "PEFT couldn't load"),
        (
            FAMILIES["mixtral"],
            {"lora_rank_pattern": {"down_proj": 2}, "lora_target_parameters": ["down_proj"]},
            "keep lora_r",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, model, settings, words):
    job = Job(tmp_path, write_model(tmp_path / "model", **model), **LORA, **settings)
    assert words in ballast("plan", job.config(), status=2).stderr


def test_a_config_that_disagrees_with_its_adapter_is_refused(tmp_path):
    job = job_from_peft(tmp_path, {}, PATTERNS | {"trainable_token_indices": [3]})
    for key, value in {
        "peft_use_dora": True,
        "lora_rank_pattern": {"k_proj": 2},
        "peft_layers_to_transform": [0],
        "peft_trainable_token_indices": [4],
    }.items():
        assert f"disagrees with {key}" in ballast("plan", job.config(**{key: value}), status=2).stderr


def test_all_of_them_together_follow_the_cpu_through_the_stand_ins(tmp_path):
    shape = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "head_dim": 16,
        "tie_word_embeddings": True,
    }
    job = job_from_peft(
        tmp_path, shape, PATTERNS | {"use_dora": True, "lora_dropout": 0.1, "trainable_token_indices": TOKENS}
    )
    job.settings |= {"adapter": "qlora", "max_steps": 2, "neftune_noise_alpha": 2, "optimizer": "adamw_torch_4bit"}
    expected = job.train()
    assert stand_ins.train(job).curve == pytest.approx(expected.curve, rel=1e-4)
    run = stand_ins.train(job, stand_ins.V100_AND_H100, bf16="auto", batch_shares=[1, 1], gradient_checkpointing=True)
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=2**-8)
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=8 * 2**-8)

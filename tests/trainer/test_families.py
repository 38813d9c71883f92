"""Each family learns and answers as in transformers and peft, whatever the ranks, the packing and the memory."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nf4
import oracle
from families import FAMILIES, FULL, GEMMA4, MIXTURES_AND_HYBRIDS, SLIDING, YARN
from jobs import (
    DEVICE,
    LORA,
    OFFLOAD_ALL,
    SIMULATED,
    Job,
    ballast,
    model_with_tokenizer,
    random_sample,
    write_lines,
    write_model,
)
from parity import assert_same_training

# Each two fill a row, so a step has the same samples whether they are packed or not.
SAMPLES = [random_sample(seed, length, 2) for seed, length in enumerate([41, 7, 24, 24, 25, 23, 12, 36, 30, 18, 9, 39])]
UNPACKED = {"global_batch_size": 6, "max_steps": 4, "warmup_steps": 1}
PACKED = {"sample_packing": True, "global_batch_size": 3}
LEAN = {"gradient_checkpointing": True, "mlp_tile_tokens": 19, "sharding": "full"}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return model_with_tokenizer(tmp_path_factory.mktemp(family), **FAMILIES[family])


@pytest.fixture
def job(tmp_path, base, family):
    # With Adam's usual epsilon, a hybrid's smallest gradients turn rounding into whole steps, in transformers too.
    return Job(tmp_path, base, SAMPLES, **UNPACKED, adam_epsilon=1e-6 if family in MIXTURES_AND_HYBRIDS else 1e-8)


def expected_of(job, family, model=None):
    """transformers gives LongRoPE's long factors to a whole batch if one sample needs them."""
    return oracle.train(job, model, one_at_a_time="longrope" in family)


def assert_same_answer(run, trained):
    """The answers grow past the windows, and past the length at which LongRoPE changes its factors.

    The third takes the place in the cache that another has left.
    """
    prompts = [{"prompt": text} for text in ("Name a colour, now. ", "A", "And now, name another colour.")]
    words = ["--prompts", write_lines(run.folder / "prompts.jsonl", prompts), "--batch-size", 2, "--raw", "--json"]
    lines = ballast("generate", run.folder, *words, "--max-tokens", 9, "--device", DEVICE).stdout.split("\n")[:-1]
    assert len(lines) == len(prompts)
    for found in map(json.loads, lines):
        ids = found["prompt_ids"]
        for token in found["ids"]:
            assert token == oracle.logits(trained, [{"input_ids": ids}])[-1].argmax()
            ids = [*ids, token]
        assert len(found["ids"]) == 9 or token == 1


@pytest.mark.gpu
def test_full_fine_tuning(job, family):
    expected = expected_of(job, family)
    alone = job.train(gradient_checkpointing=False)
    assert "config.json" not in alone.log
    assert_same_training(job, alone, expected)
    assert_same_training(job, job.train(3, batch_shares=[1, 0, 2], state_shares=[3, 1, 2], **PACKED, **LEAN), expected)


@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "shape",
    [
        FAMILIES["qwen3_5_moe_text"] | {"inside": "qwen3_5_moe"},
        GEMMA4 | {"family": "gemma4_unified_text"},
        GEMMA4 | {"family": "gemma4_unified_text", "inside": "gemma4_unified", "attention_k_eq_v": True},
    ],
    ids=["qwen3_5_moe", "gemma4_unified_text", "gemma4_unified"],
)
def test_other_model_types_of_the_same_layers(tmp_path, shape, adapted):
    base = model_with_tokenizer(tmp_path / "model", **shape)
    job = Job(tmp_path, base, SAMPLES, **UNPACKED, adam_epsilon=1e-6)
    if adapted:
        job.settings |= {"adapter": "lora", "lora_model_dir": str(oracle.write_adapter(tmp_path / "adapter", base))}
    run = job.train(2, batch_shares=[2, 1], state_shares=[1, 4], **PACKED, **LEAN)
    assert_same_training(job, run, oracle.train(job))


@pytest.mark.gpu
def test_lora_and_its_answers(job, base, family):
    job.settings |= {"adapter": "lora", "lora_model_dir": str(oracle.write_adapter(job.folder / "adapter", base))}
    expected = expected_of(job, family)
    run = job.train(2, batch_shares=[2, 1], state_shares=[1, 4], gradient_checkpointing=False, **PACKED)
    assert_same_training(job, run, expected)
    assert_same_answer(run, expected.model)


def test_qlora_offloaded_on_unlike_gpus_and_resumed_on_one(job, base, family):
    adapter = oracle.write_adapter(job.folder / "adapter", base)
    job.settings |= SIMULATED | {"adapter": "qlora", "lora_model_dir": str(adapter)}
    expected = expected_of(job, family, nf4.quantised(oracle.load(base, adapter, trainable=True)))
    mixed = {"simulated_gpu": ["v100-32gb", "h100-80gb"], "save_strategy": "steps", "save_steps": 2}
    first = job.train(2, **mixed, **LEAN, **OFFLOAD_ALL)
    resumed = job.train(resume_from_checkpoint=str(first.folder / "checkpoint-2"))
    resumed.steps[:0] = first.steps[:2]
    assert_same_training(job, resumed, expected, nf4.quantised)


def edit_config(model, **changes):
    """A field that is set to `...` is removed."""
    config = json.loads((model / "config.json").read_text()) | changes
    (model / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


OLDER = {"rope_parameters": ..., "layer_types": ...}
SCALING = {key: value for key, value in YARN.items() if key != "rope_theta"}
OLD_SPELLINGS = {
    "gemma2": OLDER | dict.fromkeys(["query_pre_attn_scalar", "tie_word_embeddings", "pad_token_id"], ...),
    "gemma3_text": OLDER
    | {"rope_theta": 90.0, "rope_local_base_freq": 9.0, "rope_scaling": SCALING, "sliding_window_pattern": 3},
    "olmo3": OLDER | {"rope_theta": 500000.0, "rope_scaling": SCALING, "layer_types": [FULL, SLIDING, FULL]},
    "phi3-longrope": OLDER
    | {"rope_theta": 70.0, "rope_scaling": {"type": "longrope", "short_factor": [1, 2, 3, 4], "long_factor": [5] * 4}}
    | {"partial_rotary_factor": ..., "original_max_position_embeddings": 4},
    "smollm3": OLDER | {"no_rope_layers": [0, 1, 1]},
    "ministral": {"model_type": "mistral"},
    "cohere2": OLDER
    | dict.fromkeys(["logit_scale", "tie_word_embeddings", "pad_token_id", "layer_norm_eps"], ...)
    | {"rope_theta": 70.0, "sliding_window_pattern": 2, "layer_switch": 2, "rotary_pct": 1.0}
    | {"position_embedding_type": "rope_gptj", "order_of_interleaved_layers": "local_attn_first"}
    | dict.fromkeys(["use_embedding_sharing", "use_gated_activation", "use_parallel_block"], True),
    "phi": OLDER | {"rope_theta": 70.0, "partial_rotary_factor": 0.6, "hidden_act": ..., "layer_norm_eps": ...},
}


@pytest.mark.parametrize("name", OLD_SPELLINGS)
def test_older_spellings_and_absent_keys_are_read_and_written_as_transformers_means_them(tmp_path, name):
    model = write_model(tmp_path / "model", **FAMILIES[name])
    edit_config(model, **OLD_SPELLINGS[name])
    job = Job(tmp_path, model, SAMPLES, **UNPACKED | {"max_steps": 2})
    run = job.train()
    assert "config.json" not in run.log
    assert_same_training(job, run, oracle.train(job))


def test_a_result_is_read_again_as_a_base_model(tmp_path):
    """Its config has the rotary settings in both spellings, which must agree."""
    for name in ("gemma3", "olmo3", "phi3-longrope", "ministral3"):
        job = Job(tmp_path, write_model(tmp_path / name, **FAMILIES[name]), SAMPLES, max_steps=1, learning_rate=0)
        first = job.train(output=f"{name}-first")
        again = job.train(output=f"{name}-again", base_model=str(first.final))
        assert again.curve == first.curve and "config.json" not in again.log


@pytest.mark.parametrize("name", ["gemma3", "mistral3"])
def test_the_tensors_for_images_pass_through_a_merge_and_a_full_result_unchanged(tmp_path, name):
    base = model_with_tokenizer(tmp_path / "model", **FAMILIES[name], dtype=torch.bfloat16)
    (base / "preprocessor_config.json").write_text('{"do_resize": true}')
    job = Job(tmp_path, base, SAMPLES, **UNPACKED, learning_rate=2e-2)
    saved = {"lora_modules_to_save": ["embed_tokens", "lm_head", "norm"]}
    adapted, full = job.train(**LORA, **saved), job.train(tokens=["colour"])
    assert "Only the text model is trained" in adapted.log
    ballast("consolidate", adapted.folder, "-o", tmp_path / "merged", "--merge", "--dtype", "fp32")
    through_peft, merged = oracle.load(base, adapted.final), oracle.load(tmp_path / "merged")
    assert not any("vision" in key and "lora" in key for key, _ in through_peft.named_parameters())
    assert oracle.relative_error(*(oracle.logits(it, SAMPLES[:2]) for it in (merged, through_peft))) < 1e-5

    before = load_file(base / "model.safetensors")
    for result in (tmp_path / "merged", full.final):
        after = load_file(result / "model.safetensors")
        assert set(after) - {"language_model.lm_head.weight"} == set(before) - {"language_model.lm_head.weight"}
        others = [key for key in before if not key.startswith("language_model.")]
        assert others and all(torch.equal(after[key].float(), before[key].float()) for key in others)
        assert (result / "preprocessor_config.json").exists()
    assert transformers.AutoConfig.from_pretrained(full.final).text_config.vocab_size == 259
    assert_same_answer(adapted, through_peft)


def test_plan_warns_of_a_family_that_overflows_on_a_v100_and_its_remedy_plans(tmp_path, llama):
    def notices(model, **changes):
        config = Job(tmp_path, model, device="simulated", simulated_gpu="v100-32gb").config(**changes)
        return ballast("plan", config, "-n", 1).stderr

    gemma = write_model(tmp_path / "model", **FAMILIES["gemma3_text"])
    assert "overflow fp16" in notices(gemma, bf16="auto") and "`bf16: false`" in notices(gemma, bf16=True)
    assert "overflow" not in notices(gemma, bf16=False) + notices(llama, bf16="auto")
    assert "overflow" not in notices(gemma, bf16="auto", simulated_gpu="a100-40gb")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_local_base_freq": 21}, "rope_local_base_freq disagrees"),
        ("olmo3", {"rope_parameters": YARN}, "rope_parameters. full_attention"),
        ("olmo3", {"layer_types": [FULL]}, "layer_types fewer"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop model_config"),
        ("phi3-longrope", {"head_dim": 16}, "short_factor 6"),
        ("phi", {"resid_pdrop": 0.1}, "resid_pdrop model_config"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("seed_oss", {"residual_dropout": ...}, "residual_dropout model_config"),
        ("seed_oss", {"attention_dropout": ...}, "attention_dropout model_config"),
        ("cohere2", {"use_parallel_block": False}, "use_parallel_block"),
        ("cohere2", {"sliding_window": None}, "sliding_window"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text_config.model_type"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, changes, words):
    edit_config(write_model(tmp_path / "model", **FAMILIES[name]), **changes)
    error = ballast("plan", Job(tmp_path, tmp_path / "model").config(), "-n", 1, status=2).stderr
    assert all(word in error for word in ["model/config.json", *words.split()]), error


def test_a_run_does_not_resume_once_a_later_layer_has_changed(tmp_path):
    model = write_model(tmp_path / "model", **FAMILIES["gemma2"])
    job = Job(tmp_path, model, max_steps=1)
    job.train(output="run")
    edit_config(model, layer_types=[SLIDING, FULL, FULL])
    assert "layer_types was" in job.train(output="run", max_steps=2, status=2).error

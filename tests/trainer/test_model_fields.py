"""Each field of config.json and adapter_config.json is honoured, harmless, or named in a message."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import oracle
from jobs import Job, ballast, write_model
from places import sample

LINEAR = {"rope_type": "linear", "factor": 2.0}
LARGE_THETA = {"rope_theta": 500000.0}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def plan(job, status=0, **changes):
    return ballast("plan", job.config(**changes), "-n", 1, status=status).stderr


def edited_job(folder, family, changes):
    edit(write_model(folder / "model", family) / "config.json", **changes)
    return Job(folder, folder / "model", max_steps=1)


def assert_starts_as(job, model, **changes):
    run = job.train(max_steps=1, **changes)
    assert run.column("loss") == pytest.approx([oracle.loss(model, job.samples[:5])], rel=1e-5)
    return run


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"rope_scaling": LINEAR}, "rope_scaling rope_parameters"),
        ("qwen2", {"rope_scaling": LINEAR, "rope_parameters": LINEAR | LARGE_THETA}, "rope_scaling rope_parameters"),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": LINEAR | {"factor": 4}}, "rope_scaling rope_parameters"),
        (
            "qwen3",
            {"rope_scaling": {"rope_type": "default"}, "rope_parameters": {"rope_theta": 50}},
            "rope_scaling rope_parameters",
        ),
        ("mistral", LARGE_THETA, "rope_parameters.rope_theta 500000"),
        ("gpt_neox", {"rotary_emb_base": 50}, "rope_theta rotary_emb_base"),
        ("gpt_neox", {"rotary_pct": 0.6}, "partial_rotary_factor rotary_pct"),
        ("llama", {"rope_parameters": LINEAR | {"type": "dynamic"}}, "rope_parameters.type rope_type"),
        ("gptj", {"num_attention_heads": 7}, "num_attention_heads n_head"),
        ("gptj", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt_neox", {"head_dim": 8}, "head_dim"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"embedding_multiplier": 12}, "embedding_multiplier"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("llama", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention", "full_attention"]}, "linear_attention"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}, "depth_gain": 1.4}, "auto_map depth_gain"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_config_that_contradicts_itself_or_needs_other_arithmetic_is_refused(tmp_path, family, changes, words):
    error = plan(edited_job(tmp_path, family, changes), status=2)
    assert all(word in error for word in [str(tmp_path / "model/config.json"), *words.split()]), error


def test_training_refuses_it_once_and_writes_nothing(tmp_path):
    run = edited_job(tmp_path, "llama", {"rope_scaling": LINEAR}).train(2, status=2)
    assert "rope_scaling" in run.error and not run.folder.exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": LINEAR | LARGE_THETA} | LARGE_THETA,
        {"rope_scaling": None, "rope_parameters": LINEAR | LARGE_THETA},
        {"sliding_window": 48, "is_causal": True, "logit_scale": 1.0, "use_mrope": False, "unsloth_version": "1"},
    ],
    ids=["both-spellings", "null-beside-the-other", "idle-fields"],
)
def test_fields_that_agree_or_change_nothing_are_accepted_without_a_word(tmp_path, changes):
    job = edited_job(tmp_path, "llama", changes)
    assert "config.json" not in assert_starts_as(job, oracle.load(tmp_path / "model")).log


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"depth_gain": 1.4, "sliding_window": 5}, "depth_gain, sliding_window"),
        ("qwen3", {"rope_parameters": LINEAR | {"attn_factor": 0.9}}, "rope_parameters.attn_factor"),
        ("gptj", LARGE_THETA, "rope_theta"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ],
    ids=["unknown", "in-rope", "another-familys", "own-code"],
)
def test_an_unknown_field_is_named_and_ignored_as_transformers_ignores_it(tmp_path, family, changes, named):
    job = edited_job(tmp_path, family, changes)
    assert assert_starts_as(job, oracle.load(tmp_path / "model")).log.count(f"for this family: {named}.") == 1
    assert named in plan(job)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gptj", "gpt_neox"])
def test_every_field_that_transformers_writes_is_known(tmp_path, family):
    config = transformers.AutoConfig.from_pretrained(write_model(tmp_path / "model", family))
    config.to_json_file(tmp_path / "model/config.json", use_diff=False)
    assert "config.json" not in plan(Job(tmp_path, tmp_path / "model"))


def test_every_field_of_real_models_is_known(tmp_path):
    paths = sorted(sample("model-configs").glob("*.json"))
    assert paths
    for path in paths:
        shutil.copy(path, tmp_path / "config.json")
        done = ballast("plan", Job(tmp_path, tmp_path).config(), "-n", 1, status=None)
        assert done.returncode in (0, 3) and "config.json" not in done.stderr, (path.name, done.stderr)


@pytest.fixture
def adapter(job, llama):
    job.settings |= {"adapter": "lora", "lora_model_dir": str(job.folder / "adapter")}
    return oracle.write_adapter(job.folder / "adapter", llama)


REFUSED = [
    *({"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "next_year")),
    {"use_qalora": True},
    {"use_next_years_variant": True},
    {"task_type": "SEQ_CLS"},
    {"target_modules": ["q_proj"]},
    {"target_modules": r".*\.(q|v)_proj"},
    {"exclude_modules": ["up_proj"]},
    {"layers_to_transform": 0},
    {"layers_to_transform": [0, 2]},
]


def test_an_adapters_field_that_isnt_honoured_is_refused_by_name(job, adapter):
    path = adapter / "adapter_config.json"
    original = path.read_text()
    for changes in REFUSED:
        path.write_text(original)
        edit(path, **changes)
        assert f"{path}: {next(iter(changes))} (" in plan(job, status=2), changes


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ("llama", {"init_lora_weights": "olora"}, "init_lora_weights"),
        ("qwen2", {"bias": "lora_only"}, "bias"),
        ("gpt_neox", {"bias": "all"}, "bias"),
    ],
    ids=["pissa", "olora", "lora-only", "all-biases"],
)
def test_such_an_adapter_from_peft_itself_is_refused_before_training(tmp_path, family, settings, named):
    base = write_model(tmp_path / "model", family)
    adapter = oracle.write_adapter(tmp_path / "adapter", base, **settings)
    run = Job(tmp_path, base, adapter="lora", lora_model_dir=str(adapter)).train(2, status=2)
    assert f"adapter_config.json: {named} (" in run.error and "Merge" in run.error and not run.folder.exists()


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"bias": "all", "use_rslora": True}, {"init_lora_weights": "gaussian", "use_next_years_variant": False}),
        ({"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [0, 2]}, {"init_lora_weights": "eva"}),
        ({"target_modules": r".*\.[12]\.mlp\..*_proj", "exclude_modules": ["up_proj"]}, {"revision": "main"}),
        ({"target_modules": r".*\.\w_proj"}, {"task_type": None}),
    ],
    ids=["no-biases-to-train", "some-layers", "pattern", "python-pattern"],
)
def test_harmless_fields_leave_an_adapter_as_peft_loads_it(job, llama, settings, changes):
    adapter = oracle.write_adapter(job.folder / "adapter", llama, **settings)
    edit(adapter / "adapter_config.json", **changes)
    assert_starts_as(job, oracle.load(llama, adapter), adapter="lora", lora_model_dir=str(adapter))


def test_an_adapter_model_bin_trains_as_its_safetensors_do(job, llama):
    adapter = oracle.write_adapter(job.folder / "adapter", llama, modules_to_save=["lm_head"])
    old = job.folder / "old"
    oracle.load(llama, adapter).save_pretrained(old, safe_serialization=False)
    assert [path.name for path in old.glob("adapter_model.*")] == ["adapter_model.bin"]
    job.settings |= {"adapter": "lora", "max_steps": 3}
    curve = job.train(2, lora_model_dir=str(adapter)).curve
    assert job.train(2, lora_model_dir=str(old)).curve == curve

    # As in PEFT, the safetensors win.
    zeros = {name: 0 * tensor for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    torch.save(zeros, adapter / "adapter_model.bin")
    assert job.train(2, lora_model_dir=str(adapter)).curve == curve


def test_an_adapter_without_usable_weights_is_refused(job, adapter):
    (adapter / "adapter_model.safetensors").unlink()
    assert "neither adapter_model.safetensors nor adapter_model.bin" in plan(job, status=2)
    torch.save({}, adapter / "adapter_model.bin")
    assert "adapter_model.bin is not a model's weights" in plan(job, status=2)
    torch.save(torch.nn.Linear(2, 2), adapter / "adapter_model.bin")
    assert str(adapter / "adapter_model.bin") in plan(job, status=2)

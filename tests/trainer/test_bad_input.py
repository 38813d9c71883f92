"""A mistake gets one message that names its place, from one rank, with exit status 2. Nothing is written."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import oracle
from jobs import LORA, Run, ballast, write_model


@pytest.fixture
def model(job, llama):
    job.settings["base_model"] = str(shutil.copytree(llama, job.folder / "model"))
    return job.folder / "model"


def refusal(job, *options, **changes):
    run = job.train(2, status=2, options=options, env={"CUDA_VISIBLE_DEVICES": ""}, **changes)
    assert not run.folder.exists()
    return run.error


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"learning_rat": 1}, ["job-1.yaml:", "learning_rat", "learning_rate"]),
        ({"sequence_len": "long"}, ["job-1.yaml:", "sequence_len", "whole number"]),
        ({"datasets": [{"path": "absent.jsonl"}]}, ["absent.jsonl"]),
        ({"base_model": "./absent"}, ["./absent"]),
        ({"batch_shares": [1, 2, 3]}, ["job-1.yaml", "batch_shares", "2 ranks"]),
        ({"batch_shares": [0, 0]}, ["job-1.yaml", "batch_shares"]),
        ({"state_shares": [0, 0]}, ["job-1.yaml", "state_shares"]),
        ({"device": "cuda"}, ["job-1.yaml", "`device` is cuda, but", "device: cpu"]),
        ({"device": "simulated", "simulated_gpu": "a1000"}, ["simulated_gpu", "a100-80gb"]),
        (LORA | {"lora_target_modules": ["query"]}, ["lora_target_modules", "query", "q_proj"]),
        ({"val_set_size": 23}, ["val_set_size"]),
    ],
    ids=lambda case: case[-1] if isinstance(case, list) else "",
)
def test_settings(job, changes, words):
    error = refusal(job, **changes)
    assert all(word in error for word in words), error


def test_options_and_a_missing_config(job):
    assert "--frsh" in refusal(job, "--frsh")
    assert "max_steps" in refusal(job, "--set", "max_steps=many")
    assert "absent.yaml" in Run(job.folder, ballast("train", "absent.yaml", ranks=2, status=2)).error


@pytest.mark.parametrize(
    "record", ['{"input_ids": [1, 2', '{"input_ids": [1, 2], "labels": [1]}', '{"input_ids": [211], "labels": [1]}']
)
def test_a_broken_record(job, record):
    with (job.folder / "data.jsonl").open("a") as data:
        data.write(record + "\n")
    assert "data.jsonl, line 24" in refusal(job)


def test_a_truncated_safetensors_file(job, model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert str(weights) in refusal(job)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"model_type": "mamba"}, "model_type"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"intermediate_size": 108}, "has the shape"),
        ({"num_hidden_layers": 2}, "model.layers.2"),
        ({"num_hidden_layers": 4}, "model.layers.3"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_model_config_that_is_unsupported_or_does_not_match_the_weights(job, model, changes, word):
    edit(model / "config.json", **changes)
    error = refusal(job)
    assert str(model) in error and word in error


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_pitfall_11_an_unknown_kind_of_rope_scaling(job, model, key):
    edit(model / "config.json", **{key: {"rope_type": "spiral", "factor": 2}})
    assert "spiral" in refusal(job)


def test_an_adapter_that_does_not_belong(job, llama, tmp_path):
    job.settings["adapter"] = "lora"
    adapter = oracle.write_adapter(tmp_path / "adapter", llama)
    assert "lora_r" in refusal(job, lora_model_dir=str(adapter), lora_r=4)
    edit(adapter / "adapter_config.json", use_dora=True)
    assert "lora_magnitude_vector" in refusal(job, lora_model_dir=str(adapter))
    other = oracle.write_adapter(tmp_path / "other", write_model(tmp_path / "wider", hidden_size=48))
    assert "has the shape" in refusal(job, lora_model_dir=str(other))


def test_an_error_that_only_the_last_rank_meets_ends_all_ranks(job, model):
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"][-1, -1] = 1e6
    save_file(tensors, model / "model.safetensors")
    run = job.train(3, status=2, fp16=True)
    assert "rank 2" in run.error and "lm_head.weight" in run.error
    assert run.summary["status"] == "failed"


def test_an_export_never_replaces_an_input(job):
    data, held_out = job.folder / "data.jsonl", job.folder / "held-out.jsonl"
    held_out.write_bytes(data.read_bytes())
    config = job.config(datasets=[{"path": str(job.folder / "dat*.jsonl")}], test_datasets=[{"path": str(held_out)}])
    for path in (config, data, held_out):
        before = path.read_bytes()
        assert str(path) in ballast("prepare", config, "--export", path, status=2).stderr
        assert path.read_bytes() == before
    ballast("prepare", config, "--export", job.folder / "export.jsonl")
    assert [json.loads(line) for line in (job.folder / "export.jsonl").read_text().splitlines()] == job.samples

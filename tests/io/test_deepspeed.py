"""DeepSpeed's JSON, folded into the YAML."""

import json

import pytest
import yaml
from test_config import load_config


def fold(folder, deepspeed, text=None, **settings):
    (folder / "ds.json").write_text(text or json.dumps(deepspeed, indent=2))
    (folder / "job.yaml").write_text(yaml.safe_dump({"base_model": "m", "deepspeed": "ds.json"} | settings))
    return load_config(folder / "job.yaml")


def test_the_file_gives_what_the_yaml_lacks_however_it_was_saved(tmp_path):
    deepspeed = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 0.5,
        "fp16": {"enabled": True, "hysteresis": 2},
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.9], "eps": 1e-6}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 3e-4, "total_num_steps": 1e3}},
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 1e9,
            "offload_param": {"device": "cpu", "pin_memory": True},
        },
    }
    result = fold(tmp_path, deepspeed, gradient_accumulation_steps=3, bf16="auto")
    written = yaml.safe_load(result.stdout)
    expected = {"micro_batch_size": 8, "gradient_accumulation_steps": 3, "max_grad_norm": 0.5, "fp16": True}
    expected |= {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6, "learning_rate": 3e-4, "max_steps": 1000}
    expected |= {"lr_scheduler": "linear", "warmup_type": "deepspeed_log", "warmup_steps": 1000, "sharding": "full"}
    assert expected.items() <= written.items() and written["offload"]["parameters"] == "cpu"
    assert result.stderr.count("no effect") == 1 and "fp16.hysteresis" in result.stderr
    odd = "\ufeff" + json.dumps(deepspeed, indent="\t").replace("\n", "\r\n")
    for text in (odd, json.dumps(deepspeed, separators=(",", ":"))):
        assert fold(tmp_path, None, text, gradient_accumulation_steps=3, bf16="auto").stdout == result.stdout


def test_lower_stages_leave_the_sharding_to_the_plan_and_the_yaml_comes_first(tmp_path):
    zero = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    result = fold(tmp_path, zero, offload={"optimizer": "none"})
    written = yaml.safe_load(result.stdout)
    assert (written["sharding"], written["offload"]["optimizer"]) == ("auto", "none")
    assert "offload.optimizer is set" in result.stderr


def test_nvme_path_gives_the_plan_a_disk(tmp_path):
    def folded(**sections):
        result = fold(tmp_path, {"zero_optimization": sections})
        return yaml.safe_load(result.stdout)["offload"], result.stderr

    on_disk = {"device": "nvme", "nvme_path": "/local"}
    written, notice = folded(offload_optimizer=on_disk, offload_param=on_disk)
    assert (written["folder"], written["optimizer"], notice) == ("/local", "auto", "")
    written, notice = folded(offload_optimizer=on_disk, offload_param=on_disk | {"nvme_path": "/other"})
    assert written["folder"] == "/local" and "offload_param.nvme_path" in notice
    assert "it has no nvme_path" in folded(offload_param={"device": "nvme"})[1]
    assert "isn't nvme" in folded(offload_param=on_disk | {"device": "cpu"})[1]


@pytest.mark.parametrize(
    ("deepspeed", "settings", "shown"),
    [
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler": "cosine"}, ["WarmupLR", "lr_scheduler: cosine"]),
        ({"optimizer": {"type": "AdamW"}}, {"optimizer": "adafactor"}, ["AdamW", "optimizer: adafactor"]),
        ({"optimizer": {"params": {"lr": 0.001}}}, {"learning_rate": 0.002}, ["0.001", "learning_rate: 0.002"]),
        ({"fp16": {"enabled": True}}, {"bf16": True}, ["fp16.enabled", "bf16: true"]),
        ({"bf16": {"enabled": True}}, {"bf16": False}, ["bf16.enabled", "bf16: false"]),
        ({"gradient_accumulation_steps": 3}, {"gradient_accumulation_steps": 4}, ["steps: 3", "steps: 4"]),
    ],
)
def test_pitfall_13_a_disagreement_shows_both_files(tmp_path, deepspeed, settings, shown):
    result = fold(tmp_path, deepspeed, **settings)
    assert result.returncode != 0
    assert all(text in result.stderr for text in [*shown, "ds.json:", "job.yaml:"]), result.stderr

"""The config reader against PyYAML, real configs and its own manual."""

import os
import subprocess

import yaml

import places

MANUAL = places.ROOT / "docs" / "config.md"
MARKER = "<!-- The rest of this page is generated from the key table in io/config. -->\n\n"


def load_config(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "BALLAST_DEFAULTS"}
    command = [places.probe("load_config"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def assert_read_as_by_pyyaml(path, result, keys):
    assert result.returncode == 0, result.stderr
    given, written = yaml.safe_load(path.read_text()), yaml.safe_load(result.stdout)
    for key in keys:
        if given.get(key) is not None:
            assert written[key] == (float(given[key]) if key == "learning_rate" else given[key]), (path, key)


def test_the_manual_lists_the_keys():
    manual = MANUAL.read_text()
    current = manual.partition(MARKER)[0] + MARKER + load_config().stdout
    if os.environ.get("BALLAST_UPDATE_DOCS"):
        MANUAL.write_text(current)
    remedy = "BALLAST_UPDATE_DOCS=1 ./run test tests/io/test_config.py"
    assert MANUAL.read_text() == current, f"docs/config.md is out of date. Regenerate it with: {remedy}"


def test_keys_that_axolotl_ignores_change_nothing_but_misspelt_keys_are_errors(tmp_path):
    def load(lines):
        (tmp_path / "job.yaml").write_text("base_model: org/model\ndatasets: [{path: a.jsonl}]\n" + lines)
        return load_config(tmp_path / "job.yaml")

    ignored = load("eta_min: 7e-7\ntorch_dtype: float16\ntest_value: true\n")
    assert ignored.returncode == 0 and ignored.stdout == load("").stdout
    assert "no effect here: eta_min, torch_dtype, test_value." in ignored.stderr
    for key in ("context_parapllel_size", "adam_eps"):
        refused = load(f"{key}: 2\n")
        assert refused.returncode != 0 and f"{key}: is not a key" in refused.stderr


def test_every_recipe_loads():
    paths = sorted((places.ROOT / "configs/recipes").glob("*.yaml"))
    assert paths
    for path in paths:
        result = load_config(path)
        assert_read_as_by_pyyaml(path, result, ["sequence_len", "adapter", "lora_r", "global_batch_size"])
        assert yaml.safe_load(result.stdout)["cluster"]["nodes"] == yaml.safe_load(path.read_text())["cluster"]["nodes"]
        assert result.stderr == ""


def test_axolotl_files_load_and_what_is_written_of_them_reads_back(tmp_path):
    paths = [path for path in sorted(places.sample("axolotl").glob("*.y*ml")) if "bigstral" not in path.name]
    assert paths
    keys = ["sequence_len", "sample_packing", "learning_rate", "val_set_size", "micro_batch_size", "num_epochs"]
    keys += ["gradient_accumulation_steps", "warmup_steps", "warmup_ratio", "evals_per_epoch", "weight_decay"]
    keys += ["special_tokens", "chat_template", "loss_watchdog_threshold"]
    for path in paths:
        result = load_config(path)
        assert_read_as_by_pyyaml(path, result, keys)
        (tmp_path / "written.yaml").write_text(result.stdout)
        assert load_config(tmp_path / "written.yaml").stdout == result.stdout
        if "fsdp_offload_params: true" in path.read_text():
            written = yaml.safe_load(result.stdout)
            assert (written["sharding"], written["offload"]["parameters"], written["offload"]["optimizer"]) == (
                "full",
                "cpu",
                "cpu",
            )


def test_the_examples_for_experts_and_hybrids_load():
    tree = places.sample("axolotl-tree/examples")
    patterns = [
        "gpt-oss/*fsdp2.yaml",
        "gemma4/26b-a4b-moe-qlora.yaml",
        "qwen3-next/*qlora.yaml",
        "expert_parallel/*lora*",
    ]
    for pattern in patterns:
        [path] = tree.glob(pattern)
        assert_read_as_by_pyyaml(path, load_config(path), ["lora_target_parameters", "eot_tokens", "chat_template"])


def test_the_keys_of_a_data_set_read_back(tmp_path):
    custom = {"format": "[INST] {instruction}\n{input}", "field_output": "a: b", "system_prompt": "no"}
    chats = {
        "type": "sharegpt",
        "chat_template": "chatml",
        "roles": {"user": ["asker", "me"]},
        "drop_system_message": True,
        "field_thinking": "why",
        "template_thinking_key": "thinking",
        "split_thinking": True,
    }
    source = {"path": "org/name", "name": "en", "split": "train[:20%]", "data_files": ["a/*.csv"], "ds_type": "csv"}
    settings = {
        "base_model": "m",
        "datasets": [source | {"type": custom}],
        "test_datasets": [source | chats],
        "tokens": ["<a>"],
    }
    settings["special_tokens"] = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<b>", "c, d"]}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings))
    result = load_config(tmp_path / "job.yaml")
    assert_read_as_by_pyyaml(tmp_path / "job.yaml", result, ["tokens", "special_tokens"])
    for key in ("datasets", "test_datasets"):
        assert settings[key][0].items() <= yaml.safe_load(result.stdout)[key][0].items()


def test_pyyaml_reads_what_is_written(tmp_path):
    path = tmp_path / "job.yaml"
    for text in ["no", "null", "1e3", "12:30", "a: b #c", "- 'd\" \\e", " é\t\n🙂\x7f", "2024-01-01", "*f", "0x10"]:
        settings = {"base_model": text, "chat_template_jinja": "{{ a }}\n" + text, "adam_epsilon": 1e-9}
        path.write_text(yaml.safe_dump(settings, allow_unicode=True))
        assert_read_as_by_pyyaml(path, load_config(path), settings)

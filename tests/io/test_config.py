"""The config reader against PyYAML, real configs and its own manual."""

import os
import re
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


def test_every_scenario_loads():
    paths = sorted(places.sample("../scenarios").glob("*.yaml"))
    assert paths
    for path in paths:
        result = load_config(path)
        assert_read_as_by_pyyaml(path, result, ["sequence_len", "adapter", "lora_r", "global_batch_size", "cluster"])
        assert result.stderr == ""


def test_axolotl_files_have_no_unknown_key_and_load_without_what_is_unsupported():
    paths = sorted(places.sample("axolotl").glob("*.y*ml"))
    assert paths
    keys = ["sequence_len", "sample_packing", "learning_rate", "val_set_size", "micro_batch_size", "num_epochs"]
    keys += ["gradient_accumulation_steps", "warmup_steps", "warmup_ratio", "evals_per_epoch", "weight_decay"]
    for path in paths:
        problems = re.findall(r":\d+: ([\w.]+): (.*)", load_config(path).stderr)
        assert all("supported in this version" in message for _, message in problems), problems
        removals = [f"{key}=null" for key, _ in problems]
        assert_read_as_by_pyyaml(path, load_config(path, *removals), keys)


def test_pyyaml_reads_what_is_written(tmp_path):
    path = tmp_path / "job.yaml"
    for text in ["no", "null", "1e3", "12:30", "a: b #c", "- 'd\" \\e", " é\t\n🙂\x7f", "2024-01-01", "*f", "0x10"]:
        settings = {"base_model": text, "chat_template_jinja": "{{ a }}\n" + text, "adam_epsilon": 1e-9}
        path.write_text(yaml.safe_dump(settings, allow_unicode=True))
        assert_read_as_by_pyyaml(path, load_config(path), settings)

"""`ballast init` writes a config that trains on the answers of the data, as it stands."""

import csv
import json
import shutil

import pytest
import transformers
import yaml

import places
from jobs import ballast, model_with_tokenizer, write_lines

ASKED, ANSWER = "Name a colour.", "Blue."
RECORDS = {
    "messages": {"messages": [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]},
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]},
    "alpaca": {"instruction": ASKED, "input": "", "output": ANSWER},
    "dolly": {"instruction": "Answer.", "context": ASKED, "response": ANSWER, "category": "qa"},
    "pairs": {"question": ASKED, "answer": ANSWER},
    "capitals": {"instruction": "Answer.", "Input": ASKED, "output": ANSWER},
    "pairs with a context": {"question": "Answer.", "context": ASKED, "answer": ANSWER},
    "pairs with a system prompt": {"system_prompt": ASKED, "question": "Answer.", "response": ANSWER},
    "sharegpt with a system prompt": {
        "system": ASKED,
        "conversations": [{"from": "human", "value": "Go."}, {"from": "gpt", "value": ANSWER}],
    },
    "text": {"content": ASKED + ANSWER, "labels": "positive"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with_tokenizer(tmp_path_factory.mktemp("model"))


def first_sample(config, model):
    """Its text, and the part of that which is trained."""
    ballast("prepare", config, "--export", config.with_name("ids.jsonl"))
    sample = json.loads(config.with_name("ids.jsonl").read_text().splitlines()[0])
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    return decode(sample["input_ids"]), decode([label for label in sample["labels"] if label >= 0])


@pytest.mark.parametrize("as_csv", [False, True], ids=["jsonl", "csv"])
@pytest.mark.parametrize("shape", RECORDS)
def test_it_recognises_the_format(tmp_path, model, shape, as_csv):
    record, data = RECORDS[shape], tmp_path / ("data.csv" if as_csv else "data.jsonl")
    write_lines(data, [record] * 3)
    if as_csv:
        with data.open("w") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
            csv.writer(file).writerows([record, cells, cells])
    (tmp_path / "job.yaml").write_text(ballast("init", model, data).stdout)
    text, trained = first_sample(tmp_path / "job.yaml", model)
    assert ASKED in text and ANSWER in trained and (ASKED in trained) == (shape == "text")


def test_it_reads_lines_of_text_a_chosen_split_and_keys_that_the_first_record_lacks(tmp_path, model):
    def config_for(*words):
        return yaml.safe_load(ballast("init", model, *words).stdout)["datasets"][0]

    (tmp_path / "book.txt").write_text("Call me a book.\n")
    assert config_for(tmp_path / "book.txt")["type"] == "completion"
    assert config_for(write_lines(tmp_path / "records.txt", [RECORDS["alpaca"]]))["type"] == "alpaca"
    (folder := tmp_path / "set").mkdir()
    write_lines(folder / "train.jsonl", [RECORDS["text"]])
    write_lines(folder / "test.jsonl", [RECORDS["pairs"], RECORDS["pairs with a context"]])
    chosen = config_for(folder, "--split", "test")
    assert (chosen["split"], chosen["type"]["field_input"]) == ("test", "context")


@pytest.mark.parametrize(("longest", "count", "packs"), [(2100, 1000, False), (200, 9000, True)])
def test_it_packs_only_where_that_leaves_enough_steps(tmp_path, model, longest, count, packs):
    data = write_lines(tmp_path / "texts.jsonl", [{"text": "x" * longest}] + [{"text": "x" * 100}] * count)
    assert yaml.safe_load(ballast("init", model, data).stdout).get("sample_packing", False) == packs


def test_its_config_trains_whatever_the_names(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = shutil.copytree(model, tmp_path / "a 'model' #1: $HOME", ignore=shutil.ignore_patterns("*.jinja"))
    long = {"messages": [{"role": "user", "content": "x" * 300}, RECORDS["messages"]["messages"][1]]}
    data = write_lines(tmp_path / 'my "data"\nadapter: qlora.jsonl', [RECORDS["messages"]] * 59 + [long])
    ballast("init", plain.name, data.name, "-o", "job.yaml")
    config = yaml.safe_load((tmp_path / "job.yaml").read_text())
    assert (config["base_model"], config["datasets"][0]["path"], config["adapter"]) == (str(plain), str(data), "lora")
    assert (config["sequence_len"], config["val_set_size"], config["chat_template"]) == (512, 6, "alpaca")
    ballast("launch", "job.yaml", "--set", "max_steps=2")
    assert (tmp_path / "outputs/run/final/adapter_model.safetensors").exists()
    assert "job.yaml exists" in ballast("init", model, data, "-o", "job.yaml", status=2).stderr


@pytest.mark.parametrize(("memory", "adapter"), [("64GiB", "lora"), ("8GiB", "qlora"), ("1GiB", None)])
def test_it_fits_the_machine_or_says_so(tmp_path, memory, adapter):
    data = write_lines(tmp_path / "ids.jsonl", [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}])
    shape = places.ROOT / "configs/recipes/shapes/llama-2-7b"
    node = {"count": 1, "gpus": 1, "gpu": "a100-80gb", "host_memory": "7GiB"}
    (tmp_path / "site.yaml").write_text(yaml.safe_dump({"device_memory": memory, "cluster": {"nodes": [node]}}))
    done = ballast(
        "init", shape, data, env={"BALLAST_DEFAULTS": str(tmp_path / "site.yaml")}, status=0 if adapter else 3
    )
    assert (yaml.safe_load(done.stdout) or {}).get("adapter") == adapter


def test_it_names_what_it_does_not_know(tmp_path, model):
    data = write_lines(tmp_path / "odd.jsonl", [{"chosen": "a", "rejected": "b"}])
    assert "`chosen`, `rejected`" in ballast("init", model, data, status=2).stderr
    write_lines(data, [RECORDS["alpaca"], RECORDS["text"]])
    assert "odd.jsonl, record 2" in ballast("init", model, data, status=2).stderr
    assert "DATA is missing" in ballast("init", model, status=2).stderr

"""A result gives the trained ids and logits in transformers 4.56 and 5, and in `tokenizers`."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
import yaml

import oracle
import places
from jobs import LORA, Job, ballast, random_sample, write_lines, write_model
from tokenizer_folders import LLAMA, MERGES, YI_PIECES, sentencepiece_model, write_folder
from tokenizer_variants import VARIANTS, step

TEXTS = [
    "The ferry sails at  12 o'clock,\n\n  and costs 2024 kronor.",
    " A space first, then cafe\u0301, \u4e2d\u6587 and \U0001f600",
    "<s>after</s> a token <|im_end|>and<think> before <x> one<y>",
    "sing the <l> song <r> and <b> [INST] then [/INST] <|user|> hi<|end|>\n<pad> <new> <tool> .",
]
CONVERSATION = [{"role": "user", "content": "Is it  1 or 22?"}, {"role": "assistant", "content": " It is 22."}]
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}{{ a_token }}: {{ m.content }}{{ eos_token }}{% endfor %}"
OLD_TEMPLATE = "Old " + TEMPLATE
SAMPLE = random_sample(0, 40)["input_ids"]
ADDED = {"special_tokens": {"eos_token": "<end>", "additional_special_tokens": ["<tool>"]}, "tokens": ["<new>"]}
OVERRIDDEN = {"chat_template": "jinja", "chat_template_jinja": TEMPLATE}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def folder_of(name, files=None, **settings):
    """One of the tokenizer tests' folders, with other files and settings."""

    def write(folder):
        write_folder(folder, name)
        edit(folder / "tokenizer_config.json", **settings)
        for file, value in (files or {}).items():
            content = value() if callable(value) else value
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())

    return write


def sample_of(name, **settings):
    def write(folder):
        shutil.copytree(places.sample(f"tokenizers/{name}"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        edit(folder / "tokenizer_config.json", **settings)

    return write


def saved_by_5(name, **tokens):
    """The older files stay beside tokenizer.json, as they do on the hub."""

    def write(folder):
        write_folder(folder, name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizer.add_special_tokens(tokens)
        tokenizer.save_pretrained(folder)

    return write


def padded_file():
    padding = {"strategy": {"Fixed": 200}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    truncation = {"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    return VARIANTS["prefix-space"]() | {"padding": padding, "truncation": truncation}


def file_with_a_space_in_a_merge():
    file = VARIANTS["llama-2"]() | {"normalizer": None, "decoder": step("Fuse")}
    size = len(file["model"]["vocab"])
    model = file["model"] | {"vocab": file["model"]["vocab"] | {" ": size, " a": size + 1}}
    return file | {"model": model | {"merges": [[" ", "a"], *model["merges"]]}, "added_tokens": []}


@dataclass
class Case:
    family: str
    tokenizer: object  # writes its files into a folder
    config: dict = field(default_factory=dict)  # changes to config.json, as transformers 5 saved it
    settings: dict = field(default_factory=dict)  # of the job
    carried: tuple = ()  # the older vocabularies that the result has


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0} | parameters}


def older_rope(**settings):
    return {"rope_parameters": None} | settings


PIECES, PAIR = ("tokenizer.model",), ("merges.txt", "vocab.json")
NEOX_ROPE = rope(partial_rotary_factor=0.6)
NAMES_FILES = {
    "tokenizer_file": "/gone/tokenizer.json",
    "vocab_file": "/gone/tokenizer.model",
    "special_tokens_map_file": "/gone/special_tokens_map.json",
    "auto_map": {"AutoTokenizer": ["gone.Tokenizer", None]},
    "from_slow": True,
}
OLD_TEMPLATES = {
    "chat_template.json": {"chat_template": OLD_TEMPLATE},
    "additional_chat_templates/tool_use.jinja": OLD_TEMPLATE.encode(),
    "additional_chat_templates/rag.jinja": OLD_TEMPLATE.encode(),
}
CASES = {
    "llama-bytes-under-llamas-class": Case(
        "llama", folder_of("llama-3", tokenizer_class="LlamaTokenizerFast", legacy=True), rope(**LLAMA3)
    ),
    "llama-phi-3": Case("llama", sample_of("phi-3-mini"), rope(), OVERRIDDEN),
    "llama-legacy": Case("llama", folder_of("llama-2-legacy"), rope(rope_type="linear", factor=3), ADDED),
    "llama-no-prefix": Case("llama", folder_of("yi", **NAMES_FILES), {"auto_map": {"AutoModel": "gone.Model"}}),
    "llama-digits-under-gpt2s-class": Case("llama", folder_of("smollm2"), older_rope(rope_theta=50), LORA),
    "llama-pieces": Case("llama", folder_of("llama-2-pieces-older"), rope(**YARN), ADDED, PIECES),
    "llama-pieces-saved-by-5": Case("llama", saved_by_5("llama-2-pieces", pad_token="<pad>"), carried=PIECES),
    "llama-merges": Case("llama", folder_of("gpt-j-merges"), older_rope(rope_scaling=LLAMA3), carried=PAIR),
    "llama-stale-vocabularies": Case("llama", folder_of("llama-2", MERGES | {"tokenizer.model": YI_PIECES})),
    "mistral-fallback": Case(
        "mistral", folder_of("mistral", chat_template=OLD_TEMPLATE, eos_token="</s>"), rope(), OVERRIDDEN
    ),
    "mistral-space-in-a-merge": Case(
        "mistral", folder_of("llama-2", {"tokenizer.json": file_with_a_space_in_a_merge}, eos_token="</s>")
    ),
    "mistral-bytes-saved-by-5": Case("mistral", saved_by_5("llama-3", extra_special_tokens=["<y>"]), rope(**YARN)),
    "mistral-pieces": Case("mistral", folder_of("mistral-pieces"), rope(), LORA, PIECES),
    "qwen2-bytes": Case("qwen2", folder_of("qwen2", OLD_TEMPLATES), rope(**YARN), OVERRIDDEN | ADDED),
    "qwen2-merges": Case("qwen2", folder_of("qwen2-merges"), older_rope(rope_theta=50.0), LORA, PAIR),
    "qwen3-bytes": Case("qwen3", folder_of("qwen3"), rope(rope_type="dynamic", factor=2.0)),
    "qwen3-merges-saved-by-5": Case("qwen3", saved_by_5("qwen2-merges"), rope(), ADDED, PAIR),
    "qwen3-fallback": Case("qwen3", folder_of("llama-2-older-files"), rope()),
    "qwen3-pieces": Case("qwen3", folder_of("yi-pieces"), carried=PIECES),
    "gptj-bytes": Case("gptj", folder_of("gpt-j"), settings=LORA),
    "gptj-padded": Case("gptj", folder_of("llama-3", {"tokenizer.json": padded_file})),
    "gptj-merges": Case("gptj", folder_of("gpt-j-merges"), settings=ADDED, carried=PAIR),
    "gptj-fallback": Case("gptj", folder_of("phi-3", **LLAMA)),
    "gptj-pieces": Case("gptj", folder_of("llama-2-pieces"), carried=PIECES),
    "neox-bytes": Case("gpt_neox", folder_of("gpt-neox", add_bos_token=True), NEOX_ROPE, ADDED),
    "neox-merges": Case("gpt_neox", folder_of("gpt-j-merges"), older_rope(rotary_pct=0.6), LORA, PAIR),
    "neox-fallback": Case("gpt_neox", folder_of("llama-2", {"tokenizer.model": b"IQ== 0\n"}), NEOX_ROPE),
    "neox-pieces": Case("gpt_neox", folder_of("llama-2-pieces"), rope(**YARN, partial_rotary_factor=0.6), {}, PIECES),
}
RELEASED = ["full-adafactor", "full-adamw-8bit", "two-ropes-and-pissa"]
FIXTURES = places.ROOT / "tests/released/0.1.0"


def outputs_of(name):
    """An adapter takes its config from its base, which 4.56 misreads if it has only the newer spelling."""
    case = CASES[name]
    if "adapter" not in case.settings:
        return [name]
    return [f"{name}/merged"] + ([] if case.config.get("rope_parameters") else [name])


OUTPUTS = [output for name in CASES for output in outputs_of(name)]


@dataclass
class Result:
    folder: Path
    samples: list | None = None  # the ids that were trained on, for each text and then for the conversation
    loss: float | None = None  # the run's own, on SAMPLE


def write_base(folder, case):
    case.tokenizer(folder)
    has_real_vocabulary = (folder / "tokenizer.json").exists() and (folder / "tokenizer.json").stat().st_size > 10**6
    write_model(folder, case.family, vocab_size=32064 if has_real_vocabulary else 5000, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text()) | case.config
    if config.get("rope_parameters") is None:
        config.pop("rope_parameters", None)
    (folder / "config.json").write_text(json.dumps(config))
    if "chat_template" not in case.settings:
        edit(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def train(folder, name, case):
    (folder / "base").mkdir(parents=True)
    texts = write_lines(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    chat = write_lines(folder / "chat.jsonl", [{"messages": CONVERSATION}])
    job = Job(
        folder,
        write_base(folder / "base", case),
        datasets=[{"path": str(texts), "type": "completion"}, {"path": str(chat), "type": "chat_template"}],
        test_datasets=[{"path": str(write_lines(folder / "sample.jsonl", [{"input_ids": SAMPLE, "labels": SAMPLE}]))}],
        train_on_inputs=True,
        sequence_len=256,
        global_batch_size=1,
        max_steps=1,
        warmup_steps=0,
        **case.settings,
    )
    run = job.train()
    ballast("prepare", job.config(), "--export", folder / "trained.jsonl")
    samples = [json.loads(line)["input_ids"] for line in (folder / "trained.jsonl").read_text().splitlines()]
    results = {name: Result(run.final, samples, run.evaluations[1])}
    if "adapter" in case.settings:
        ballast("consolidate", run.folder, "--merge", "-o", folder / "merged")
        results[f"{name}/merged"] = Result(folder / "merged", samples, run.evaluations[1])
    return results


def consolidate_released(folder, name):
    merge = ["--merge", "--base-model", FIXTURES / "models/two-ropes"] if name.startswith("two-ropes") else []
    copy = shutil.copytree(FIXTURES / "runs" / name / "checkpoint-4", folder / "checkpoint-4")
    ballast("consolidate", copy, "-o", folder / "result", "--dtype", "fp32", *merge)
    return Result(folder / "result")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("portable")
    found = {name: consolidate_released(root / name, name) for name in RELEASED}
    for name, case in CASES.items():
        found |= train(root / name, name, case)
    return {name: found[name] for name in RELEASED + OUTPUTS}


def read_all(results, folder, version, env):
    """One process loads them all, since starting it is most of the time."""
    request = {"texts": TEXTS, "conversation": CONVERSATION, "sample": SAMPLE}
    requests = {name: request | {"folder": str(result.folder)} for name, result in results.items()}
    (folder / "requests.json").write_text(json.dumps(requests))
    script = places.ROOT / "tests/support/read_results.py"
    done = subprocess.run(
        [sys.executable, script, folder / "requests.json", folder / "replies.pt"],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    read = torch.load(folder / "replies.pt")
    assert read["version"].startswith(version)

    def reply(name, part):
        assert not isinstance(read["replies"][name][part], str), read["replies"][name][part]
        return read["replies"][name][part]

    return reply


@pytest.fixture(scope="module")
def newer(results, tmp_path_factory):
    return read_all(results, tmp_path_factory.mktemp("newer"), "5.", {})


@pytest.fixture(scope="module")
def older(results, tmp_path_factory):
    return read_all(results, tmp_path_factory.mktemp("older"), "4.56.", {"PYTHONPATH": str(places.transformers_4())})


@pytest.fixture(params=["older", "newer"])
def read(request):
    return request.getfixturevalue(request.param)


def as_completions(tokenizer):
    """A completion is trained with at most one BOS at its start, and one EOS at its end."""
    bos, eos = (tokenizer["vocabulary"].get(tokenizer["named"].get(name)) for name in ("bos_token", "eos_token"))
    rows = [ids[1:] if ids[:2] == [bos, bos] else ids for ids in tokenizer["ids"]]
    return [ids if ids[-1] == eos else [*ids, eos] for ids in rows]


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_tokenizer_gives_the_trained_ids(results, read, name):
    *texts, chat = results[name].samples
    tokenizer = read(name, "tokenizer")
    assert as_completions(tokenizer) == texts
    assert read(name, "file") == tokenizer["ids"]
    assert tokenizer["chat"] == chat
    assert tokenizer["template"] == TEMPLATE
    assert "ferry sails at  12" in tokenizer["decoded"][0]
    assert tokenizer["inputs"] == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_model_gives_the_runs_own_loss(results, read, name):
    assert read(name, "model")["loss"] == pytest.approx(results[name].loss, rel=1e-5)


@pytest.mark.parametrize("name", OUTPUTS + RELEASED)
def test_both_releases_read_the_same(older, newer, name):
    assert older(name, "tokenizer") == newer(name, "tokenizer")
    assert oracle.relative_error(older(name, "model")["logits"], newer(name, "model")["logits"]) < 1e-5


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_result_has_one_template_and_only_true_files(results, name):
    folder = results[name].folder
    texts = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    del texts[Path("training.yaml")]  # which records the config's template, and which no loader reads
    assert sum(b"{% for m in messages %}" in text or b"{% for message" in text for text in texts.values()) == 1
    for file in {Path("config.json"), Path("tokenizer_config.json")} & set(texts):
        assert b"gone" not in texts[file]
    case = CASES[name.removesuffix("/merged")]
    assert tuple(file for file in (*PAIR, *PIECES) if (folder / file).exists()) == case.carried


def test_the_older_vocabularies_come_with_the_tokens_that_they_lack(results, newer):
    folder = results["llama-pieces"].folder
    assert (folder / "tokenizer.model").read_bytes() == sentencepiece_model()
    vocabulary = newer("llama-pieces", "tokenizer")["vocabulary"]
    added = json.loads((folder / "added_tokens.json").read_text())
    assert added == {token: vocabulary[token] for token in ["<y>", "<pad>", "<end>", "<new>", "<tool>"]}
    assert newer("llama-pieces", "tokenizer")["padding_side"] == "left"


@pytest.mark.parametrize("name", ["llama-bytes-under-llamas-class", "llama-pieces", "qwen2-bytes", "neox-pieces"])
def test_a_result_is_a_base_that_trains_alike(results, tmp_path, name):
    first = results[name].folder.parents[1]
    settings = yaml.safe_load((first / "job-1.yaml").read_text())
    for key in (*ADDED, *OVERRIDDEN, "output_dir", "base_model", "dataset_prepared_path"):
        settings.pop(key, None)
    job = Job(tmp_path, results[name].folder, **settings)
    run = job.train(learning_rate=0)
    assert run.evaluations[1] == pytest.approx(results[name].loss, rel=1e-6)
    ballast("prepare", job.config(), "--export", tmp_path / "trained.jsonl")
    assert (tmp_path / "trained.jsonl").read_text() == (first / "trained.jsonl").read_text()
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert json.loads((run.final / file).read_text()) == json.loads((results[name].folder / file).read_text())


def result_with(job, files):
    """Of a run on pre-tokenised data, which reads none of `files`."""
    base = shutil.copytree(job.settings["base_model"], job.folder / "base")
    folder_of("llama-3", files | {"config.json": (base / "config.json").read_bytes()})(base)
    return job.train(base_model=str(base), max_steps=1)


NAMED = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config.json": {"chat_template": NAMED}}, {"default": "a", "tool_use": "b"}),
        ({"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": b"\xef\xbb\xbfc"}, "c"),
        ({"chat_template.json": {"chat_template": NAMED}}, {"default": "a", "tool_use": "b"}),
        (
            {"tokenizer_config.json": {"chat_template": "a"}, "additional_chat_templates/tool_use.jinja": b"c"},
            {"default": "a", "tool_use": "c"},
        ),
    ],
    ids=["list", "file-over-list", "json-file", "two-places"],
)
def test_transformers_finds_the_templates_that_training_would_take(job, files, expected):
    final = result_with(job, files).final
    assert transformers.AutoTokenizer.from_pretrained(final).chat_template == expected
    assert not (final / "chat_template.json").exists()
    assert (final / "chat_template.jinja").exists() != (
        "chat_template" in (final / "tokenizer_config.json").read_text()
    )


def test_a_tokenizer_that_ballast_cannot_read_is_carried_with_a_warning(job):
    lowering = VARIANTS["llama-3"]() | {"normalizer": step("Lowercase")}
    settings = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<s>"], "vocab_file": "/gone"}
    run = result_with(job, {"tokenizer.json": lowering, "tokenizer_config.json": settings})
    assert run.log.count("tokenizer unchecked") == 1 and "Lowercase" in run.log
    assert json.loads((run.final / "tokenizer.json").read_text()) == lowering
    assert json.loads((run.final / "tokenizer_config.json").read_text()) == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "additional_special_tokens": ["<s>"],
    }

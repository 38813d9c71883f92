"""`ballast generate` gives the tokens that transformers gives with the run's result."""

import json
import shutil

import pytest
import torch
import transformers

import oracle
from jobs import DEVICE, LORA, Job, ballast, model_with_tokenizer, write_lines, write_model

PROMPT = "Name a colour, é. " * 4  # more than a block of attention
CHAT = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "Blue."}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def chat_job(folder, **model):
    data = [{"path": str(write_lines(folder / "chat.jsonl", [{"messages": CHAT}])), "type": "chat_template"}]
    model = model_with_tokenizer(folder / "model", **model)
    return Job(folder, model, datasets=data, sequence_len=128, max_steps=3, chat_template_jinja=TEMPLATE), model


def answer(run, *options, ranks=1):
    words = ["--prompt", PROMPT, "--max-tokens", 24, "--json", "--device", DEVICE, *options]
    return json.loads(ballast("generate", run, *words, ranks=ranks).stdout)


def greedy(model, prompt_ids, folder):
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    ids = model.generate(torch.tensor([prompt_ids]), max_new_tokens=24, do_sample=False, eos_token_id=stops)
    return ids[0, len(prompt_ids) :].tolist()


@pytest.mark.parametrize(
    ("model", "changes", "ranks"),
    [
        ({}, LORA, 1),
        ({"tie_word_embeddings": True}, {}, 2),
        ({"family": "mistral", "sliding_window": 9}, LORA, 2),
        ({"family": "qwen3"}, {"tokens": ["colour"]}, 1),
        ({"family": "gpt_neox"}, {}, 1),
        ({"family": "gptj"}, LORA | {"lora_modules_to_save": ["lm_head"]}, 1),
    ],
    ids=["lora", "tied", "window", "added-token", "neox", "saved-head"],
)
def test_it_gives_the_tokens_of_transformers(tmp_path, model, changes, ranks):
    job, base = chat_job(tmp_path, **model)
    run = job.train(2, learning_rate=2e-2, **changes)
    found = answer(run.folder, ranks=ranks)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.final)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=True)["input_ids"]
    assert found["prompt_ids"] == prompt
    trained = oracle.load(base, run.final) if "adapter" in changes else oracle.load(run.final)
    assert found["ids"] == greedy(trained, prompt, run.final)
    if "tokens" not in changes:
        before = answer(run.folder, "--base")["ids"]
        assert before == greedy(oracle.load(base), prompt, run.final) and before != found["ids"]


def test_it_says_what_was_learnt_and_stops_there_on_any_device(tmp_path):
    job, base = chat_job(tmp_path)
    run = job.train(max_steps=60, learning_rate=1e-2)
    shutil.rmtree(base)  # which a full fine-tune no longer needs
    for path, device in ((run.folder, "cpu"), (run.folder / "checkpoint-60", "simulated")):
        assert ballast("generate", path, "--prompt", PROMPT, "--device", device).stdout == "Blue.\n"
    assert "cut at 2 tokens" in ballast("generate", run.folder, "--prompt", PROMPT, "--max-tokens", 2).stderr


def test_a_prompt_takes_the_form_of_the_data(tmp_path, monkeypatch):
    records = write_lines(tmp_path / "pairs.jsonl", [{"instruction": PROMPT, "output": "Blue."}])
    model = model_with_tokenizer(tmp_path / "model")
    job = Job(tmp_path, model, datasets=[{"path": str(records), "type": "alpaca"}], sequence_len=300, max_steps=1)
    ballast("prepare", job.config(), "--export", tmp_path / "ids.jsonl")
    sample = json.loads((tmp_path / "ids.jsonl").read_text())
    run = job.train()
    records.unlink()
    (tmp_path / "site.yaml").write_text("not: [a, config")
    monkeypatch.setenv("BALLAST_DEFAULTS", str(tmp_path / "site.yaml"))  # which come too late for this run
    assert answer(run.folder)["prompt_ids"] == sample["input_ids"][: sample["labels"].count(-100)]
    assert answer(run.folder, "--raw")["prompt_ids"] == transformers.AutoTokenizer.from_pretrained(model).encode(PROMPT)


def test_it_refuses_what_it_cannot_answer_rightly(tmp_path):
    job, base = chat_job(tmp_path)
    run = job.train(**LORA)
    assert "--prompt TEXT is missing" in ballast("generate", run.folder, status=2).stderr
    assert str(base) in ballast("generate", base, "--prompt", "a", status=2).stderr
    expected, moved = answer(run.folder), shutil.copytree(base, tmp_path / "moved")
    write_model(base, vocab_size=258, dtype=torch.bfloat16)
    assert "doesn't have the weights" in ballast("generate", run.folder, "--prompt", "a", status=2).stderr
    assert answer(run.folder, "--base-model", moved) == expected

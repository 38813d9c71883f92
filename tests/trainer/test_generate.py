"""`ballast generate` gives the tokens that transformers gives with the run's result."""

import json
import math
import shutil
import subprocess
import time
from collections import Counter

import pytest
import torch
import transformers

import oracle
from jobs import DEVICE, LORA, SIMULATED, Job, ballast, command, model_with_tokenizer, write_lines, write_model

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
    assert str(tmp_path) in ballast("generate", tmp_path, "--prompt", "a", status=2).stderr
    expected, moved = answer(run.folder), shutil.copytree(base, tmp_path / "moved")
    write_model(base, vocab_size=258, dtype=torch.bfloat16)
    for path in (run.folder, run.final):
        assert "doesn't have the weights" in ballast("generate", path, "--prompt", "a", status=2).stderr
        assert answer(path, "--base-model", moved) == expected


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter that has half learnt to stop, so that its answers differ in length."""
    job, base = chat_job(tmp_path_factory.mktemp("tuned"))
    return job.train(learning_rate=1e-2, max_steps=8, **LORA), base


def answers(path, prompts, *options, ranks=1, device=DEVICE):
    words = ["--prompts", prompts, "--max-tokens", 24, "--device", device, *options]
    if ranks == 1:
        text = ballast("generate", path, *words).stdout
    else:  # long output that passes through mpirun now and then arrives with a broken line
        output = prompts.with_name("answers.jsonl")
        ballast("generate", path, *words, "-o", output, ranks=ranks)
        text = output.read_text()
    return [json.loads(line) for line in text.split("\n")[:-1]]


QUESTIONS = [{"prompt": PROMPT[: 1 + 7 * at] + str(at), "id": at} for at in range(11)]


def test_a_batch_gives_the_tokens_of_transformers_from_every_kind_of_path(tuned, tmp_path):
    run, base = tuned
    prompts = write_lines(tmp_path / "prompts.jsonl", QUESTIONS)
    found = answers(run.folder, prompts, "--json", "--system", "Be brief.", "--batch-size", 3)
    model, tokenizer = oracle.load(base, run.final), transformers.AutoTokenizer.from_pretrained(run.final)
    for question, own in zip(QUESTIONS, found, strict=True):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question["prompt"]}]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
        ids = greedy(model, asked, run.final)
        text = tokenizer.decode(ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids)
        assert own == question | {"answer": text, "prompt_ids": asked, "ids": ids}

    ballast("consolidate", run.folder, "--merge", "-o", tmp_path / "merged")
    foreign = shutil.copytree(run.final, tmp_path / "foreign", ignore=shutil.ignore_patterns("ballast.json", "*.yaml"))
    offloaded = ["--set", "offload.parameters=cpu", "--set", "sharding=full"]
    for path, options, ranks, device in (
        (run.final, offloaded, 3, SIMULATED["device"]),
        (tmp_path / "merged", ["--batch-size", 1], 1, DEVICE),
        (foreign, [], 2, DEVICE),
    ):
        options = ["--json", "--system", "Be brief.", "--set", "bf16=false", *options]
        assert answers(path, prompts, *options, ranks=ranks, device=device) == found


def test_a_sampled_answer_depends_on_the_seed_and_the_record_alone(tuned, tmp_path):
    def sampled(records, *options, ranks=1):
        prompts = write_lines(tmp_path / "prompts.jsonl", records)
        return answers(tuned[0].final, prompts, "--temperature", 0.9, "--top-p", 0.95, *options, ranks=ranks)

    first = sampled(QUESTIONS)
    reordered = [dict(reversed(it.items())) for it in QUESTIONS[::-2]]
    assert sampled(reordered, "--batch-size", 2, ranks=2) == first[::-2]
    assert sum(ours != theirs for ours, theirs in zip(first, sampled(QUESTIONS, "--seed", 7), strict=True)) > 8
    assert len({it["answer"] for it in sampled([QUESTIONS[0]] * 5)}) > 3, "a repeated record is sampled anew"


def test_tokens_are_drawn_with_the_probabilities_of_transformers(tmp_path):
    model = model_with_tokenizer(tmp_path / "model", "gemma2", final_logit_softcapping=1.5)
    count, temperature, top_p = 3000, 0.1, 0.8
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "ab"}] * count)
    words = ["--prompts", prompts, "--raw", "--json", "--max-tokens", 1, "--temperature", temperature, "--top-p", top_p]
    lines = ballast("generate", model, *words, "--batch-size", 1000, "--device", "cpu").stdout.split("\n")[:-1]
    drawn = Counter(json.loads(line)["ids"][0] for line in lines)
    logits = oracle.logits(oracle.load(model), [{"input_ids": json.loads(lines[0])["prompt_ids"]}])[-1:]
    chances = transformers.TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0].tolist()
    assert len(drawn) > 3 and set(drawn) == {token for token, chance in enumerate(chances) if chance > 0}
    for token, times in drawn.items():
        assert abs(times - count * chances[token]) < 4 * math.sqrt(count * chances[token])


def test_every_shape_of_record_asks_the_same_question(tuned, tmp_path):
    user = {"role": "user", "content": "Why é?"}
    records = [
        {"prompt": "Why é?", "big": [2**70]},
        {"Question": "Why é?", "answer": "Because."},
        {"prompt": [user]},
        {"prompt": json.dumps([user])},
        {"messages": [user, {"role": "assistant", "content": "Because."}]},
        {"conversations": [{"from": "human", "value": "Why é?"}]},
    ]
    found = answers(tuned[0].folder, write_lines(tmp_path / "all.jsonl", records))
    text = found[0]["answer"]
    records[1]["given_answer"] = "Because."
    assert found == [record | {"answer": text} for record in records]
    (tmp_path / "sheet.csv").write_text("prompt;note\r\nWhy é?;a\r\n", encoding="utf-8-sig")
    (tmp_path / "lines.txt").write_text("Why é?\r\n\r\n", encoding="utf-8-sig")
    for name in ("sheet.csv", "lines.txt"):
        assert [it["answer"] for it in answers(tuned[0].folder, tmp_path / name)] == [text]


def test_an_interrupted_file_of_answers_goes_on_where_it_stopped(tuned, tmp_path):
    prompts, output = write_lines(tmp_path / "prompts.jsonl", QUESTIONS * 40), tmp_path / "out/answers.jsonl"
    words = [
        "generate",
        tuned[0].final,
        "--prompts",
        prompts,
        "--temperature",
        1,
        "--max-tokens",
        24,
        "--device",
        "cpu",
    ]
    partial = tmp_path / "out/answers.jsonl.partial"
    with subprocess.Popen(command(*words, "-o", output, "--batch-size", 1)) as first:
        while first.poll() is None and not (partial.exists() and partial.stat().st_size > 500):
            time.sleep(0.002)
        first.kill()
    assert not output.exists()
    saved = partial.read_bytes()[:-3]  # as if the kill had come within a line
    partial.write_bytes(saved)
    assert "of the 440 answers are already in" in ballast(*words, "-o", output, ranks=2).stderr
    assert output.read_text() == ballast(*words).stdout and not partial.exists()
    partial.write_bytes(saved)
    assert "already in" not in ballast(*words, "-o", output, "--seed", 1).stderr


@pytest.mark.parametrize(
    ("second", "options", "message", "status"),
    [
        ({"note": "a"}, [], "prompts.jsonl, line 2: the record has no prompt, only `note`", 2),
        ({"prompt": ""}, [], "line 2: `prompt` is empty", 2),
        ({"messages": CHAT}, ["--raw"], "line 2: `messages` is a conversation, and --raw takes only text", 2),
        ({"prompt": "b"}, ["--raw", "--system", "a"], "no place for a system prompt", 2),
        ({"prompt": "b"}, ["--top-p", "1.5"], "--top-p must be a number above 0", 2),
        ({"prompt": "b"}, ["-o", "prompts.jsonl"], "that is the file of prompts", 2),
        ({"prompt": "b"}, ["-o", "folder/"], "isn't a plain file", 2),
        ({"prompt": "b"}, ["-o", "mine.partial"], "isn't a .jsonl file", 2),
        ({"prompt": "b"}, ["-o", "mine"], "mine.partial is in the way", 2),
        ({"prompt": "b"}, ["--set", "device_memory=1MiB", "--device", "simulated"], "doesn't fit here", 3),
    ],
)
def test_bad_prompts_are_refused_before_any_is_answered(tuned, tmp_path, monkeypatch, second, options, message, status):
    monkeypatch.chdir(tmp_path)
    write_lines("prompts.jsonl", [{"prompt": "a"}, second])
    write_lines("mine.partial", [{}])
    done = ballast("generate", tuned[0].folder, "--prompts", "prompts.jsonl", *options, status=status)
    assert message in done.stderr and not done.stdout

"""`ballast eval`, the test sets that training logs by name, and the model card."""

import json
import math
import shutil

import pytest
import torch
import yaml
from huggingface_hub import ModelCard

import oracle
from jobs import (
    DEVICE,
    LORA,
    QLORA,
    SIMULATED,
    Job,
    ballast,
    model_with_tokenizer,
    random_samples,
    write_lines,
    write_model,
)

SETS = {"math": random_samples(7, 5, 20), "code": random_samples(2), "prose": random_samples(9, 5, 20)}


def evaluate(path, *options, ranks=1, device=DEVICE):
    done = ballast("eval", path, "--json", "--device", device, "--set", "bf16=false", *options, ranks=ranks)
    return {it.pop("name"): it for it in json.loads(done.stdout)["sets"]}


def losses(found):
    return {name: it["loss"] for name, it in found.items()}


def assert_matches(found, model, sets):
    assert list(found) == list(sets)
    for name, samples in sets.items():
        labels = torch.tensor([label for sample in samples for label in [*sample["labels"][1:], -100]])
        right = (oracle.logits(model, samples).argmax(-1) == labels).sum().item()
        loss, tokens = oracle.loss(model, samples), (labels != -100).sum().item()
        expected = {"loss": loss, "perplexity": math.exp(loss), "token_accuracy": right / tokens, "tokens": tokens}
        assert found[name] == pytest.approx(expected | {"samples": len(samples)}, rel=1e-4)


def job_with_sets(folder, **settings):
    files = [{"path": str(write_lines(folder / f"{name}.jsonl", samples))} for name, samples in SETS.items()]
    settings = {"sample_packing": True, "max_steps": 4, "eval_steps": 2, "learning_rate": 2e-2} | settings
    return Job(folder, write_model(folder / "model"), SETS["math"] * 3, test_datasets=files, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, LORA], ids=["full", "lora"])
def test_each_set_has_the_loss_of_transformers_in_training_and_after(tmp_path, changes):
    job = job_with_sets(tmp_path, **changes)
    run, base = job.train(2), job.settings["base_model"]
    trained = oracle.load(base, run.final) if changes else oracle.load(run.final)
    found = evaluate(run.folder)
    assert_matches(found, trained, SETS)
    assert found["math"]["token_accuracy"] > 0
    assert_matches(evaluate(run.folder / "checkpoint-4", "--set", "sharding=full", ranks=3), trained, SETS)
    handed_on = shutil.copytree(run.final, tmp_path / "elsewhere/result")
    assert_matches(evaluate(handed_on, ranks=3, device=SIMULATED["device"]), trained, SETS)
    for words in ((run.folder, "--base"), (handed_on, "--base"), (job.config(),)):
        assert_matches(evaluate(*words), oracle.load(base), SETS)

    last = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert {name: last[f"eval_{name}_loss"] for name in SETS} == pytest.approx(losses(found), rel=1e-5)
    everything = [sample for samples in SETS.values() for sample in samples]
    assert last["eval_loss"] == pytest.approx(oracle.loss(trained, everything), rel=1e-4)
    assert f"(math {last['eval_math_loss']:.4f}, code " in run.log


def test_held_out_samples_and_other_files_are_read_as_in_training(tmp_path):
    talks = [
        [{"role": "user", "content": f"Say {at}."}, {"role": "assistant", "content": f"<n>{at}"}] for at in range(9)
    ]
    chats = write_lines(tmp_path / "chats.jsonl", [{"turns": turns} for turns in talks])
    data = [{"path": str(chats), "type": "chat_template", "field_messages": "turns"}]
    settings = QLORA | {"tokens": ["<n>"], "lora_modules_to_save": ["embed_tokens", "lm_head"], "peft_use_dora": True}
    job = Job(
        tmp_path, model_with_tokenizer(tmp_path / "model"), datasets=data, val_set_size=3, max_steps=2, **settings
    )
    run = job.train(eval_steps=2)
    for path in (run.folder, run.final):
        assert losses(evaluate(path)) == pytest.approx({"validation": run.evaluations[2]}, rel=1e-5)

    (tmp_path / "copy").mkdir()
    too_long = {"turns": [talks[0][0], {"role": "assistant", "content": "a" * 99}]}
    longer = write_lines(tmp_path / "copy/chats.jsonl", [*({"turns": turns} for turns in talks), too_long])
    done = ballast("eval", run.final, "--data", chats, "--data", longer)
    first, second = (line.split() for line in done.stdout.splitlines()[1:])
    assert (first[0], second[0]) == ("chats", "chats-2") and first[1:] == second[1:] and first[-1] == "9"
    assert "longer than sequence_len" in done.stderr
    assert evaluate(run.final, "--data", longer, "--set", "sequence_len=200")["chats"]["samples"] == 10
    write_lines(chats, [{"turns": turns} for turns in talks[1:]])
    assert "may have been trained on" in ballast("eval", run.folder).stderr


def test_preference_data_gives_the_loss_of_its_preferred_answers(tmp_path):
    pairs = [{"prompt": f"Say {at}:", "chosen": f" yes {at}", "rejected": " no"} for at in range(5)]
    files = [
        {"path": str(write_lines(tmp_path / f"{name}.jsonl", pairs[:count]))} for name, count in (("a", 5), ("b", 2))
    ]
    model = model_with_tokenizer(tmp_path / "model")
    run = Job(tmp_path, model, rl="dpo", datasets=files[:1], test_datasets=files, max_steps=2, eval_steps=2).train()
    last = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_loss"] == pytest.approx((5 * last["eval_a_loss"] + 2 * last["eval_b_loss"]) / 7)
    plain = "datasets=[{path: a, type: {field_instruction: prompt, field_output: chosen, format: '{instruction}'}}]"
    as_supervised = ["--set", "rl=null", "--set", plain, "--set", "test_datasets=[]", "--data", files[0]["path"]]
    asked = ballast("generate", run.folder, "--prompts", files[1]["path"], "--max-tokens", 1, "--raw", "--json").stdout
    assert len(json.loads(asked.split("\n")[0])["prompt_ids"]) == len("Say 0:")
    assert evaluate(run.folder, ranks=2)["a"] == pytest.approx(evaluate(run.folder, *as_supervised)["a"], rel=1e-5)


def test_it_says_what_is_missing(tmp_path):
    job = Job(tmp_path, write_model(tmp_path / "model"))
    assert "Name the data to evaluate on with --data" in ballast("eval", job.config(), status=2).stderr
    bad = write_lines(tmp_path / "bad.jsonl", [job.samples[0], {"text": "a"}])
    assert ballast("eval", job.config(), "--data", bad, ranks=2, status=2).stderr.count("bad.jsonl, line 2") == 1
    words = [tmp_path / "model", "--data", tmp_path / "data.jsonl"]
    assert "doesn't say what format" in ballast("eval", *words, status=2).stderr
    found = evaluate(*words, "--set", "datasets=[{path: any}]")
    assert_matches(found, oracle.load(tmp_path / "model"), {"data": job.samples})
    assert (
        "--set can't change the model"
        in ballast("eval", *words, "--set", "model_config={rms_norm_eps: 0.5}", status=2).stderr
    )
    (tmp_path / "splits").mkdir()
    for name, count in (("train", 9), ("test", 5)):
        write_lines(tmp_path / f"splits/{name}.jsonl", job.samples[:count])
    assert evaluate(job.config(), "--data", tmp_path / "splits")["splits"]["samples"] == 5


def test_a_result_has_a_card_and_the_settings_that_are_not_the_cluster_s(tmp_path):
    job = job_with_sets(tmp_path, cluster={"env": {"SITE": "private"}}, **LORA)
    job.settings["datasets"] = [{"path": str(write_lines(tmp_path / "a`<b>\n# c.jsonl", job.samples))}]
    job.train(output="out", max_steps=2)
    run = job.train(output="out")
    assert not list(run.folder.glob("previous-*")), "the card of an earlier step is no edit of the user's"
    card = ModelCard.load(run.final / "README.md")
    assert card.data.library_name == "peft" and str(tmp_path) not in card.content
    for fact in (
        "from `model`",
        "step 4 of 4",
        "`a'<b> # c.jsonl`",
        "`code.jsonl`",
        "`lora_r: 5`",
        "`eval_code_loss` was",
    ):
        assert fact in card.text
    assert f"`loss` was {run.steps[-1]['loss']:.4f} at step 4" in card.text
    assert f"`eval_loss` was {run.evaluations[4]:.4f} at step 4" in card.text
    settings = (run.final / "training.yaml").read_text()
    assert yaml.safe_load(settings)["lora_alpha"] == 12 and "private" not in settings
    again = ballast("plan", run.final / "training.yaml", "--json")
    assert json.loads(again.stdout)["ranks"]

    (run.final / "README.md").write_text("mine")
    job.train(output="out", max_steps=5)
    assert (run.folder / "previous-final-1/README.md").read_text() == "mine"

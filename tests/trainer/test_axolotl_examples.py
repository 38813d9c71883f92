"""Axolotl's examples train as they are written, on a tiny model of their family and a few model-written records."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
import trl
import yaml

import oracle
import places
from families import FAMILIES, GEMMA4
from jobs import Run, ballast, model_with_tokenizer, write_lines, write_model


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[at % 2], text), strict=True)) for at, text in enumerate(texts)]


def question(n):
    return f"What is {n} × 3?"


def right(n):
    return f"It is {3 * n}."


def wrong(n):
    return f"Ask me about {n} later."


def alpaca(n):
    return {"instruction": question(n), "input": "Use digits." if n % 2 else "", "output": right(n)}


def sharegpt(n):
    texts = [question(n), right(n), "Sure?", "Yes."][: 2 + n % 2 * 2]
    system = [{"from": "system", "value": "Be brief."}] if n % 3 == 0 else []
    return {"conversations": system + turns(*texts, keys=("from", "value"), roles=("human", "gpt"))}


def with_reasoning(n):
    asked, answer = turns(question(n), right(n))
    system = {"role": "system", "content": "Think in French.", "thinking": None}
    return {"messages": [system, asked | {"thinking": None}, answer | {"thinking": f"Trois fois {n}."}]}


def pair_of_turns(n):
    chosen, rejected = ({"role": "assistant", "content": answer(n)} for answer in (right, wrong))
    return {"conversation": turns(question(n)), "chosen": chosen, "rejected": rejected}


def pair_of_chats(n):
    return {"prompt": question(n), "chosen": turns(question(n), right(n)), "rejected": turns(question(n), wrong(n))}


def judged_answer(n):
    return {"prompt": question(n), "completion": right(n) if n % 2 else wrong(n), "label": n % 2 == 1}


# The special tokens of each markup. The first two are BOS and EOS.
MISTRAL = ["<s>", "</s>"]
CHATML = [None, "<|im_end|>", "<|im_start|>", "<|endoftext|>", "<think>", "</think>"]
LLAMA3 = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
GEMMA3_TOKENS = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"]
GEMMA4_TOKENS = ["<bos>", "<eos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
HARMONY = ["<|startoftext|>", "<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"]
COHERE = ["<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|>"]
COHERE += ["<|SYSTEM_TOKEN|>", "<|USER_TOKEN|>", "<|CHATBOT_TOKEN|>"]

# An example's model, its special tokens, and a function that writes a record in the shape of its data set.
EXAMPLES = {
    "mistral/mixtral/mixtral.yml": (FAMILIES["mixtral"], MISTRAL, alpaca),
    "qwen3.5/35b-a3b-moe-qlora.yaml": (FAMILIES["qwen3_5_moe_text"] | {"inside": "qwen3_5_moe"}, CHATML, sharegpt),
    "gemma3/gemma-3-1b-qlora.yml": (FAMILIES["gemma3_text"], GEMMA3_TOKENS, sharegpt),
    "gemma4/31b-qlora.yaml": (GEMMA4 | {"inside": "gemma4", "hidden_size_per_layer_input": 0}, GEMMA4_TOKENS, sharegpt),
    "gpt-oss/gpt-oss-20b-sft-lora-singlegpu.yaml": (FAMILIES["gpt_oss"], HARMONY, with_reasoning),
    "qwen2/dpo.yaml": ({"family": "qwen2"}, CHATML, pair_of_turns),
    "mistral/orpo/mistral-qlora-orpo.yml": ({"family": "mistral"}, MISTRAL, pair_of_chats),
    "llama-3/qlora-1b-kto.yaml": ({}, LLAMA3, judged_answer),
    "llama-3/lora-1b-deduplicate-sft.yml": ({"tie_word_embeddings": True}, LLAMA3, alpaca),
    "phi/phi-ft.yml": (FAMILIES["phi"], ["<|endoftext|>"] * 2, alpaca),
    "cohere/command-r-7b-qlora.yml": (FAMILIES["cohere2"], COHERE, sharegpt),
}
RECORDS = 20


def write_base(folder, shape, tokens):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model_with_tokenizer(folder))
    tokenizer.add_tokens([token for token in tokens if token], special_tokens=True)
    tokenizer.bos_token, tokenizer.eos_token = tokens[:2]
    if tokens is HARMONY:  # the only example that takes its template from the model
        tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/gptoss.jinja").read_text()
    tokenizer.save_pretrained(folder)
    return write_model(folder, **shape, vocab_size=len(tokenizer))


def fit(model, samples):
    """The log-probability of the good answers, less that of any bad ones."""
    batch = oracle.padded(samples)
    with torch.no_grad():
        logits = model.eval()(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.double()
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)
    return sum(loss if sample.get("rejected") else -loss for loss, sample in zip(losses.tolist(), samples, strict=True))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains_a_model_that_fits_its_data_better(tmp_path, monkeypatch, name):
    shape, tokens, record = EXAMPLES[name]
    path = places.sample(f"axolotl-tree/examples/{name}")
    example = yaml.safe_load(path.read_text())
    monkeypatch.chdir(tmp_path)
    Path("deepspeed_configs").symlink_to(places.sample("axolotl-tree/deepspeed_configs"))
    base = write_base(tmp_path / "model", shape, tokens)
    data = write_lines(tmp_path / "data.jsonl", map(record, range(RECORDS)))
    changes = [f"base_model={base}", "sequence_len=512", "max_steps=2"]
    changes += [f"datasets.{at}.path={data}" for at in range(len(example["datasets"]))]
    options = [word for change in changes for word in ("--set", change)]

    ballast("prepare", path, *options, "--export", "samples.jsonl")
    samples = [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]
    if example.get("dataset_exact_deduplication"):
        assert len(example["datasets"]) == 2 and len(samples) == RECORDS
    run = Run(tmp_path / example["output_dir"], ballast("train", path, *options))
    assert len(run.steps) == 2 and all(map(math.isfinite, run.curve))

    if example.get("adapter"):
        trained = oracle.load(base, run.final)
    else:  # whose small steps would be lost in bf16
        ballast("consolidate", run.folder, "-o", "fp32", "--dtype", "fp32")
        trained = oracle.load("fp32")
    untrained = oracle.load(base)
    if example.get("resize_token_embeddings_to_32x"):  # the new rows would take a share of the probability
        assert trained.config.vocab_size % 32 == 0
        trained.resize_token_embeddings(untrained.config.vocab_size)
    assert fit(trained, samples) > fit(untrained, samples)

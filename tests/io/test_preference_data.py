"""Preference data gets the tokens and labels that Axolotl's formats and TRL's trainers give it."""

import csv
import json
import shutil

import pytest
import transformers

import places
from jobs import Job, ballast, model_with_tokenizer, write_lines
from preferences import trl_trainer
from tokenizer_folders import write_folder

SYSTEM = "Be brief."
TALKS = [
    (["Is the sea salty?"], "Yes, it is.", "No — never."),
    (["Hi", "Hello!", "Count to 3.\nThen stop."], "1, 2, 3", "one\n\ntwo"),
]
TEMPLATES = ["meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen2.5-7B-Instruct", "google-gemma-2-2b-it", "axolotl_chatml"]


def turn(role, text):
    return {"role": role, "content": text}


def turns(texts):
    return [turn("assistant" if at % 2 else "user", text) for at, text in enumerate(texts)]


@pytest.fixture(scope="module", params=["llama-2", "smollm2"])
def model(request, tmp_path_factory):
    """One tokenizer adds a BOS. The other adds none, and its EOS is ChatML's end of a turn."""
    folder = tmp_path_factory.mktemp("model")
    if request.param == "smollm2":
        shutil.copytree(places.sample("tokenizers/smollm2"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    else:
        write_folder(folder, request.param)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50000, **shape)).save_pretrained(folder)
    return folder


def prepare(folder, model, records, dataset=None, status=0, options=(), **settings):
    path = records if not isinstance(records, list) else write_lines(folder / "records.jsonl", records)
    job = Job(folder, model, datasets=[{"path": str(path)} | (dataset or {})], **{"sequence_len": 256} | settings)
    done = ballast("prepare", job.config(), "--export", folder / "out.jsonl", *options, status=status)
    done.samples = [] if status else [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    return done


def by_trl(folder, model, rl, records, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template or tokenizer.chat_template
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    samples = []

    def add(prompt, answer, is_good):
        prompt = prompt[1:] if prompt[:2] == [tokenizer.bos_token_id] * 2 else prompt  # as Axolotl's trainer does
        samples.append(
            {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
            | ({} if is_good else {"rejected": True})
        )

    for row in trl_trainer(rl, loaded, tokenizer, records, folder, per_device_train_batch_size=2).train_dataset:
        if rl == "kto":
            add(row["prompt_ids"], row["completion_ids"], row["label"])
        for side in ("chosen", "rejected") if rl != "kto" else ():
            if rl == "dpo":
                add(row["prompt_ids"], row[f"{side}_ids"], side == "chosen")
            else:
                ids, start = row[f"{side}_input_ids"], row[f"{side}_labels"].count(-100)
                add(ids[:start], ids[start:], side == "chosen")
    return samples


# SmolLM2's tokenizer merges the blank line that ends Llama 3's prompts. A test below covers that case.
@pytest.mark.parametrize(
    ("model", "name"),
    [*(("llama-2", it) for it in TEMPLATES), *(("smollm2", it) for it in TEMPLATES[1:])],
    indirect=["model"],
)
def test_conversations_on_real_templates(tmp_path, model, name):
    template = places.sample(f"chat-templates/{name}.jinja").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def check(rl, records, same_for_trl=None, **dataset):
        ours = prepare(tmp_path, model, records, dataset, rl=rl, chat_template_jinja=template).samples
        assert ours == by_trl(tmp_path, model, rl, same_for_trl or records, template), (rl, dataset)

    def render(texts, **options):
        return tokenizer.apply_chat_template(turns(texts), chat_template=template, tokenize=False, **options)

    explicit = [
        {"prompt": turns(p), "chosen": [turn("assistant", c)], "rejected": [turn("assistant", r)]} for p, c, r in TALKS
    ]
    implicit = [{"chosen": turns([*p, c]), "rejected": turns([*p, r])} for p, c, r in TALKS]
    single = [{"prompt": it["prompt"], "completion": it["chosen"], "label": at == 0} for at, it in enumerate(explicit)]
    for rl, records in [("dpo", explicit), ("dpo", implicit), ("simpo", explicit), ("kto", single)]:
        check(rl, records)

    # Axolotl renders the texts itself, and gives TRL those.
    def as_texts(clean):
        records = []
        for prompt, *answers in TALKS:
            start = render(prompt, add_generation_prompt=True)
            chosen, rejected = (clean(render([*prompt, answer])[len(start) :]) for answer in answers)
            records.append({"prompt": start, "chosen": chosen, "rejected": rejected})
        return records

    named = [{"talk": it["prompt"], "good": it["chosen"][0], "bad": it["rejected"][0]["content"]} for it in explicit]
    fields = {"field_messages": "talk", "field_chosen": "good", "field_rejected": "bad"}
    check("dpo", named, as_texts(str.rstrip), type="chat_template.default", **fields)
    check("dpo", implicit, as_texts(str.rstrip), type="chat_template.argilla_chat")
    check("orpo", implicit, as_texts(str), type="chat_template.argilla")


@pytest.mark.parametrize("model", ["smollm2"], indirect=True)
def test_a_token_that_the_answer_changes_belongs_to_the_answer(tmp_path, model):
    """TRL joins the prompt's own tokens to the rest of the whole text's, which here gives a third line break."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chosen, _ = prepare(tmp_path, model, [{"prompt": "Say\n\n", "chosen": "yes", "rejected": "no"}], rl="dpo").samples
    whole, start = tokenizer.encode("Say\n\nyes<|im_end|>"), len(tokenizer.encode("Say"))
    assert tokenizer.encode("Say\n\n")[start] != whole[start]
    assert chosen == {"input_ids": whole, "labels": [-100] * start + whole[start:]}


@pytest.mark.parametrize(
    ("model", "markup"), [("llama-2", "chatml"), ("llama-2", "llama3"), ("smollm2", "chatml")], indirect=["model"]
)
def test_the_types_with_a_markup_of_their_own(tmp_path, model, markup):
    header, ending, gap = {
        "chatml": ("<|im_start|>{}\n", "<|im_end|>", "\n"),
        "llama3": ("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", ""),
    }[markup]
    (question,), chosen, rejected = TALKS[0]
    prompt = header.format("user") + question + ending + gap + header.format("assistant")
    with_system = header.format("system") + SYSTEM + ending + gap + prompt
    pair = {"chosen": chosen + ending, "rejected": rejected + ending}
    expected = by_trl(tmp_path, model, "dpo", [{"prompt": it} | pair for it in (prompt, with_system)])
    texts = {"chosen": chosen, "rejected": rejected}
    lists = {side: turns([question, text]) for side, text in texts.items()}
    for variant, record in {
        "default": {"instruction": question, "chosen_response": chosen, "rejected_response": rejected},
        "intel": {"question": question} | texts,
        "icr": {"input": question} | texts,
        "prompt_pairs": {"prompt": question} | texts,
        "ultra": {"prompt": question} | lists,
        "argilla_chat": lists,
    }.items():
        done = prepare(
            tmp_path, model, [record, record | {"system": SYSTEM}], {"type": f"{markup}.{variant}"}, rl="dpo"
        )
        assert done.samples == expected and "leaves out" not in done.stdout + done.stderr, variant
    for variant, record in {
        "ultra": {"prompt": question, "completion": rejected},
        "argilla": {"instruction": question, "completion": rejected},
        "argilla_chat": {"completion": lists["rejected"]},
    }.items():
        done = prepare(tmp_path, model, [record | {"label": False}], {"type": f"{markup}.{variant}"}, rl="kto")
        assert done.samples == expected[1:2], variant


def test_plain_records_and_a_format_of_the_users_own(tmp_path, model):
    records = [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green, é."}]
    for rl in ("dpo", "orpo"):
        assert prepare(tmp_path, model, records, rl=rl).samples == by_trl(tmp_path, model, rl, records)
    expected = by_trl(tmp_path, model, "dpo", records)
    joined = [{"chosen": "The sky is blue.", "rejected": "The sky is green, é."}]
    assert prepare(tmp_path, model, joined, rl="dpo").samples == expected == by_trl(tmp_path, model, "dpo", joined)
    assert prepare(tmp_path, model, records, rl="kto").samples == expected
    own = {"field_prompt": "q", "field_system": "s", "field_chosen": "a", "field_rejected": "b"}
    own |= {
        "prompt_format": "{system} {prompt} is",
        "chosen_format": " {chosen}.",
        "rejected_format": " {rejected}, é.",
    }
    assert (
        prepare(tmp_path, model, [{"s": "The", "q": "sky", "a": "blue", "b": "green"}], {"type": own}, rl="dpo").samples
        == expected
    )


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    return model_with_tokenizer(tmp_path_factory.mktemp("bytewise"))


def test_a_pair_is_kept_or_dropped_whole_and_odd_answers_are_reported(tmp_path, bytewise):
    answers = [("a", "b" * 9), ("c" * 9, "d"), ("same", "same"), ("", "e"), ("f", "g"), ("f", "g")]
    records = [{"prompt": "Q:", "chosen": chosen, "rejected": rejected, "score": 1} for chosen, rejected in answers]
    done = prepare(
        tmp_path, bytewise, records, rl="dpo", sequence_len=8, dataset_exact_deduplication=True, options=["--show", 1]
    )
    said = done.stdout + done.stderr
    for words in ("Kept 3 of 6 pairs", "Dropped 2 longer", "Dropped 1 that repeat", "answers are the same in 1 record"):
        assert words in said
    assert "An answer is empty in 1 record" in said and "leaves out the field `score`" in said
    assert "Pair 1 of 3, chosen" in said and "Pair 1 of 3, rejected" in said and said.count("Q:⟦same</s>⟧") == 2
    cut = prepare(tmp_path, bytewise, records[:2], rl="dpo", sequence_len=8, excess_length_strategy="truncate")
    assert [len(it["input_ids"]) for it in cut.samples] == [4, 8, 8, 4]


def test_a_null_prompt_and_another_order_of_keys_change_nothing(tmp_path, bytewise):
    def samples(**record):
        return prepare(tmp_path, bytewise, [record], rl="dpo", chat_template="chatml").samples

    assert samples(prompt=None, chosen="ab", rejected="ac") == samples(prompt="a", chosen="b", rejected="c")
    reordered = [dict(reversed(it.items())) for it in turns("ac")]
    assert samples(prompt="a", chosen=turns("ab"), rejected=reordered) == samples(
        chosen=turns("ab"), rejected=turns("ac")
    )


def test_a_result_stops_at_the_end_of_a_turn_that_trls_conversations_train(tmp_path, bytewise):
    path = write_lines(tmp_path / "pairs.jsonl", [{"chosen": turns("ab"), "rejected": turns("ac")}])
    job = Job(tmp_path, bytewise, datasets=[{"path": str(path), "chat_template": "chatml"}], rl="dpo", sequence_len=99)
    run = job.train(max_steps=1, special_tokens={"additional_special_tokens": ["<|im_end|>"]}, eot_tokens=["<s>"])
    assert 258 in json.loads((run.final / "generation_config.json").read_text())["eos_token_id"]
    assert "<|im_start|>" in (run.final / "chat_template.jinja").read_text() and "Correct it in eot_tokens" in run.log


def test_a_table_gives_what_json_gives(tmp_path, bytewise):
    records = [{"prompt": turns(p), "completion": [turn("assistant", c)], "label": len(p) > 1} for p, c, _ in TALKS]
    with (tmp_path / "table.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = ([json.dumps(it["prompt"]), json.dumps(it["completion"]), str(it["label"]).upper()] for it in records)
        csv.writer(file).writerows([["Prompt", "Completion", "Label"], *rows])
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    samples = [
        prepare(tmp_path, bytewise, it, rl="kto", chat_template_jinja=template).samples
        for it in (records, tmp_path / "table.csv")
    ]
    assert samples[0] == samples[1]


@pytest.mark.parametrize(
    ("rl", "kind", "record", "words"),
    [
        ("dpo", None, {"prompt": "a", "chosen": "b"}, "no `rejected`"),
        ("kto", None, {"prompt": "a", "completion": "b", "label": "maybe"}, "Make it true for a good answer"),
        ("dpo", None, {"prompt": turns(["a"]), "chosen": turns(["b"]), "rejected": turns(["c"])}, "assistant's turn"),
        ("dpo", None, {"chosen": [], "rejected": []}, "has no prompt"),
        ("orpo", "chat_template.argilla", {"chosen": turns("ab"), "rejected": turns("cd")}, "differ before their last"),
        ("dpo", "chatml.argilla_chat", {"chosen": "a", "rejected": "b"}, "isn't a list"),
        ("dpo", "chatml.ultra", {"prompt": "a", "system": "s", "chosen": [1, 2], "rejected": [1, {}]}, "no `role`"),
        ("dpo", "chat_template", {"messages": turns("ab"), "chosen": "b", "rejected": "c"}, "already ends with an"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(tmp_path, bytewise, rl, kind, record, words):
    error = prepare(tmp_path, bytewise, [record], {"type": kind}, status=2, rl=rl).stderr
    assert words in error and "records.jsonl, line 1" in error

"""Conversations become the ids that transformers gives, with labels on the answers and their end-of-turn tokens."""

import itertools
import json
import re
import shutil
import subprocess

import pytest
from transformers import AutoTokenizer

import places
from chats import CHATML, chat, read_lines, sample_template, samples_of, trained
from encoding import encode, encode_all

# For each sample template, a pattern whose group is an answer with its end-of-turn token, stated by hand.
IM = r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)"
QWEN3 = r"<\|im_start\|>assistant\n(?:<think>\n\n</think>\n\n)?(.*?<\|im_end\|>)"
LLAMA3 = r"assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)"
GEMMA = r"<start_of_turn>model\n(.*?<end_of_turn>)"
ANSWERS = {
    "HuggingFaceTB-SmolLM3-3B": r"<\|im_start\|>assistant\n(?:<think>\n\n</think>\n)?(.*?<\|im_end\|>)",
    "Qwen-Qwen2.5-7B-Instruct": IM,
    "Qwen-Qwen3-0.6B": QWEN3,
    "axolotl_alpaca": r"### Response:\n(.*?</s>)",
    "axolotl_chatml": IM,
    "axolotl_mistral_v1": r"\[/INST\] (.*?</s>)",
    "community_llama-2-chat": r"\[/INST\]\n{3} {9}(.*?</s>)",
    "google-gemma-2-2b-it": GEMMA,
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA3,
    "microsoft-Phi-3.5-mini-instruct": r"<\|assistant\|>\n(.*?<\|end\|>)",
    "mistralai-Mistral-Nemo-Instruct-2407": r"\[/(?:INST|TOOL_RESULTS)\](?!\[TOOL_RESULTS)(.*?</s>)",
    "trl_gemma3": GEMMA,
    "trl_llama3": LLAMA3,
    "trl_qwen3": QWEN3,
    "trl_qwen3_training": r"<\|im_start\|>assistant\n(.*?<\|im_end\|>\n)",
}
WRITE_TOOL_CALLS = [name for name in ANSWERS if re.search("(?i)qwen|llama-3.1|nemo", name)]


@pytest.fixture
def prepare(tmp_path, model):
    def run(records, template="", **settings):
        """The probe's outcome, with the exported `samples` if it succeeded."""
        data, export, cases = tmp_path / "data.jsonl", tmp_path / "export.jsonl", tmp_path / "cases.json"
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        case = {"data": data, "export": export, "cache": tmp_path / "cache", "model": model}
        cases.write_text(json.dumps([case | {"chat_template_jinja": template} | settings], default=str))
        printed = subprocess.run([places.probe("prepare_data"), cases], check=True, stdout=subprocess.PIPE).stdout
        [outcome] = json.loads(printed)
        return outcome if "error" in outcome else outcome | {"samples": read_lines(export)}

    return run


def check(outcome, records, tokenizer, template, answers):
    """Ids are those of transformers, and labels are on the tokens that overlap the pattern's group."""
    for sample, record in zip(samples_of(outcome), records, strict=True):
        arguments = {"conversation": record["messages"], "tools": record.get("tools"), "chat_template": template}
        assert sample["input_ids"] == tokenizer.apply_chat_template(**arguments)["input_ids"]
        text = tokenizer.apply_chat_template(**arguments, tokenize=False)
        spans = [match.span(1) for match in re.finditer(answers, text, re.DOTALL)]
        assert len(spans) == sum(message["role"] == "assistant" for message in record["messages"])
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        expected = [
            token if any(begin < span_end and end > span_begin for span_begin, span_end in spans) else -100
            for token, (begin, end) in zip(sample["input_ids"], offsets, strict=True)
        ]
        assert sample["labels"] == expected, text


AWKWARD = [
    chat("yes", "yes", "yes", "yes", "assistant", "assistant"),
    chat(" spaced \n", "\n spaced \n\n", "wide\u3000", "\u00a0wide\u3000"),
    chat("naïve 日本語?", "🙂 日本語 🙂", "Say nothing.", ""),
    chat("qzkk0z", "qzkk1z qzk0k"),
    chat("Think.", "<think>\nFirst.\n</think>\n\nOne.", "Again.", "<think>\nSecond.\n</think>\n\nTwo."),
    chat("Hello.", "Ahoy.", "A question with no answer."),
]


@pytest.mark.parametrize("name", ANSWERS)
def test_sample_templates_on_awkward_conversations(prepare, tokenizer, name):
    records = list(AWKWARD)
    if "gemma-2" not in name:  # it refuses a system message
        records += [chat("Hi.", "Ahoy.", system="Be brief. /no_think")]
        records += read_lines(places.sample("datasets/messages_gsm8k_valid.jsonl"))[:8]
    template = sample_template(name)
    check(prepare(records, template), records, tokenizer, template, ANSWERS[name])


def in_standard_form(record):
    """What a user of transformers would have to make of a sample record."""
    messages, waiting, numbers = [], [], itertools.count(1)
    for source in record["messages"]:
        message = {"content": ""} | source
        if isinstance(message["content"], list):
            parts = {kind: [] for kind in ("text", "reasoning", "tool_call")}
            for part in message["content"]:
                parts[part["type"]].append(part["value"])
            message |= {"content": "".join(parts["text"])}
            if parts["reasoning"]:
                message["reasoning_content"] = "".join(parts["reasoning"])
            if parts["tool_call"]:
                message["tool_calls"] = [
                    {"type": "function", "function": json.loads(call), "id": f"call{next(numbers):05}"}
                    for call in parts["tool_call"]
                ]
                waiting = [call["id"] for call in message["tool_calls"]]
        elif "tool_calls" in message:
            [call] = message["tool_calls"]
            function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
            message["tool_calls"] = [call | {"function": function}]
        if message["role"] == "tool":
            message["tool_call_id"] = waiting.pop(0)
        messages.append(message)
    tools = record["tools"]
    return {"messages": messages, "tools": json.loads(tools) if isinstance(tools, str) else tools}


def with_tools():
    records = read_lines(places.sample("datasets/messages_typed_parts_reasoning.jsonl"))
    stock = read_lines(places.sample("datasets/messages_toolcall_stock.jsonl"))[::10]
    return records + json.loads(json.dumps(stock).replace('"call_1"', '"call_0001"'))  # Mistral wants nine characters


@pytest.mark.parametrize("name", WRITE_TOOL_CALLS)
def test_tool_calls_typed_parts_and_reasoning(prepare, tokenizer, name):
    records = with_tools()
    if "Llama" in name:  # it refuses two calls in a turn
        records = [r for r in records if all(len(m.get("tool_calls", [])) < 2 for m in in_standard_form(r)["messages"])]
    template = sample_template(name)
    outcome = prepare(records, template, sequence_len=20000)
    check(outcome, [in_standard_form(record) for record in records], tokenizer, template, ANSWERS[name])
    assert ("leaves out some or all of the reasoning" in outcome["report"]) == (name != "trl_qwen3_training")


def test_a_tool_call_that_follows_a_result_or_quotes_the_end_of_turn(prepare, tokenizer):
    def call(text):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "say", "arguments": {"text": text}}}]}

    messages = [{"role": "user", "content": "Go."}, call("a"), {"role": "tool", "content": "Done."}, call("</s>")]
    outcome = prepare([{"messages": messages}], sample_template("mistralai-Mistral-Nemo-Instruct-2407"))
    assert trained(outcome, tokenizer) == [
        '[TOOL_CALLS][{"name": "say", "arguments": {"text": "a"}, "id": "call00001"}]</s>',
        '[TOOL_CALLS][{"name": "say", "arguments": {"text": "</s>"}, "id": "call00002"}]</s>',
    ]


def test_generation_blocks_give_the_mask_of_transformers(prepare, tokenizer):
    template = sample_template("trl_qwen3_training")
    record = chat("One?", "One.", "Two?", "<think>\nHm.\n</think>\n\nTwo.")
    [sample] = samples_of(prepare([record], template))
    expected = tokenizer.apply_chat_template(
        record["messages"], chat_template=template, return_assistant_tokens_mask=True
    )
    assert [int(label != -100) for label in sample["labels"]] == expected["assistant_masks"]


def test_pitfall_3_an_eos_that_is_also_the_pad_token_is_trained_by_position(prepare, tokenizer):
    assert tokenizer.pad_token == tokenizer.eos_token
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    assert trained(prepare([chat("Hi </s> there", "Ahoy", "Bye", "Aye")], template), tokenizer) == [
        "Ahoy</s>",
        "Aye</s>",
    ]


def test_pitfall_4_template_and_tokenizer_give_one_bos(prepare, tokenizer):
    assert tokenizer("Hi")["input_ids"][0] == tokenizer.bos_token_id
    [sample] = samples_of(prepare([chat("Hi", "Ahoy")], "{{ bos_token }}" + CHATML))
    assert sample["input_ids"][0] == tokenizer.bos_token_id
    assert sample["input_ids"].count(tokenizer.bos_token_id) == 1


def test_pitfall_5_qwen3_renders_the_last_turn_differently(prepare, tokenizer):
    template = sample_template("Qwen-Qwen3-0.6B")
    record = chat("One?", "One.", "Two?", "Two.")
    assert trained(prepare([record], template), tokenizer) == ["One.<|im_end|>", "Two.<|im_end|>"]
    for message in record["messages"][1::2]:
        message["reasoning_content"] = "Count."
    expected = ["One.<|im_end|>", "<think>\nCount.\n</think>\n\nTwo.<|im_end|>"]
    assert trained(prepare([record], template), tokenizer) == expected


def test_pitfall_6_the_same_text_in_several_turns(prepare):
    same = "<|im_start|>assistant\nyes<|im_end|>"
    shown = prepare([chat(same, same, same, same)], show=1)["shown"]
    assert shown.endswith(f"<|im_start|>user\n{same}<|im_end|>\n<|im_start|>assistant\n⟦{same}<|im_end|>⟧\n" * 2)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML.replace("in messages", "in messages[-2:]"), "message 2 (assistant), because the chat template leaves"),
        (CHATML.replace("m.content", "m.content * (2 if loop.length > 2 else 1)"), "rewrites or repeats"),
    ],
)
def test_pitfall_6_a_turn_that_cannot_be_located_names_its_record(prepare, template, cause):
    error = prepare([chat("a", "b"), chat("a", "b", "c", "d")], template)["error"]
    assert "data.jsonl, line 2: cannot locate" in error
    assert cause in error


@pytest.mark.parametrize(
    "answer", ["{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"], ids=["plain", "generation"]
)
def test_pitfall_7_an_end_of_turn_that_is_not_eos_is_trained(prepare, tokenizer, answer):
    content = "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}"
    template = CHATML.replace("{{ m.content }}", content) + "{{ eos_token }}"
    assert trained(prepare([chat("a", "b", "c", "d")], template), tokenizer) == ["b<|im_end|>", "d<|im_end|>"]


def test_pitfall_8_conversations_too_long_or_with_no_answer_are_dropped(prepare):
    useless = [chat("Hi", "Ahoy " * 50), chat("No answer"), chat()]
    outcome = prepare([*useless, chat("Hi", "Ahoy")], sequence_len=40)
    assert len(samples_of(outcome)) == 1
    assert re.search("Kept 1 of 4.*Dropped 1 longer.*Dropped 2 with no", outcome["report"], re.DOTALL)
    assert "none of the 3 samples" in prepare(useless, sequence_len=40)["error"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train_on_eos": "none"}, ["b", "d"]),
        ({"train_on_eos": "last"}, ["b", "d<|im_end|>"]),
        ({"train_on_eos": "all"}, ["<|im_end|>", "b<|im_end|>", "<|im_end|>", "d<|im_end|>"]),
        ({"roles_to_train": ["User"]}, ["a<|im_end|>", "c<|im_end|>"]),
    ],
)
def test_what_is_trained_can_be_chosen(prepare, tokenizer, settings, expected):
    assert trained(prepare([chat("a", "b", "c", "d")], **settings), tokenizer) == expected


def test_train_on_inputs_trains_every_token(prepare):
    [sample] = samples_of(prepare([chat("a", "b")], train_on_inputs=True))
    assert sample["labels"] == sample["input_ids"]


def test_other_field_and_role_names_give_the_same_sample(prepare):
    template = "{{ tools | tojson }}" + CHATML
    clean = samples_of(prepare([chat("a", "b", "c", "d") | {"tools": [{"name": "f"}]}], template))
    roles = ["human", "gpt", " USER ", "Assistant"]
    turns = [{"from": role, "value": text, "tool_calls": None} for role, text in zip(roles, "abcd", strict=True)]
    fields = {"field_messages": "turns", "message_field_role": "from", "message_field_content": "value"}
    assert samples_of(prepare([{"turns": turns, "f": '[{"name": "f"}]'}], template, field_tools="f", **fields)) == clean


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"conversations": []}, "no `messages`, only `conversations`. Set field_messages"),
        ({"messages": [{"from": "human"}]}, "message 1: there is no role's name under `role`; it has `from`"),
        ({"messages": [{"role": "user", "value": "a"}]}, "set message_field_content"),
        (chat("a", 7), "message 2: the content is of type number"),
        (chat([{"type": "image_url", "image_url": {}}], "b"), "type `image_url` isn't supported"),
        (chat("a", [{"type": "tool_call", "value": "{"}]), "not valid JSON"),
        (chat("a", [{"type": "tool_call", "value": {"name": "f"}}]), "the chat template doesn't write tool calls"),
    ],
)
def test_a_broken_conversation_is_named(prepare, record, cause):
    error = prepare([chat("a", "b"), record])["error"]
    assert "data.jsonl, line 2: " in error
    assert cause in error


PHI_TURNS = "<|user|>\na<|end|>\n<|assistant|>\nb <|end|>\n<|user|>\nc<|end|>\n"
SHAREGPT = {"type": "sharegpt", "conversation": "chatml"}


def as_sharegpt(record, names=None):
    names = names or {"user": "human", "assistant": "gpt", "system": "system"}
    return {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in record["messages"]]}


def test_sharegpt_samples_with_chatml(tmp_path, model, tokenizer):
    records = json.loads(places.sample("datasets/sharegpt_fastchat_dummy.json").read_bytes())[::10]
    records.append(json.loads(places.sample("datasets/sharegpt_axolotl_missingturns.json").read_bytes()))
    outcome = encode(tmp_path, model, records, dataset=SHAREGPT, chat_template="llama3", sequence_len=9999)
    expected = [chat(*(turn["value"] for turn in record["conversations"])) for record in records]
    check(outcome, expected, tokenizer, sample_template("axolotl_chatml"), IM)


def test_other_spellings_of_a_conversation_give_the_same_sample(tmp_path, model):
    plain, record = chat("a", "b", "c", "d"), chat("a", "b", "c", "d", system="s")
    shouted = {"user": "Human", "assistant": "GPT", "system": "SYSTEM"}
    own = {"user": "Customer", "assistant": "AGENT", "system": "system"}
    roles = {"user": ["customer"], "assistant": ["Agent"]}
    spellings = [
        (record, {"type": "chat_template"}),
        (record, SHAREGPT),
        (as_sharegpt(record, shouted), SHAREGPT),
        (as_sharegpt(record, own), SHAREGPT | {"roles": roles}),
        (as_sharegpt(record, own), SHAREGPT | {"roles": roles, "roles_to_train": ["agent"]}),
        (as_sharegpt(plain) | {"system": "s"}, {"type": "sharegpt"}),
        ({"turns": json.dumps(as_sharegpt(record)["conversations"])}, SHAREGPT | {"field_messages": "turns"}),
        (plain, {"type": "chat_template"}),
        (record, {"type": "chat_template", "drop_system_message": True}),
    ]
    outcomes = encode_all(tmp_path, [{"model": model, "records": [r], "dataset": d} for r, d in spellings])
    *with_system, without, dropped = map(samples_of, outcomes)
    assert with_system == [with_system[0]] * len(with_system)
    assert dropped == without != with_system[0]


def test_a_sharegpt_turn_of_weight_0_is_not_trained(tmp_path, model, tokenizer):
    record = as_sharegpt(chat("a", "b", "c", "d"))
    record["conversations"][1]["weight"] = 0
    assert trained(encode(tmp_path, model, [record], dataset=SHAREGPT), tokenizer) == ["d<|im_end|>"]
    case = {"model": model, "records": [record], "dataset": SHAREGPT}
    record["conversations"][1]["weight"] = 0.5
    assert "message 2: `weight` is 0.5" in encode_all(tmp_path, [case])[0]["error"]


def named(tmp_path, model, name, records):
    return encode(tmp_path, model, records, dataset={"type": "chat_template"}, chat_template=name, sequence_len=20000)


# The sample that each named template must agree with.
NAMED = {
    "alpaca": "axolotl_alpaca",
    "chatml": "axolotl_chatml",
    "gemma": "google-gemma-2-2b-it",
    "gemma3": "trl_gemma3",
    "llama3": "trl_llama3",
    "mistral_v1": "axolotl_mistral_v1",
    "mistral_v3_tekken": "mistralai-Mistral-Nemo-Instruct-2407",
    "qwen_25": "Qwen-Qwen2.5-7B-Instruct",
    "qwen3": "Qwen-Qwen3-0.6B",
}


@pytest.mark.parametrize("name", NAMED)
def test_named_templates_agree_with_the_originals(tmp_path, model, tokenizer, name):
    records = AWKWARD + ([] if name == "gemma" else [chat("a", "b", system="s"), chat("a", "b", "c", system="s")])
    standard = list(records)
    if NAMED[name] in WRITE_TOOL_CALLS:
        records, standard = records + with_tools(), standard + [in_standard_form(r) for r in with_tools()]
    original = sample_template(NAMED[name])
    outcome = named(tmp_path, model, name, records)
    check(outcome, standard, tokenizer, original, ANSWERS[NAMED[name]])
    # The result is served with it.
    for record, prompting, thinking in itertools.product(standard, [False, True], [False, True]):
        options = {"tools": record.get("tools"), "add_generation_prompt": prompting, "enable_thinking": thinking}
        ours, theirs = (
            tokenizer.apply_chat_template(record["messages"], chat_template=text, tokenize=False, **options)
            for text in (outcome["files"]["chat_template.jinja"], original)
        )
        assert ours == theirs


def cohere_turn(speaker, text):
    return f"<|START_OF_TURN_TOKEN|><|{speaker}_TOKEN|>{text}<|END_OF_TURN_TOKEN|>"


@pytest.mark.parametrize(
    ("name", "text", "answers"),
    [
        ("mistral_v2v3", "<s>[INST] a[/INST] b</s>[INST] s\n\nc[/INST]", ["b</s>"]),
        (
            "cohere",
            "<s>" + "".join(map(cohere_turn, ["SYSTEM", "USER", "CHATBOT", "USER"], "sabc")),
            ["b<|END_OF_TURN_TOKEN|>"],
        ),
        ("phi_3", "<s><|system|>\ns<|end|>\n" + PHI_TURNS + "<|assistant|>\n", ["b <|end|>"]),
        ("phi_35", "<|system|>\ns<|end|>\n" + PHI_TURNS, ["b <|end|>"]),
    ],
)
def test_named_templates_that_have_no_sample(tmp_path, model, tokenizer, name, text, answers):
    outcome = named(tmp_path, model, name, [chat("a", "b ", "c", system="s")])
    assert tokenizer.decode(outcome["samples"][0]["input_ids"]) == text
    assert [answer.lstrip() for answer in trained(outcome, tokenizer)] == answers


def test_which_template_is_trained_with_and_saved(tmp_path, model, tokenizer):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    fallback = "tokenizer_default_fallback_gemma"
    choices = [
        (model, {}, {}, None),
        (model, {"chat_template": "Gemma"}, {}, "<s><start_of_turn>"),
        (model, {"chat_template": "gemma"}, {"chat_template": "tokenizer_default"}, None),
        (model, {"chat_template": "gemma"}, {"chat_template": "alpaca"}, "<s>### Instruction"),
        (model, {"chat_template": "gemma"}, {"chat_template_jinja": "Own" + CHATML}, "Own<|im_start|>"),
        (model, {"chat_template": fallback}, {}, None),
        (bare, {"chat_template": fallback}, {}, "<s><start_of_turn>"),
    ]
    for folder, general, own, start in choices:
        outcome = encode(tmp_path, folder, [chat("a", "b")], dataset={"type": "chat_template"} | own, **general)
        text, saved = tokenizer.decode(outcome["samples"][0]["input_ids"]), outcome["files"].get("chat_template.jinja")
        assert text.startswith(start or "<|im_start|>")
        assert (saved is None) == (start is None)
        assert text == tokenizer.apply_chat_template(chat("a", "b")["messages"], chat_template=saved, tokenize=False)
    for name in ("jamba", "tokenizer_default_fallback_jamba"):
        error = encode_all(tmp_path, [{"model": model, "chat_template": name}])[0]["error"]
        assert re.search("`jamba` isn't built in.*chatml.*chat_template_jinja", error)


def test_a_misspelt_role_is_reported(prepare):
    record = chat("a", "b", "c", "d")
    record["messages"][1]["role"] = "asistant"
    assert 'Found 1 with an unknown role, such as "asistant"' in prepare([record])["report"]


def test_ids_beyond_the_model_are_refused(prepare):
    assert "the model's ids are 0 to 19" in prepare([chat("a", "b")], vocab_size=20)["error"]


def test_the_models_template_is_found_wherever_it_is_saved_and_is_in_the_cache_key(prepare, model, tokenizer, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())

    def heading(record=None):
        [sample] = samples_of(prepare([chat("a", "b") | (record or {})], model=folder))
        return tokenizer.decode(sample["input_ids"]).split("<|im_start|>")[0]

    assert "has no chat template" in prepare([chat("a", "b")], model=folder)["error"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "json" + CHATML}))
    assert heading() == "json"
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ pad_token }}" + CHATML}))
    assert heading() == "</s>"
    listed = [{"name": name, "template": name + CHATML} for name in ("tool_use", "default")]
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": listed}))
    assert (heading(), heading({"tools": [{}]})) == ("default", "tool_use")
    for text in ("file", "edited"):
        (folder / "chat_template.jinja").write_text(text + CHATML)
        assert heading() == text


def test_a_header_token_that_swallows_white_space_is_not_trained(prepare):
    folder = places.sample("tokenizers/phi-3-mini")
    phi = AutoTokenizer.from_pretrained(folder)
    record = chat("Hi", " Ahoy", "Bye", "Aye")
    outcome = prepare([record], model=folder)
    assert samples_of(outcome)[0]["input_ids"] == phi.apply_chat_template(record["messages"])["input_ids"]
    assert [text.replace(" ", "") for text in trained(outcome, phi)] == ["Ahoy<|end|>", "Aye<|end|>"]


def test_an_end_of_turn_spelt_with_ordinary_tokens_is_trained(prepare):
    folder = places.sample("tokenizers/gpt2")
    outcome = prepare([chat("Hi", "Ahoy", "Bye", "Aye")], CHATML, model=folder, show=1)
    assert re.findall("⟦(.*?)⟧", outcome["shown"])[1:] == ["Ahoy<|im_end|>", "Aye<|im_end|>"]


def test_gsm8k_rows_are_nearly_full(prepare):
    records = read_lines(places.sample("datasets/messages_gsm8k_train.jsonl"))
    settings = {"model": places.sample("tokenizers/smollm2"), "sequence_len": 2048, "sample_packing": True}
    outcome = prepare(records, CHATML, **settings)
    assert len(samples_of(outcome)) == len(records)
    assert sum(len(sample["input_ids"]) for sample in outcome["samples"]) >= 0.96 * 2048 * outcome["rows"]

"""Holds the Jinja engine to transformers' rendering."""

import json
import random
import re
import subprocess
import warnings
from datetime import UTC, datetime
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

import places

DEFAULT_NOW = datetime(2024, 7, 26)
VARIABLES = {
    "s": "Héllo wörld 😀",
    "nums": [3, 1, 2, 1],
    "words": ["b", "A", "a", "C"],
    "d": {"b": 1, "a": 3, "C": 2},
    "rows": [{"name": "y", "n": 2, "tags": ["p", "q"]}, {"name": "x", "n": 2, "tags": []}, {"name": "z", "n": 1}],
    "schema": {"items": {"type": "string"}, "update": 1},
    "odd": ["it's", 'a "b"', "'\"\\", "\0\b\t\n\f\r\x1b\x7f\x85\xa0\xad\u200b\u2028é中😀\U000e0001", 1e100, -1, None],
    "big": 2**64 - 1,
}


def run(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run(places.probe("render_template"), input=lines.encode(), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(answers) == len(requests)
    return answers


def render_all(sources):
    return run([{"variables": VARIABLES}] + [{"source": source} for source in sources])[1:]


def outcome(answer):
    """The text and its generation spans, in characters; None for an error."""
    if "error" in answer:
        assert re.match(r"chat\.jinja, line \d+: ", answer["error"])
        return None
    data = answer["text"].encode()
    return answer["text"], [tuple(len(data[:at].decode()) for at in span) for span in answer["generation"]]


def reference(source, variables):
    """The same, from transformers."""
    blocks, spans = [], []
    try:
        with warnings.catch_warnings(action="ignore"):
            template = chat_template_utils._compile_jinja_template(source)
        with template.environment.activate_tracker(blocks, spans):
            for block in template.generate(**variables):
                blocks.append(block)
    except Exception:  # a template's mistakes surface as Python's own exceptions, of every kind
        return None
    return "".join(blocks), spans


def snippets():
    """Each template of the table, and whether it is meant to fail."""
    for line in Path(__file__).with_name("jinja_snippets.txt").read_text(encoding="utf-8").split("\n"):
        if line and not line.startswith("#"):
            source = line.removeprefix("! ").translate(str.maketrans("␊␍␉", "\n\r\t"))
            yield ("{{ " + source[2:] + " }}" if source.startswith("= ") else source), line.startswith("! ")


def sample_templates():
    return {path.name: path.read_bytes().decode() for path in sorted(places.sample("chat-templates").glob("*.jinja"))}


def with_parsed_calls(record):
    """Tool calls as most templates want them: arguments as objects, identifiers of nine characters, and a reply."""
    record = json.loads(json.dumps(record))
    for message in list(record["messages"]):
        for call in message.get("tool_calls", []):
            call["id"] = "abcdefghi"
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            record["messages"].append({"role": "tool", "tool_call_id": call["id"], "content": '{"price": 1.5}'})
    record["messages"].append({"role": "assistant", "content": "<think>\nÉasy.\n</think>\n\n 1.5 € "})
    return record


def conversations():
    def records(name):
        lines = places.sample(f"datasets/{name}.jsonl").read_bytes().splitlines()
        return [json.loads(line) for line in lines[:40]]

    calls = records("messages_toolcall_stock")
    parts = records("messages_typed_parts_reasoning")
    found = records("messages_gsm8k_train") + calls + [with_parsed_calls(record) for record in calls] + parts
    found += [{"messages": record["messages"][1:]} for record in found[:40]]  # some templates refuse a system turn
    for record in parts:
        turns = [(turn["role"], turn["content"]) for turn in record["messages"]]
        renamed = [{"role": role, "content": [p | {"text": p["value"]} for p in content]} for role, content in turns]
        found.append({"messages": renamed})
    for record in json.loads(places.sample("datasets/sharegpt_fastchat_dummy.json").read_bytes())[:20]:
        roles = {"human": "user", "gpt": "assistant"}
        found.append({"messages": [{"role": roles[t["from"]], "content": t["value"]} for t in record["conversations"]]})
    found.append({"messages": []})
    shared = {"tools": None, "documents": None, "bos_token": "<s>", "eos_token": "</s>"}
    options = [{}, {"add_generation_prompt": True}, {"add_generation_prompt": True, "enable_thinking": False}]
    return [shared | {"add_generation_prompt": False} | options[at % 3] | record for at, record in enumerate(found)]


def test_real_templates_render_as_in_transformers():
    templates, cases = sample_templates(), conversations()
    assert templates
    for name, source in templates.items():
        answers = run([{"source": source}] + [{"variables": case} for case in cases])[1:]
        for case, answer in zip(cases, answers, strict=True):
            assert outcome(answer) == reference(source, case), (name, answer)
        rendered = [answer for answer in answers if "text" in answer]
        assert len(rendered) >= 60, name
        assert rendered[0]["marks_generation"] == any(answer["generation"] for answer in rendered), name


def test_the_language_is_jinjas():
    table = list(snippets())
    wrong = []
    for (source, fails), answer in zip(table, render_all([source for source, _ in table]), strict=True):
        expected = reference(source, VARIABLES)
        if outcome(answer) != expected or fails != (expected is None):
            wrong.append(f"{source!r}\n  gives    {answer.get('text', answer)!r}\n  expected {expected!r}")
    assert not wrong, "\n".join(wrong)


def test_the_time_is_fixed():
    pattern = "%d %b %Y|%B %-d|%A %H:%M:%S.%f%z|%%z|é"
    source = "{{ strftime_now('" + pattern + "') }}{{ strftime_now('') }}"
    other = datetime(2031, 2, 3, 4, 5, 6)
    answers = run([{"source": source}, {"now": int(other.replace(tzinfo=UTC).timestamp())}])
    assert [answer["text"] for answer in answers] == [DEFAULT_NOW.strftime(pattern), other.strftime(pattern)]


def test_generation_blocks_are_located_through_macros():
    macro = "{% macro m(x) %}<{% generation %}{{ x }}{% endgeneration %}>{% endmacro %}"
    (answer,) = render_all([macro + "é{{ m('a') }}{% set kept = m('bc') %}-{{ kept }}"])
    assert outcome(answer) == ("é<a>-<bc>", [(2, 3), (6, 8)])


GROW = "{% set ns = namespace(x=START) %}{% for i in range(9999) %}{% set ns.x = NEXT %}{% endfor %}{{ ns.x }}"
REPEAT = "{% set t = 'a' * 9999999 %}{% set r = range(99999) | list %}{% for i in r if WORK %}{% endfor %}"
# Work inside one operation counts too.
COSTLY = ["t.rfind('b' ~ t[:99999])", "t.strip('b' * 99999 ~ 'a')", "-1 in r", "r | sum"]
REFUSALS = [
    ("a\r\n\r\n{{ s | shout }}", "line 3: the filter 'shout'"),
    ("{% if s %}\n{{ s is loud }}{% endif %}", "line 2: the test 'loud'"),
    ("{{ nums | map('shout') | list }}", "the filter 'shout'"),
    ("{{ 1 +\n s.shout() }}", "line 2: the method 'shout'"),
    ("{{ s.swapcase() }}", "the method 'swapcase'"),
    ("{{ shout() }}", "the function 'shout'"),
    ("{% include 'other' %}", "the tag 'include'"),
    ("\n{% for x in s %}\n\n", "line 2: this block lacks its 'endfor'"),
    ("{% macro m() %}\n{{ d.z.y }}{% endmacro %}\n{{ m() }}", "line 2: 'z' is undefined"),
    ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ("{% set x %}{% generation %}a{% endgeneration %}{% endset %}{{ x ~ 'b' }}", "its place is lost"),
    ("{{ 2 ** 64 }}", "beyond 64 bits"),
    ("{{ d.items }}", "printing a function"),
    (" " * 2**20 + "x", "over 1 MiB"),
    ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "nested over 400"),
    ("{{ " + "not " * 9999 + "1 }}", "nested over 400"),
    ("{{ " + "-" * 9999 + "1 }}", "nested over 400"),
    ("{{ 1" + " + 1" * 9999 + " }}", "nested over 400"),
    ("{% set " + "(" * 9999 + "x" + ")" * 9999 + " = 1 %}", "nested over 400"),
    ("{% if 1 %}" * 9999, "nested over 400"),
    ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nested over 1000"),
    (GROW.replace("START", "[]").replace("NEXT", "[ns.x]"), "nested over 1000"),
    (GROW.replace("START", "[]").replace("NEXT", "[ns]"), "nested over 1000"),
    (GROW.replace("START", "'a'").replace("NEXT", "ns.x ~ ns.x"), "beyond 64 MiB"),
    (GROW.replace("START", "0").replace("NEXT", "'abcdefgh' * 999999"), "over 256 MiB"),
    ("{{ 'a' * 10 ** 15 }}", "beyond 64 MiB"),
    ("{{ nums | tojson(indent=10 ** 15) }}", "beyond 64 MiB"),
    ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "over 50000000 steps"),
    *((REPEAT.replace("WORK", work), "over 50000000 steps") for work in COSTLY),
    ("{% for i in range(99) %}{{ 'a' * 999999 }}{% endfor %}", "beyond 64 MiB"),
]


def test_refusals_name_the_cause_and_the_line():
    for (source, message), answer in zip(REFUSALS, render_all([source for source, _ in REFUSALS]), strict=True):
        assert message in answer.get("error", ""), (source[:80], answer)


def test_a_long_conversation_is_within_the_limits():
    messages = [{"role": ("user", "assistant")[at % 2], "content": "é word" * 200} for at in range(4000)]
    source = (
        "{% set ns = namespace(text='', seen=[]) %}{% for m in messages %}{% set ns.seen = ns.seen + [m] %}"
        "{% set ns.text = ns.text + m.role + m.content | trim %}{% endfor %}{{ ns.text }}{{ ns.seen | length }}"
    )
    (answer,) = run([{"source": source, "variables": {"messages": messages}}])
    assert answer["text"] == "".join(message["role"] + message["content"] for message in messages) + "4000"


ATOMS = [*VARIABLES.keys() - {"big"}, "nil", "none", "true", "0", "1", "2", "-1", "2.5", "''", "'a'", "'l'", "' é\\n'"]
FORMS = (
    "@ + @; @ - @; @ * @; @ / @; @ // @; @ ~ @; @ == @; @ < @; @ in @; @ and @; @ or @; not @; @ if @ else @; [@, @]; "
    "{'k': @}; @[@]; s[@:@]; nums[@::@]; @.name; @.get(@); @.split(@); @.strip(@); @.find(@); @.startswith(@); "
    "@ | length; @ | list; @ | first; @ | last; @ | trim; @ | string; @ | tojson; @ | tojson(indent=@); @ | join(@); "
    "@ | int; @ | float; @ | sort; @ | max; @ | sum; @ | title; @ | upper; @ | default(@, @); @ | replace(@, @); "
    "@ | select | list; @ | map(attribute=@) | list; @ | items | list; @ | unique | list; @ | reverse | list; "
    "@ | dictsort; @ is iterable; @ is sequence; @ is number"
)


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(sorted(ATOMS))
    return re.sub("@", lambda _: f"({random_expression(rng, depth - 1)})", rng.choice(FORMS.split("; ")))


def test_random_expressions_agree_with_jinja():
    rng = random.Random(1)
    sources = ["{{ " + random_expression(rng, rng.choice([1, 2, 3])) + " }}" for _ in range(3000)]
    pairs = zip(sources, render_all(sources), strict=True)
    wrong = [(s, answer, expected) for s, answer in pairs if outcome(answer) != (expected := reference(s, VARIABLES))]
    assert not wrong, "\n".join(map(str, wrong))


def mutated(rng, source, vocabulary):
    pieces = re.findall(r"\w+|\W", source)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces) + 1)
        if at < len(pieces) and pieces[at].isalnum():
            pieces[at] = rng.choice([word for word in rng.sample(vocabulary, 30) if word.isalnum()] or [""])
        else:
            pieces[at : at + rng.randint(0, 2)] = rng.choices(vocabulary, k=rng.randint(0, 2))
    return "".join(pieces)


@pytest.mark.parametrize("real", [False, True])
def test_mutated_templates_never_crash_or_hang(real):
    rng = random.Random(2)
    seeds = list(sample_templates().values()) if real else [source for source, _ in snippets()]
    vocabulary = [*sorted(set(re.findall(r"\w+|\W", "".join(seeds)))), str(2**63 - 1), str(2**31)]
    variables = conversations()[80] if real else VARIABLES
    sources = [mutated(rng, rng.choice(seeds), vocabulary) for _ in range(1500 if real else 10000)]
    answers = run([{"variables": variables}] + [{"source": source} for source in sources])[1:]
    refused = sum(outcome(answer) is None for answer in answers)
    assert 0.05 < refused / len(answers) < 0.95

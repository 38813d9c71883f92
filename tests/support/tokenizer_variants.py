"""Builds tokenizer.json for each model family's pipeline, on the vocabularies of the samples."""

import functools
import json

import places

MARK = "\u2581"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3_WORDS = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def sample(name):
    return json.loads(places.sample(f"tokenizers/{name}/tokenizer.json").read_text())


@functools.cache
def small(name, merges=2500):
    """A sample cut to its first merges, so that it loads quickly."""
    model = sample(name)["model"]
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    dropped = {"".join(pair) for pair in pairs} - {"".join(pair) for pair in pairs[:merges]}
    kept = [token for token in model["vocab"] if token not in dropped]
    vocab = {token: index for index, token in enumerate(kept)}
    pairs = [pair for pair in pairs[:merges] if all(half in vocab for half in pair)]
    return sample(name) | {"model": model | {"vocab": vocab, "merges": pairs}, "added_tokens": [], "truncation": None}


def added(content, *flags):
    return {"content": content} | {f: f in flags for f in ["single_word", "lstrip", "rstrip", "normalized", "special"]}


def variant(base, tokens=(), model=None, **stages):
    result = base | stages | {"model": base["model"] | (model or {})}
    ids = dict(result["model"]["vocab"])
    return result | {"added_tokens": [token | {"id": ids.setdefault(token["content"], len(ids))} for token in tokens]}


def step(kind, **settings):
    return {"type": kind} | settings


def byte_level(prefix=False, regex=False):
    return step("ByteLevel", add_prefix_space=prefix, trim_offsets=False, use_regex=regex)


def split(regex, behavior="Isolated", invert=False):
    return step("Split", pattern={"Regex": regex}, behavior=behavior, invert=invert)


def then_bytes(first, prefix=False):
    return step("Sequence", pretokenizers=[first, byte_level(prefix)])


def template(before, after=()):
    single = [{"SpecialToken": {"id": str(id_), "type_id": 0}} for id_ in [*before, *after]]
    single.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    special = {str(id_): {"id": str(id_), "ids": [id_], "tokens": [str(id_)]} for id_ in [*before, *after]}
    return step("TemplateProcessing", single=single, pair=single, special_tokens=special)


PLAIN = [added("<s>", "special"), added("</s>", "special"), added("<|im_end|>", "special"), added("<think>")]
AWKWARD = [
    *[added("<l>", "lstrip"), added("<r>", "rstrip", "special"), added("<b>", "lstrip", "rstrip", "normalized")],
    *[added("ing", "single_word"), added("the", "single_word", "normalized"), added("<l>x"), added("\n\n")],
    *[added("<s>", "special", "normalized"), added("caf\u00e9 e\u0301", "normalized"), added("\u4e2d")],
]
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


def bytes_variant(tokens=PLAIN, **changes):
    return lambda: variant(small("gpt2"), tokens, **changes)


def fallback_variant(tokens=PLAIN, **changes):
    return lambda: variant(small("phi-3-mini"), tokens, **changes)


def metaspace_variant(**settings):
    metaspace = step("Metaspace", replacement=MARK, **settings)
    return fallback_variant(PLAIN[1:] + AWKWARD, normalizer=None, pre_tokenizer=metaspace, decoder=metaspace)


def llama3():
    # Without their merges, some words can be reached only through ignore_merges.
    model = {"ignore_merges": True, "merges": small("gpt2")["model"]["merges"][::2]}
    post_processor = step("Sequence", processors=[byte_level(), template([7])])
    words = then_bytes(split(LLAMA3_WORDS))
    return variant(small("gpt2"), PLAIN, model, pre_tokenizer=words, post_processor=post_processor)


VARIANTS = {
    "llama-2": fallback_variant(post_processor=template([1])),
    "llama-2-awkward-tokens": fallback_variant(AWKWARD, post_processor=template([1], [2, 2])),
    "llama-3": llama3,
    "yi": fallback_variant(normalizer=step("Replace", pattern={"String": " "}, content=MARK)),
    "mistral": fallback_variant(
        normalizer=None, pre_tokenizer=step("Metaspace", replacement=MARK, prepend_scheme="first", split=False)
    ),
    "mistral-nemo": bytes_variant(pre_tokenizer=then_bytes(split(NEMO_WORDS)), model={"ignore_merges": True}),
    "qwen": bytes_variant(normalizer=step("NFC"), pre_tokenizer=then_bytes(split(QWEN_WORDS))),
    "awkward-tokens": bytes_variant(AWKWARD, normalizer=step("NFC")),
    "prefix-space": bytes_variant(pre_tokenizer=byte_level(prefix=True, regex=True)),
    "digit-runs": bytes_variant(pre_tokenizer=then_bytes(step("Digits", individual_digits=False), prefix=True)),
    "unknown-fused": fallback_variant(model={"byte_fallback": False}),
    "unknown-apart": fallback_variant(model={"byte_fallback": False, "fuse_unk": False}, decoder=None),
    "metaspace-old": metaspace_variant(add_prefix_space=True),
    **{f"metaspace-{s}": metaspace_variant(prepend_scheme=s, split=True) for s in ["always", "first", "never"]},
    **{form: bytes_variant(normalizer=step(form)) for form in ["NFD", "NFKC", "NFKD"]},
    **{
        f"split-{behavior}-{invert}": bytes_variant(pre_tokenizer=then_bytes(split(r"[\se]|\d+", behavior, invert)))
        for behavior in BEHAVIORS
        for invert in [False, True]
    },
}

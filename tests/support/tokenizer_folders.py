"""Builds model folders that hold a tokenizer, as each family ships it."""

import functools
import io
import json

import sentencepiece

import places
from tokenizer_variants import VARIANTS, added, small


@functools.cache
def sentencepiece_model(**changes):
    """A small tokenizer.model, trained with Llama's settings."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"} | changes
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=places.ROOT / "configs" / "demo" / "chat.jsonl",
        model_writer=model,
        vocab_size=700,
        hard_vocab_limit=False,
        remove_extra_whitespaces=False,
        split_digits=True,
        control_symbols=["[INST]", "[control_1]"],
        user_defined_symbols=["<think>"],
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    return model.getvalue()


LISTED = {"added_tokens_decoder": lambda tokens: {str(t["id"]): {k: t[k] for k in t if k != "id"} for t in tokens}}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "additional_special_tokens": ["<think>"]}
OLDER_FILES = {
    "special_tokens_map.json": {
        "pad_token": {"content": "<pad>", "lstrip": True},
        "additional_special_tokens": ["<x>"],
    },
    "added_tokens.json": {"<y>": 9000},
}
YI_PIECES = functools.partial(sentencepiece_model, bos_piece="<|startoftext|>", eos_piece="<|endoftext|>")
YI = LLAMA | {"bos_token": "<|startoftext|>", "eos_token": "<|endoftext|>", "legacy": True, "add_bos_token": False}
RENAMED = {"added_tokens_decoder": {"4": added("[/INST]", "special")}, "add_bos_token": True, "add_eos_token": True}
MERGES = {
    "vocab.json": lambda: small("gpt2")["model"]["vocab"],
    "merges.txt": lambda: "\r\n".join(["#version: 0.2", *map(" ".join, small("gpt2")["model"]["merges"]), ""]).encode(),
}
# The variant of tokenizer.json, config.json's model_type, tokenizer_config.json and any other files.
FOLDERS = {
    "no-settings": ("llama-2", "llama", None, {}),
    "llama-2": ("llama-2", "llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}),
    "llama-2-legacy": ("llama-2-awkward-tokens", "llama", LLAMA | LISTED | {"legacy": True}, {}),
    "llama-2-older-files": ("llama-2", "llama", {"tokenizer_class": "LlamaTokenizerFast"}, OLDER_FILES),
    "yi": ("yi", "llama", LLAMA | LISTED | {"add_prefix_space": False, "pad_token": "<pad>"}, {}),
    "llama-3": ("llama-3", "llama", LISTED | {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<x>"}, {}),
    "mistral": ("llama-2", "mistral", LLAMA | LISTED | {"legacy": False}, {}),
    "phi-3": ("llama-2-awkward-tokens", "phi3", LLAMA | {"image_token": "<x>", "pad_token": "<y>"}, {}),
    "gemma-2": ("llama-2", "gemma2", LISTED | {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}, {}),
    "gemma-3": ("yi", "gemma3", {"tokenizer_class": "GemmaTokenizerFast", "bos_token": "<s>"}, {}),
    "olmo-2": ("llama-3", "olmo2", LISTED | {"tokenizer_class": "GPT2Tokenizer"}, {}),
    "ministral-3": ("mistral-nemo", "mistral3", LLAMA | LISTED, {}),
    "smollm2": ("digit-runs", "llama", LISTED | {"tokenizer_class": "GPT2Tokenizer"}, {}),
    "qwen2": ("qwen", "qwen2", QWEN | LISTED | {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}, {}),
    "qwen3": ("awkward-tokens", "qwen3", QWEN | LISTED | {"pad_token": "<r>"}, {}),
    "qwen3-next": ("llama-3", "qwen3_next", LISTED, {}),
    "qwen3.5": ("awkward-tokens", "qwen3_5", QWEN | LISTED | {"tokenizer_class": "Qwen3_5Tokenizer"}, {}),
    "qwen3.5-moe": ("llama-3", "qwen3_5_moe", LISTED, {}),
    "qwen3.5-as-released": ("llama-3", "qwen3_5", QWEN | LISTED, {}),
    "mixtral": ("llama-2", "mixtral", LLAMA | LISTED | {"legacy": True}, {}),
    "granite-moe": ("llama-3", "granitemoe", LISTED | {"tokenizer_class": "GPT2Tokenizer"}, {}),
    "gpt-oss": ("mistral-nemo", "gpt_oss", LISTED | {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "gemma-4": ("yi", "gemma4", {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": ["<x>"]}, {}),
    "gemma-4-unnamed": ("llama-2", "gemma4", LISTED, {}),
    "phi-2": ("llama-3", "phi", LISTED | {"tokenizer_class": "CodeGenTokenizer"}, {}),
    "command-r": ("llama-3", "cohere2", LISTED | {"tokenizer_class": "CohereTokenizer", "unk_token": None}, {}),
    "command-r-unnamed": ("awkward-tokens", "cohere2", LISTED | {"add_prefix_space": True}, {}),
    "seed-oss": ("qwen", "seed_oss", LISTED | {"eos_token": "</s>"}, {}),
    "gpt-j": ("qwen", "gptj", {"add_prefix_space": True, "extra_special_tokens": {"a_token": "<x>"}}, {}),
    "gpt-neox": ("llama-3", "gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer", "added_tokens_decoder": {}}, {}),
    "llama-2-pieces": (None, "llama", LLAMA | {"add_bos_token": True}, {"tokenizer.model": sentencepiece_model}),
    "llama-2-pieces-older": (None, "llama", LLAMA, OLDER_FILES | {"tokenizer.model": sentencepiece_model}),
    "yi-pieces": (None, "llama", YI | {"additional_special_tokens": ["<x>"]}, {"tokenizer.model": YI_PIECES}),
    "mistral-pieces": (None, "mistral", LLAMA | RENAMED, {"tokenizer.model": sentencepiece_model}),
    "only-pieces": (None, "llama", None, {"tokenizer.model": YI_PIECES}),
    "gpt-j-merges": (None, "gptj", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}, MERGES),
    "phi-merges": (None, "phi", {"tokenizer_class": "CodeGenTokenizer", "add_bos_token": True}, MERGES),
    "qwen2-merges": (None, "qwen2", QWEN, MERGES),
}


def write_folder(folder, name):
    kind, model_type, settings, others = FOLDERS[name]
    files = others | {"config.json": {"model_type": model_type}}
    if kind is not None:
        files["tokenizer.json"] = VARIANTS[kind]()
    if settings is not None:
        files["tokenizer_config.json"] = {
            key: value(files["tokenizer.json"]["added_tokens"]) if callable(value) else value
            for key, value in settings.items()
        }
    folder.mkdir(exist_ok=True)
    for file, value in files.items():
        content = value() if callable(value) else value
        (folder / file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder

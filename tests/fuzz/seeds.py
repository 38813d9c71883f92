"""seeds.py FOLDER: writes the first inputs of each fuzz target to FOLDER/TARGET."""

import io
import json
import sys
import zipfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from sentencepiece import sentencepiece_model_pb2


def template_seeds():
    for line in (Path(__file__).parents[1] / "io" / "jinja_snippets.txt").read_text(encoding="utf-8").split("\n"):
        if line and not line.startswith("#"):
            source = line.removeprefix("! ").translate(str.maketrans("␊␍␉", "\n\r\t"))
            yield ("{{ " + source[2:] + " }}" if source.startswith("= ") else source).encode()
    yield b"{% for m in messages %}{{ m.role }}{% generation %}{{ m.content | trim }}{% endgeneration %}{% endfor %}"


def tokenizer_seeds():
    def step(kind, **settings):
        return {"type": kind} | settings

    def added(index, content, *flags):
        names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
        return {"id": index, "content": content} | {name: name in flags for name in names}

    words = ["<unk>", "a", "b", "ab", "▁", "▁a", "Ġ", "Ġa", "<0xC3>", "<0xA9>", "1"]
    model = step("BPE", vocab={word: index for index, word in enumerate(words)}, merges=["a b", "▁ a", "Ġ a"])
    fallback = model | {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    tokens = [added(11, "<s>", "special", "lstrip"), added(12, "e\u0301 ", "normalized", "rstrip", "single_word")]
    byte_level = step("ByteLevel", add_prefix_space=True, use_regex=True)
    metaspace = step("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    replace = step("Replace", pattern={"String": " "}, content="▁")
    single = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    decoders = [replace, step("ByteFallback"), step("Fuse"), step("Strip", content=" ", start=1, stop=1)]
    pipelines = [
        {"model": model, "normalizer": step("NFC"), "pre_tokenizer": byte_level, "decoder": byte_level},
        {"model": fallback, "normalizer": step("NFKD"), "pre_tokenizer": metaspace, "decoder": metaspace},
        {"model": model | {"ignore_merges": True}, "pre_tokenizer": step("Digits", individual_digits=True)},
        {
            "model": fallback,
            "normalizer": step("Sequence", normalizers=[step("Prepend", prepend="▁"), replace]),
            "post_processor": step("TemplateProcessing", single=single, special_tokens={"<s>": {"ids": [11]}}),
            "decoder": step("Sequence", decoders=decoders),
        },
    ]
    for behavior in ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]:
        split = step("Split", pattern={"Regex": r"\p{N}{1,3}|\s+(?!\S)|b*"}, behavior=behavior, invert=False)
        pipelines.append({"model": fallback, "pre_tokenizer": split})
    for pipeline in pipelines:
        for whole in [pipeline, pipeline | {"added_tokens": tokens}]:
            description = json.dumps(whole, ensure_ascii=False, separators=(",", ":"))
            yield f"{description}\0 ab  <s>a é e\u0301  한ﬁ😀 11 a's\r\n".encode()


def sentencepiece_seeds():
    model = sentencepiece_model_pb2.ModelProto()
    kind = model.SentencePiece
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    pieces = [("<unk>", kind.UNKNOWN), ("<s>", kind.CONTROL), ("</s>", kind.CONTROL), ("<u>", kind.USER_DEFINED)]
    pieces += [(piece, kind.NORMAL) for piece in ["a", "b", "ab", "▁", "▁a", "▁ab"]]
    for bytes_too in ([], [(f"<0x{byte:02X}>", kind.BYTE) for byte in range(256)]):
        del model.pieces[:]
        for piece, piece_kind in pieces + bytes_too:
            model.pieces.add(piece=piece, type=piece_kind)
        yield model.SerializeToString()


def safetensors_seeds():
    yield safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.ones(0).half()}, {"format": "pt"})
    yield safetensors.torch.save({"mask": torch.ones(3).bool(), "one": torch.tensor(1).bfloat16()})
    yield b'{"weight_map": {"a": "one.safetensors", "b": "sub/two.safetensors"}}'


def pickle_seeds():
    matrix = torch.ones(3, 4)
    views = {"a": matrix, "b": matrix.T, "c": matrix[1:, :2], "d": torch.nn.Parameter(matrix[0]), "e": 1.5}
    for tensors in [torch.nn.BatchNorm1d(2).state_dict(), views]:
        for as_zip, protocol in [(False, 2), (False, 4), (True, 4), (True, 2)]:
            saved = io.BytesIO()
            torch.save(tensors, saved, pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
            yield saved.getvalue()
        wide = io.BytesIO()
        with mock.patch("zipfile.ZIP64_LIMIT", 0), zipfile.ZipFile(saved) as old, zipfile.ZipFile(wide, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        yield wide.getvalue()


def lists_seeds():
    yield from [b"hnodeA,nodeB[001,003],b04-[09-10]", b"hr[1-2]n[1-2]-ib", b"c2(x3),1", b"t1-02:03:04", b"t90"]


if __name__ == "__main__":
    for seeds in [template_seeds, tokenizer_seeds, sentencepiece_seeds, safetensors_seeds, pickle_seeds, lists_seeds]:
        folder = Path(sys.argv[1]) / seeds.__name__.removesuffix("_seeds")
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds()):
            (folder / f"seed-{index}").write_bytes(seed)

"""Holds the reader of pytorch_model.bin to the files that torch.save writes."""

import io
import json
import os
import random
import struct
import subprocess
import zipfile
from unittest import mock

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPTJConfig, GPTNeoXConfig, LlamaConfig

import places

NAME = "pytorch_model.bin"
SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def run(folder):
    command = [places.probe("copy_weights"), folder, folder / "copy", "fp32", str(10**9)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def read(folder):
    """The weights as fp32, their fingerprint, and a line for each other tensor."""
    done = run(folder)
    assert done.returncode == 0, done.stderr
    fingerprint, *others = done.stdout.splitlines()
    return load_file(folder / "copy" / "model.safetensors"), fingerprint, others


def refusal(folder):
    done = run(folder)
    assert done.returncode == 2, done.stderr
    assert str(folder / NAME) in done.stderr
    return done.stderr


def assert_same(found, expected):
    torch.testing.assert_close(found, {name: tensor.float() for name, tensor in expected.items()}, rtol=0, atol=0)


def save(value, folder, layout="zip", protocol=2):
    torch.save(value, folder / NAME, pickle_protocol=protocol, _use_new_zipfile_serialization=layout != "legacy")
    if layout == "zip64":
        with mock.patch("zipfile.ZIP64_LIMIT", 0):
            repack(folder)


def repack(folder, compression=zipfile.ZIP_STORED, changes=None):
    with (
        zipfile.ZipFile(io.BytesIO((folder / NAME).read_bytes())) as old,
        zipfile.ZipFile(folder / NAME, "w", compression) as new,
    ):
        new.comment = b"repacked"
        entries = {name.split("/", 1)[1]: old.read(name) for name in old.namelist()} | (changes or {})
        for name, contents in entries.items():
            if contents is not None:
                new.writestr(f"another name/{name}", contents)


@pytest.mark.parametrize("shard_size", ["1GB", "5KB"])
@pytest.mark.parametrize(
    "config",
    [
        GPTJConfig(**SIZES, rotary_dim=4),
        GPTNeoXConfig(**SIZES, intermediate_size=24),
        LlamaConfig(**SIZES, intermediate_size=24, tie_word_embeddings=True),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_reads_as_in_transformers_and_has_one_fingerprint(tmp_path, config, shard_size):
    model = AutoModelForCausalLM.from_config(config).half()
    model.save_pretrained(tmp_path / "safe", save_original_format=False)
    config.save_pretrained(tmp_path)
    save_torch_state_dict(model.state_dict(), tmp_path, safe_serialization=False, max_shard_size=shard_size)
    assert (tmp_path / f"{NAME}.index.json").exists() == (shard_size == "5KB")
    weights, fingerprint, others = read(tmp_path)
    assert_same(weights, AutoModelForCausalLM.from_pretrained(tmp_path).state_dict())
    assert (fingerprint, others) == read(tmp_path / "safe")[1:]


def random_view(rng, base):
    view = base.T if rng.random() < 0.5 else base
    rows, columns = (slice(*sorted(rng.choices(range(extent + 1), k=2))) for extent in view.shape)
    views = [view, view[rows], view[:, columns], view[rows, columns], view[-1], view[-1, -1], view[None, :, None]]
    return rng.choice([*views, base[::2], base[0].expand(3, -1), base.view(-1)[rows.start :], torch.nn.Parameter(view)])


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("layout", ["zip", "zip64", "legacy"])
def test_random_views_of_shared_storages(tmp_path, layout, protocol):
    rng = random.Random(f"{layout}{protocol}")
    torch.manual_seed(protocol)
    types = [torch.float32, torch.bfloat16, torch.float16]
    bases = [torch.randn(rng.randint(1, 70), rng.randint(1, 70)).to(rng.choice(types)) for _ in range(60)]
    tensors = {f"é.{index}": random_view(rng, rng.choice(bases)) for index in range(400)}
    save(tensors | {"step": 2**70, "note": "plain", "rate": -0.5, "nothing": None}, tmp_path, layout, protocol)
    assert_same(read(tmp_path)[0], tensors)


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_buffers_and_transposed_matrices_have_the_fingerprint_of_their_safetensors(tmp_path, layout):
    weights = {"large": torch.randn(1031, 1101).T, "odd": torch.randn(33, 35).half().T, "scalar": torch.tensor(-1e9)}
    mask = torch.ones(1, 1, 40, 40).tril()
    tensors = weights | {"bool": mask.bool(), "bytes": mask.byte(), "count": torch.tensor(3)}
    save(tensors, tmp_path, layout)
    found, fingerprint, others = read(tmp_path)
    assert_same(found, weights)
    described = [("[1, 1, 40, 40]", "bool", "BOOL"), ("[1, 1, 40, 40]", "bytes", "U8"), ("[]", "count", "I64")]
    for line, (shape, name, stored) in zip(others, described, strict=True):
        assert line.startswith(f"{shape} {tmp_path / NAME}: the tensor {name} is stored as {stored}.")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert read(tmp_path)[1] == fingerprint


@pytest.mark.parametrize("file", ["model.safetensors", "shard.safetensors"])
def test_safetensors_win(tmp_path, file):
    save({"a": torch.zeros(2)}, tmp_path)
    save_file({"a": torch.ones(2)}, tmp_path / file)
    if file == "shard.safetensors":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))
    assert_same(read(tmp_path)[0], {"a": torch.ones(2)})


def test_an_archive_past_4_gib(tmp_path):
    last = torch.randn(5)
    with torch.serialization.skip_data():  # leaves holes where the numbers go
        torch.save({"filler": torch.empty(2**32 + 1, dtype=torch.uint8), "last": last}, tmp_path / NAME)
    with zipfile.ZipFile(tmp_path / NAME) as archive, (tmp_path / NAME).open("r+b") as file:
        file.seek(archive.getinfo("pytorch_model/data/1").header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        file.write(last.numpy().tobytes())
    found, _, others = read(tmp_path)
    (tmp_path / NAME).unlink()
    assert_same(found, {"last": last})
    assert others[0].startswith("[4294967297]")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_code_is_refused_by_name_and_not_run(tmp_path, layout, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"a": torch.ones(1), "b": MakesFolder()}, tmp_path, layout, protocol)
    assert '"posix.mkdir"' in refusal(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        ({"a": torch.ones(2, 2).to_sparse()}, "_rebuild_sparse_tensor"),
        ({"a": torch.ones(2, device="meta")}, "_rebuild_meta_tensor_no_storage"),
        ({"a": torch.ones(2).to(torch.float8_e4m3fn)}, "_rebuild_tensor_v3"),
        ({"a": torch.ones(2, 3, 4).permute(2, 0, 1)}, '"a" is not contiguous'),
        ({"a": torch.ones(4, 4)[:, ::2]}, '"a" is not contiguous'),
        ({"a": torch.ones(2)._neg_view()}, '"a" is a negated'),
        ({"epoch": 1, "state_dict": {"a": torch.ones(1)}}, '"state_dict" is not a tensor'),
        ({1: torch.ones(1)}, "isn't a name"),
        ([torch.ones(1)], "no dictionary"),
        ({}, "no tensors"),
    ],
)
def test_what_is_not_plain_weights_is_refused(tmp_path, value, message):
    save(value, tmp_path)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"changes": {"byteorder": b"big"}}, "big-endian"),
        ({"changes": {"data.pkl": None}}, "without a data.pkl"),
        ({"changes": {"data/0": None}}, 'data/0" is missing'),
        ({"changes": {"data/0": bytes(4)}}, "doesn't have the size"),
    ],
)
def test_a_changed_archive_is_refused(tmp_path, arguments, message):
    save({"a": torch.ones(2)}, tmp_path)
    repack(tmp_path, **arguments)
    assert message in refusal(tmp_path)

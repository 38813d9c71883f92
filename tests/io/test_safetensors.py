"""Holds the number conversions to PyTorch, and the weight files to safetensors and transformers."""

import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import places

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def copy_weights(source, destination, type_name, max_file_bytes=10**9):
    subprocess.run([places.probe("copy_weights"), source, destination, type_name, str(max_file_bytes)], check=True)


@pytest.mark.parametrize("type_name", TYPES)
def test_conversions_give_the_bits_that_pytorch_gives(tmp_path, type_name):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    # Every sign, exponent and leading mantissa, with the last bits at and around each tie.
    singles = (torch.arange(-(2**19), 2**19)[:, None] * 2**12 + torch.tensor([0, 1, 2**12 - 1])).to(torch.int32)
    tensors = {
        "fp32": singles.view(torch.float32),
        "bf16": halves.clone().view(torch.bfloat16),
        "fp16": halves.clone().view(torch.float16),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    copy_weights(tmp_path, tmp_path / "copy", type_name)
    with safe_open(tmp_path / "copy" / "model.safetensors", "pt") as copy:
        assert copy.metadata() == {"format": "pt"}
        for name, tensor in tensors.items():
            found, expected = copy.get_tensor(name), tensor.to(TYPES[type_name])
            assert torch.equal(found.isnan(), expected.isnan())
            numbers = ~expected.isnan()
            assert torch.equal(found[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))


@pytest.mark.parametrize("max_file_bytes", [1000, 10**9])
def test_transformers_loads_a_copy_of_its_sharded_model(tmp_path, max_file_bytes):
    config = LlamaConfig(
        vocab_size=37, hidden_size=12, intermediate_size=19, num_hidden_layers=2, num_attention_heads=2
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "original", max_shard_size="3KB")
    assert (tmp_path / "original" / "model.safetensors.index.json").exists()
    copy_weights(tmp_path / "original", tmp_path / "copy", "bf16", max_file_bytes)
    assert (tmp_path / "copy" / "model.safetensors.index.json").exists() == (max_file_bytes == 1000)
    config.save_pretrained(tmp_path / "copy")
    loaded = LlamaForCausalLM.from_pretrained(tmp_path / "copy", dtype=torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)

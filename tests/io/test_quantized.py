"""Holds the compact number formats to bitsandbytes, and int8 to its definition in PyTorch."""

import subprocess

import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb

import nf4
import places

SHAPES = [(1, 1), (1, 63), (2, 32), (5, 13), (37, 51), (128, 128), (5, 3277), (131, 382), (1536, 576)]


@pytest.fixture
def default_path():
    with nf4.default_kernel():
        yield


def round_trips(folder, format_name, tensors):
    paths = [folder / str(index) for index in range(len(tensors))]
    for path, tensor in zip(paths, tensors, strict=True):
        tensor.float().numpy().tofile(path)
    subprocess.run([places.probe("quantize"), format_name, *paths], check=True)
    return [torch.from_numpy(np.fromfile(f"{path}.out", np.float32)) for path in paths]


def weights(dtype=torch.float32):
    """Normal weights of awkward sizes; and the same with outliers, groups of zeros and a group of subnormals."""
    torch.manual_seed(0)
    plain = [torch.randn(shape) * 0.02 for shape in SHAPES]
    rough = [tensor.clone() for tensor in plain]
    for tensor in rough:
        flat = tensor.view(-1)
        flat[5::1009] *= 300
        flat[64:192] = 0
        flat[320:384] *= 1e-38
    return [tensor.to(dtype) for tensor in [*plain, *rough, torch.zeros(3, 50), torch.full((3, 64), -0.5)]]


def assert_same_bits(found, expected):
    assert torch.equal(found.flatten().view(torch.int32), expected.flatten().view(torch.int32))


def test_the_dynamic_levels_are_those_of_bitsandbytes(tmp_path):
    subprocess.run([places.probe("quantize"), "levels", tmp_path / "levels"], check=True)
    found = torch.from_numpy(np.fromfile(tmp_path / "levels", np.float32))
    assert_same_bits(found, torch.cat([bnb.create_dynamic_map(signed=True), bnb.create_dynamic_map(signed=False)]))


@pytest.mark.usefixtures("default_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_gives_the_bits_that_bitsandbytes_gives(tmp_path, dtype):
    tensors = weights(dtype)
    for tensor, found in zip(tensors, round_trips(tmp_path, "nf4", tensors), strict=True):
        assert_same_bits(found, nf4.round_trip(tensor)[0])


def test_nf4_differs_from_the_cpu_kernel_only_around_the_level_that_it_overwrites(tmp_path):
    tensors = weights()
    for tensor, found in zip(tensors, round_trips(tmp_path, "nf4", tensors), strict=True):
        expected, magnitude_codes = nf4.round_trip(tensor)
        assert_same_bits(found[magnitude_codes > 1], expected[magnitude_codes > 1])


def test_nf4_chooses_as_bitsandbytes_does_at_and_beside_each_tie(tmp_path):
    levels = bnb.get_4bit_type("nf4", device="cpu")
    middles = ((levels[1:] + levels[:-1]) / 2).view(torch.int32)
    around = (middles[:, None] + torch.arange(-31, 32, dtype=torch.int32)).view(torch.float32)
    groups = torch.cat([around, torch.ones(15, 1)], dim=1)
    codes, state = bnb.quantize_4bit(groups, blocksize=64, compress_statistics=True, quant_type="nf4")
    assert_same_bits(round_trips(tmp_path, "nf4", [groups])[0], bnb.dequantize_4bit(codes, state))


def test_int8_rounds_to_the_nearest_of_127_steps_in_each_group(tmp_path):
    tensors = [*weights(), torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -126.5])]
    for tensor, found in zip(tensors, round_trips(tmp_path, "int8", tensors), strict=True):
        groups = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % 64)).view(-1, 64)
        scales = (groups.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        assert_same_bits(found, ((groups / scales).round().to(torch.int8) * scales).flatten()[: tensor.numel()])


@pytest.mark.usefixtures("default_path")
@pytest.mark.parametrize("moment", ["first", "second"])
def test_moments_get_the_levels_that_bitsandbytes_chooses(tmp_path, moment):
    torch.manual_seed(0)
    levels = bnb.create_dynamic_map(signed=moment == "first")
    values = torch.randn(50_001) * 10 ** (-9 * torch.rand(50_001))
    values[256:600] = 0
    values = values if moment == "first" else values.abs()
    codes, state = bnb.quantize_blockwise(values, code=levels, blocksize=256)
    if moment == "second":
        rescued = (codes == 0) & (values > 0)
        assert rescued.any()
        codes[rescued] = 1
    assert torch.equal(round_trips(tmp_path, moment, [values])[0], bnb.dequantize_blockwise(codes, state))


def test_a_second_moment_above_zero_stays_above_zero(tmp_path):
    tensors = [torch.tensor([largest, 1e-45, 0]) for largest in [1e-45, 1e-40, 1e-38, 1, 3e38]]
    for found in round_trips(tmp_path, "second", tensors):
        assert found.isfinite().all()
        assert (found > 0).tolist() == [True, True, False]


@pytest.mark.parametrize("format_name", ["nf4", "int8", "first", "second"])
def test_a_number_that_is_not_finite_is_not_hidden(tmp_path, format_name):
    tensors = [torch.ones(300).index_fill(0, torch.tensor(70), value) for value in [torch.nan, torch.inf, -torch.inf]]
    for found in round_trips(tmp_path, format_name, tensors):
        assert not found[70].isfinite()

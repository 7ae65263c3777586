"""The CPU's integer matmuls and FP8 layers, against the values that the `gguf` package and torch give."""

import math
from dataclasses import replace

import gguf
import pytest
import torch

from headrace.engine.checkpoints.gguf.tensor_types import INTEGER_FORMATS
from headrace.kernels import conversions
from headrace.kernels.integer_weights import EIGHT_BITS, FOUR_BITS, GROUP
from headrace.kernels.interface import Count, Routes
from headrace.kernels.layer_weights import ByteWeight, Mxfp4Weight, Weight
from headrace.kernels.reference import dequantize, widen_mxfp4
from support import kernel_cases as cases
from support.gguf_files import random_layer

every_type = pytest.mark.parametrize("kind", INTEGER_FORMATS)


def rounded(x):
    """As the kernels round their inputs."""
    groups = x.unflatten(1, (-1, GROUP))
    units = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / units).nan_to_num().round() * units).flatten(1)


def multiply(kernels, x, matrix, outputs, activation=None):
    out = cases.blank(kernels, len(x), outputs)
    if activation:
        kernels.gated_linear(Count(len(x)), x, matrix, activation, out)
    else:
        kernels.linear(Count(len(x)), x, matrix, out)
    assert out[len(x) :].isnan().all()
    return out[: len(x)]


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-4)


@every_type
def test_a_type_has_the_values_that_the_gguf_package_gives_and_about_its_size(cpu, kind):
    weight, values = random_layer(kind, 64, 512)
    torch.testing.assert_close(weight.widened(), values, atol=1e-7, rtol=1e-6)
    size, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert cpu.pack_integers([weight]).weights.nbytes < 1.2 * values.numel() / size * num_bytes


@every_type
def test_a_row_is_right_and_has_the_same_bits_among_any_rows_and_threads(cpu, one_thread, kind):
    (weight, values), bias = random_layer(kind, 141, 768), cases.noise(141)
    weight, x = replace(weight, bias=bias), rounded(cases.noise(131, 768) * cases.noise(768, seed=1).exp() / 4)
    matrix = cpu.pack_integers([weight])
    together = multiply(cpu, x, matrix, 141)
    assert_close(together, x @ values.T + bias)
    for count in (1, 2, 7, 65):
        assert torch.equal(multiply(one_thread, x[-count:], matrix, 141), together[-count:])


@every_type
def test_the_largest_codes_and_inputs_do_not_overflow(cpu, kind):
    weight, _ = random_layer(kind, 16, 256)
    codes = torch.arange(16, dtype=torch.uint8) if weight.format.table else torch.full((16,), 2**weight.format.bits - 1)
    weight = replace(weight, codes=codes.to(torch.uint8)[:, None].repeat(1, 256))
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    assert_close(multiply(cpu, x, cpu.pack_integers([weight]), 16), x @ weight.widened().T)


@every_type
def test_a_table_gives_its_rows(cpu, kind):
    weight, values = random_layer(kind, 75, 512)
    ids, out = [74, 0, 33, 75, -1, 9], cases.blank(cpu, 6, 512)
    cpu.embed(Count(6), cases.ints(cpu, ids), cpu.pack_integers([weight]), 3.0, out)
    torch.testing.assert_close(out[[0, 1, 2, 5]], 3 * values[[74, 0, 33, 9]], atol=1e-6, rtol=1e-5)
    assert out[[3, 4, 6, 7]].isnan().all()


def test_inputs_are_rounded_to_the_nearest_of_255_steps_in_each_group(cpu):
    identity = conversions.round_to_integers(Weight(127 * torch.eye(96)), EIGHT_BITS)
    x = cases.noise(9, 96) * torch.tensor([1e-12, 0, 1e12]).repeat_interleave(GROUP)
    ours = multiply(cpu, x, cpu.pack_integers([identity]), 96) / 127
    for group in (slice(0, 32), slice(32, 64), slice(64, 96)):
        scale = x[:, group].abs().max().item()
        torch.testing.assert_close(ours[:, group], rounded(x)[:, group], atol=1e-4 * scale, rtol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(cpu, value):
    matrix, x = cpu.pack_integers([random_layer("Q4_K", 20, 256)[0]]), cases.noise(3, 256)
    before = multiply(cpu, x, matrix, 20)
    x[1, 77] = value
    after = multiply(cpu, x, matrix, 20)
    assert not after[1].isfinite().any()
    assert torch.equal(after[::2], before[::2])


def test_a_gated_layer_and_layers_of_different_types_side_by_side(cpu):
    x = rounded(cases.noise(5, 256))
    layers = [random_layer(kind, 37, 256, seed) for seed, kind in enumerate(["Q4_K", "Q4_K", "Q6_K", "Q8_0"])]
    weights, products = [weight for weight, _ in layers], [x @ values.T for _, values in layers]
    matrices = [cpu.pack_integers([weight]) for weight in weights]
    matrices[1] = cpu.pack(Weight(layers[1][1]))
    assert_close(multiply(cpu, x, cpu.side_by_side(matrices), 148), torch.cat(products, dim=1))
    gated = multiply(cpu, x, cpu.pack_integers(weights[:2]), 37, "silu")
    assert_close(gated, torch.nn.functional.silu(products[0]) * products[1])
    with pytest.raises(ValueError, match="same shape, format and column order"):
        cpu.pack_integers(weights[1:3])


def test_an_experts_rows_are_those_of_its_layers_alone(cpu):
    ups = [[random_layer("Q4_K", 64, 256, 2 * seed + half)[0] for half in range(2)] for seed in range(5)]
    downs = [[replace(random_layer("Q5_0", 256, 64, seed)[0], bias=cases.noise(256, seed=seed))] for seed in range(5)]
    x, out = cases.noise(150, 256), cases.blank(cpu, 150, 256)
    chosen = torch.tensor([1] * 140 + [4, 0, 4, 1, 0, 4, 4, 3, 0, 0], dtype=torch.int32)
    stacks = cpu.pack_integer_experts(ups, 5), cpu.pack_integer_experts(downs, 5)
    cpu.run_experts(Count(150), x, Routes(chosen[:, None], torch.ones(150, 1)), 0, *stacks, "silu", out)
    for expert in (0, 1, 3, 4):
        channels = multiply(cpu, x[chosen == expert], cpu.pack_integers(ups[expert]), 64, "silu")
        assert torch.equal(out[:150][chosen == expert], multiply(cpu, channels, cpu.pack_integers(downs[expert]), 256))


@pytest.mark.parametrize(("kind", "format"), [("Q8_0", EIGHT_BITS), ("Q4_0", FOUR_BITS)])
def test_rounding_at_load_loses_no_more_than_llama_cpps(kind, format):
    weight, kind = cases.random_weight(40, 256, torch.float32), gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.matrix.numpy(), kind), kind))
    ours = conversions.round_to_integers(weight, format).widened()
    assert 0 < (ours - weight.matrix).norm() <= 1.001 * (theirs - weight.matrix).norm()


def test_a_width_that_is_no_multiple_of_a_group_is_padded(cpu):
    weight, x = conversions.round_to_integers(cases.random_weight(9, 40), EIGHT_BITS), cases.noise(3, 40)
    expected = rounded(torch.nn.functional.pad(x, (0, 24)))[:, :40] @ weight.widened().T
    assert_close(multiply(cpu, x, cpu.pack_integers([weight]), 9), expected)


@pytest.mark.parametrize("group_size", [32, 96, 512])
def test_an_int4_layer_keeps_its_values_as_integers(cpu, group_size):
    stored, x = cases.random_int4(21, 1536, group_size), rounded(cases.noise(3, 1536))
    weight = conversions.as_integers(stored)
    torch.testing.assert_close(weight.widened(), dequantize(stored), atol=0, rtol=0)
    assert_close(multiply(cpu, x, cpu.pack_integers([weight]), 21), x @ dequantize(stored).T)


@every_type
def test_a_back_end_without_integer_matmuls_gets_the_same_values(reference, kind):
    weight, values = random_layer(kind, 12, 256)
    (converted,) = conversions.for_float_matmuls([weight], torch.float32)
    assert isinstance(converted, Weight) == weight.format.has_floors
    torch.testing.assert_close(cases.run_linear(reference, torch.eye(256), converted), values.T, atol=1e-7, rtol=1e-6)


def test_mxfp4_experts_go_both_ways():
    weight, values = random_layer("MXFP4", 12, 64)
    (converted,) = conversions.expert_for_float_matmuls([weight], torch.float32)
    assert isinstance(converted, Mxfp4Weight) and torch.equal(widen_mxfp4(converted), values)
    assert torch.equal(conversions.as_integers(converted).widened(), values)


@pytest.mark.parametrize("group_size", [4, 128, 896])
def test_fp8_layers_are_exact_and_have_the_same_bits_among_any_rows(cpu, group_size):
    finite = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    codes = finite[torch.randint(254, (45, 896), generator=torch.Generator().manual_seed(0))].view(torch.float8_e4m3fn)
    scales = cases.noise(45, 896 // group_size).abs() / 3000
    values = codes.float() * scales.repeat_interleave(group_size, dim=1)
    matrix, x = cpu.pack(ByteWeight(codes, scales, group_size)), cases.noise(30, 896)
    assert matrix.weights.nbytes <= 64 * 896 * (1 + 4 / group_size)
    together = multiply(cpu, x, matrix, 45)
    assert torch.equal(together, multiply(cpu, x, cpu.pack(Weight(values)), 45))
    for count in (1, 3, 5):
        assert torch.equal(multiply(cpu, x[:count], matrix, 45), together[:count])

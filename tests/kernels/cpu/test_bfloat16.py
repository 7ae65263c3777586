"""Bfloat16 matmuls: each emulated multiplier, and whichever this processor has."""

import math
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.bfloat16_matmuls import Multiplier
from headrace.kernels.cpu import CpuKernels, multipliers, target
from headrace.kernels.cpu.multipliers import EMULATION_VARIABLE, usable_multipliers
from headrace.kernels.interface import Count, Routes
from headrace.kernels.layer_weights import Weight
from support import kernel_cases as cases
from support.bfloat16_oracle import documented_sums
from support.kernel_cases import noise, random_weight, same_bits

EMULATED = [Multiplier("avx512", is_emulated=True), Multiplier("amx", is_emulated=True)]
pytestmark = pytest.mark.usefixtures("reference")


@pytest.fixture(scope="module", params=dict.fromkeys([*EMULATED, *usable_multipliers()]), ids=str)
def kernels(request):
    with closing(CpuKernels(threads=3, multipliers=(request.param,))) as opened:
        yield opened


def multiplied(kernels, x, matrix, activation=None):
    out, rows, x = cases.blank(kernels, len(x), matrix.outputs), Count(len(x)), cases.buffer_of(kernels, x)
    if activation:
        kernels.gated_linear(rows, x, matrix, activation, out)
    else:
        kernels.linear(rows, x, matrix, out)
    return cases.live_rows(out)


def rounded(weight):
    return Weight(weight.matrix.bfloat16(), weight.bias)


# The deepest is multiplied in pieces, several panels at a time.
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (45, 70), (96, 64), (150, 3111)])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_a_layer_rounds_its_weights_and_inputs_and_nothing_else(kernels, reference, outputs, inputs, stored):
    x, weight = noise(35, inputs), random_weight(outputs, inputs, stored, bias=True)
    ours = multiplied(kernels, x, kernels.pack_bfloat16([weight]))
    assert_close(ours, cases.run_linear(reference, x.bfloat16().float(), rounded(weight)), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("activation", ["silu", "clamped_silu"])
def test_a_gated_layer_matches_the_reference(kernels, reference, activation):
    x, halves = noise(20, 70), [random_weight(45, 70, bias=seed == 1, seed=seed) for seed in (1, 2)]
    theirs = cases.run_gated(reference, x.bfloat16().float(), *halves, activation)
    assert_close(multiplied(kernels, x, kernels.pack_bfloat16(halves), activation), theirs, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("inputs", [70, 1600])
def test_a_row_has_the_same_bits_among_any_rows(kernels, inputs):
    x, matrix = noise(300, inputs), kernels.pack_bfloat16([random_weight(77, inputs)])
    x[::7] = math.nan
    whole, is_sound = multiplied(kernels, x, matrix), ~x[:, 0].isnan()
    assert torch.equal(whole.isfinite().all(1), is_sound) and whole[~is_sound].isnan().all()
    for count in [*range(35), 47, 48, 49, 128, 129, 145]:
        rows = slice(count, 2 * count)
        assert same_bits(multiplied(kernels, x[rows], matrix)[is_sound[rows]], whole[rows][is_sound[rows]]), count


def test_inputs_round_to_the_nearest_and_to_even_in_a_tie(kernels):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, -1 - 2**-8, 3.4e38, -math.inf, 1e-39]
    least_nan = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)  # a carry would hide either
    x = torch.cat([torch.tensor(ties), least_nan])[:, None]
    ours = multiplied(kernels, x, kernels.pack_bfloat16([Weight(torch.ones(1, 1))]))[:, 0]
    assert ours[:-2].tolist() == [1, 1 + 2**-6, 1 + 2**-7, -1, math.inf, -math.inf, 0] and ours[-2:].isnan().all()


@pytest.mark.parametrize("multiplier", EMULATED, ids=str)
@pytest.mark.parametrize("size", [1, 2**-61], ids=["usual", "with subnormal sums"])
def test_an_emulation_has_the_bits_that_the_manual_gives(multiplier, size):
    # Whole numbers, so that no product is too small for float32 to hold exactly.
    x, matrix = ((noise(n, 100, seed=n) * 64).round() * 2.0 ** -(torch.arange(100) % 7 + 6) * size for n in (19, 40))
    with closing(CpuKernels(threads=1, multipliers=(multiplier,))) as kernels:
        ours = multiplied(kernels, x, kernels.pack_bfloat16([Weight(matrix)]))
    assert torch.equal(ours, documented_sums(multiplier.instructions, x, matrix))
    other = "amx" if multiplier.instructions == "avx512" else "avx512"
    assert not torch.equal(ours, documented_sums(other, x, matrix))


def test_each_expert_is_a_layer_of_its_own_rows(kernels):
    ups = [[random_weight(70, 45, bias=i == 1, seed=2 * i + side) for side in range(2)] for i in range(4)]
    downs = [[random_weight(45, 70, bias=i == 3, seed=50 + i)] for i in range(4)]
    chosen = torch.tensor([0] * 2 + [1] * 140 + [3] * 18)[torch.randperm(160, generator=torch.manual_seed(0))]
    x, out = noise(160, 45), cases.blank(kernels, 160, 45)
    matrices = (kernels.pack_bfloat16_experts(layer, 4) for layer in (ups, downs))
    kernels.run_experts(Count(160), x, Routes(chosen[:, None].int(), torch.ones(160, 1)), 0, *matrices, "silu", out)
    for expert in (0, 1, 3):
        channels = multiplied(kernels, x[chosen == expert], kernels.pack_bfloat16(ups[expert]), "silu")
        alone = multiplied(kernels, channels, kernels.pack_bfloat16(downs[expert]))
        assert torch.equal(cases.live_rows(out)[chosen == expert], alone)


def test_wrong_shapes_are_refused(kernels):
    with pytest.raises(ValueError, match="one shape"):
        kernels.pack_bfloat16([random_weight(8, 30), random_weight(8, 32)])
    with pytest.raises(ValueError, match="x must be"):
        multiplied(kernels, noise(2, 32), kernels.pack_bfloat16([random_weight(8, 30)]))


@pytest.mark.parametrize(
    ("has_dots", "has_amx", "is_allowed", "expected"),
    [
        (False, False, True, []),
        (True, False, True, ["avx512"]),
        (True, True, True, ["amx", "avx512"]),
        (True, True, False, ["avx512"]),
    ],
)
def test_multipliers_follow_the_features_and_the_systems_leave(monkeypatch, has_dots, has_amx, is_allowed, expected):
    monkeypatch.delenv(EMULATION_VARIABLE, raising=False)
    monkeypatch.setattr(target, "HAS_BFLOAT16_DOTS", has_dots)
    monkeypatch.setattr(target, "HAS_AMX", has_amx)
    monkeypatch.setattr(multipliers, "_ask_for_amx", lambda: is_allowed)
    assert usable_multipliers() == tuple(map(Multiplier, expected))

"""int8 layers, and the screen that uses one to find the largest logit."""

import math
from contextlib import closing

import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.cpu import CpuKernels
from headrace.kernels.interface import Count
from headrace.kernels.layer_weights import Int8Weight, Weight
from support import kernel_cases as cases
from support.kernel_cases import noise, random_weight, same_bits

VOCABULARY, WIDTH = 3001, 70


@pytest.fixture(scope="module")
def cpu():
    with closing(CpuKernels(threads=3)) as kernels:
        yield kernels


def widened(weight):
    return Weight(weight.codes * weight.scales[:, None], weight.bias)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (200, 1801), (70, 4096)])
def test_a_layer_matches_its_widened_weights_and_ignores_its_company(cpu, outputs, inputs):
    x = noise(200, inputs)
    gate, up = (Int8Weight.of(random_weight(outputs, inputs, bias=True, seed=seed)) for seed in (1, 2))
    plain, gated = cases.run_linear(cpu, x, gate), cases.run_gated(cpu, x, gate, up, "silu")
    assert_close(plain, cases.run_linear(cpu, x, widened(gate)), atol=2e-3, rtol=0)
    assert_close(gated, cases.run_gated(cpu, x, widened(gate), widened(up), "silu"), atol=5e-3, rtol=0)
    for count in [*range(1, 15), 33, 97]:
        rows = slice(count, 2 * count)
        assert same_bits(cases.run_linear(cpu, x[rows], gate), plain[rows])
        assert same_bits(cases.run_gated(cpu, x[rows], gate, up, "silu"), gated[rows])


def test_the_largest_sum_does_not_overflow(cpu):
    weight = Int8Weight.of(Weight(torch.ones(1, 30000)))
    x = torch.tensor([[3.0], [-3.0], [0.0]]).expand(3, 30000)
    assert_close(cases.run_linear(cpu, x, weight), x.sum(dim=1, keepdim=True), atol=0, rtol=2e-3)


def test_an_input_that_is_not_finite_spoils_only_its_row(cpu):
    x = noise(3, 40)
    x[0, 33], x[2, 1] = math.nan, math.inf
    finite = cases.run_linear(cpu, x, Int8Weight.of(random_weight(5, 40))).isfinite()
    assert finite.sum(dim=1).tolist() == [0, 5, 0]


def exact_and_screened(cpu, weight, x, **settings):
    sampling = cases.sampling_batch(len(x), len(weight.matrix), **settings)
    exact, screened = (torch.empty(len(x), len(weight.matrix)) for _ in range(2))
    matrix = cpu.pack(weight)
    cpu.linear(Count(len(x)), x, matrix, exact)
    cpu.screened_logits(sampling, x, matrix, cpu.pack_screen(weight), screened)
    assert cases.run_sample(cpu, sampling, screened.clone()) == cases.run_sample(cpu, sampling, exact.clone())
    return exact, screened


@pytest.mark.parametrize("rows", [1, 5, 100])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_screen_chooses_the_exact_token_among_near_ties(cpu, rows, is_masked):
    family = noise(8, WIDTH).repeat(VOCABULARY // 8 + 1, 1)[:VOCABULARY]
    weight = Weight(family + 1e-4 * noise(VOCABULARY, WIDTH, seed=1) * (torch.arange(VOCABULARY) % 3)[:, None])
    allowed = noise(rows, VOCABULARY, seed=2) > 2 if is_masked else None
    exact_and_screened(cpu, weight, noise(rows, WIDTH, seed=3), temperature=0, allowed=allowed)


def test_the_bound_holds_for_the_worst_input_and_most_logits_stay_estimates(cpu):
    weight = random_weight(VOCABULARY, WIDTH)
    x = (weight.matrix.float() - widened(Int8Weight.of(weight)).matrix)[-9:].contiguous()  # along the rounding errors
    exact, screened = exact_and_screened(cpu, weight, x, temperature=0)
    used = (exact - screened).abs() / (x.norm(dim=1, keepdim=True) * cpu.pack_screen(weight).errors)
    assert 0.8 < used.max() < 1
    assert (exact != screened).float().mean() > 0.5


@pytest.mark.parametrize("factor", [0, 1e-30, 1e30, math.inf, math.nan])
def test_an_extreme_input_is_computed_exactly(cpu, factor):
    x = factor * noise(2, WIDTH)
    assert_close(*exact_and_screened(cpu, random_weight(VOCABULARY, WIDTH), x, temperature=0), equal_nan=True)


@pytest.mark.parametrize("name", ["temperature", "history_lens", "bias_lens", "num_top"])
def test_one_row_that_needs_more_than_the_largest_logit_makes_all_exact(cpu, name):
    settings = {"temperature": 0, name: torch.tensor([-1 if name == "num_top" else 0, 1])}
    assert same_bits(*exact_and_screened(cpu, random_weight(VOCABULARY, WIDTH), noise(2, WIDTH), **settings))


def test_weights_that_are_not_finite_get_no_screen(cpu):
    assert cpu.pack_screen(Weight(torch.tensor([[1.0, math.nan], [1.0, 1.0]]))) is None

"""The Triton kernels that only some families call: layer norms, GELU, soft caps, gates and norms of parts."""

import pytest
import torch

from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import Count, Norm
from headrace.kernels.reference import ReferenceKernels
from headrace.kernels.selftest import PartsShape, ProductShape, Shapes
from headrace.kernels.selftest.run import CHECKS
from headrace.kernels.selftest.trial import Trial
from support import kernel_cases as cases
from support.triton_compile import CARDS, compile_for_cards
from support.triton_interpreter import DEVICE, DTYPES


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["add_norm", "gelu", "soft_cap"])
def test_they_match_the_reference(name, dtype):
    kernels = TritonKernels(DEVICE, dtype)
    trial = Trial(kernels, kernels)
    CHECKS[name](trial, Shapes(768, 1031, (), (), layer_norms=True, gelu_width=1100, logit_cap=30))
    assert trial.variance == ""


@pytest.mark.parametrize("dtype", [pytest.param(DTYPES[0], marks=pytest.mark.full), DTYPES[1]], ids=str)
@pytest.mark.parametrize("name", ["norm_parts", "multiply_add"])
def test_those_that_take_some_columns_of_a_buffer_match_the_reference(name, dtype):
    kernels = TritonKernels(DEVICE, dtype)
    trial = Trial(kernels, kernels)
    parts = (PartsShape(3, 24), PartsShape(11, 100), PartsShape(1, 1100))
    gated = (ProductShape(24, curve) for curve in ("linear", "silu", "gelu_tanh"))
    products = (ProductShape(24), ProductShape(1100, "sigmoid", is_gate_narrow=True, adds=True), *gated)
    CHECKS[name](trial, Shapes(768, 1031, (), (), parts=parts, products=products))
    assert trial.variance == ""


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_clamped_activation_matches_the_reference_on_both_sides_of_its_limits(dtype):
    x, gate, up = 6 * cases.noise(5, 40), *(cases.random_weight(24, 40, bias=True, seed=seed) for seed in (1, 2))
    backends = TritonKernels(DEVICE, dtype), ReferenceKernels(DEVICE, dtype)
    ours, theirs = (cases.run_gated(kernels, x, gate, up, "clamped_silu") for kernels in backends)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=max(1e-4, 2 * torch.finfo(dtype).eps))


def launch_at_real_sizes():
    kernels, rows = TritonKernels("meta", torch.float16), Count(8)
    hidden, wide = (torch.empty(8, width, dtype=torch.float16, device="meta") for width in (768, 3072))
    gains = torch.empty(768, device="meta")
    kernels.add_norm(rows, hidden, hidden, Norm(gains, gains, 1e-5), hidden)
    kernels.gelu(rows, wide)
    kernels.soft_cap(rows, torch.empty(8, 256_000, device="meta"), 30.0)
    kernels.add_norm(rows, None, hidden, Norm(gains, None, 1e-6), hidden)


@pytest.mark.full
def test_they_compile_for_every_card():
    for kernels in compile_for_cards(launch_at_real_sizes, CARDS).values():
        assert [kernel.name for kernel in kernels] == ["add_and_norm", "curve", "curve", "add_and_norm"]
        assert not any(kernel.spilled_bytes for kernel in kernels)

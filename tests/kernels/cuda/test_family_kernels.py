"""The Triton kernels that only some families call: GPT-2's layer norm and GELU, and Gemma 2's soft cap."""

import pytest
import torch

from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import Count, Norm
from headrace.kernels.selftest import Shapes
from headrace.kernels.selftest.run import CHECKS
from headrace.kernels.selftest.trial import Trial
from support.triton_compile import CARDS, compile_for_cards
from support.triton_interpreter import DEVICE, DTYPES


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["add_norm", "gelu", "soft_cap"])
def test_they_match_the_reference(name, dtype):
    kernels = TritonKernels(DEVICE, dtype)
    trial = Trial(kernels, kernels)
    CHECKS[name](trial, Shapes(768, 1031, (), (), layer_norms=True, gelu_width=1100, logit_cap=30))
    assert trial.variance == ""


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

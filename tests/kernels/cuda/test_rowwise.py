import pytest
import torch

from headrace.kernels.cuda import TritonKernels
from headrace.kernels.interface import Count, Norm
from headrace.kernels.reference import ReferenceKernels
from support.kernel_cases import blank, buffer_of, ints, live_rows, noise, random_int4, random_weight, same_bits
from support.triton_interpreter import DEVICE, DTYPES

WIDTHS = [1, 24, 1024, 1031, 3072]


@pytest.fixture(params=DTYPES, ids=str)
def kernels(request):
    return TritonKernels(DEVICE, request.param)


def run_norm(kernels, residual, delta, target="own"):
    """The residual and the result. `target` names the buffer that takes the result."""
    rows, width = residual.shape
    buffers = {"own": blank(kernels, rows, width), "residual": buffer_of(kernels, residual)}
    buffers["delta"] = None if delta is None else buffer_of(kernels, delta)
    weight = (1 + noise(width, seed=5) / 4).to(kernels.device)
    kernels.add_norm(Count(rows), buffers["delta"], buffers["residual"], Norm(weight, None, 1e-2), buffers[target])
    return live_rows(buffers["residual"]), live_rows(buffers[target])


@pytest.mark.parametrize("width", WIDTHS)
def test_embedding_and_gathering_match_the_reference(kernels, width):
    def run(kernels):
        embedded, gathered = blank(kernels, 4, width), blank(kernels, 3, width)
        table = kernels.pack(random_weight(11, width))
        kernels.embed(Count(4), ints(kernels, [10, 0, 3, 10, 2**30]), table, 55.5, embedded)
        kernels.gather(Count(3), ints(kernels, [2, 2, 1, 2**30]), embedded, gathered)
        return torch.cat([live_rows(embedded), live_rows(gathered)])

    assert same_bits(run(kernels), run(ReferenceKernels(dtype=kernels.dtype)))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("added", "target"), [(False, "own"), (True, "own"), (True, "delta"), (True, "residual")])
def test_the_norm_matches_the_reference(kernels, width, added, target):
    # The first row is small enough for eps to matter, and the squares of the last overflow float16.
    residual = noise(3, width) * torch.tensor([[0.01], [1], [1000]])
    delta = noise(3, width, seed=1) / 10 if added else None
    expected = run_norm(ReferenceKernels(dtype=kernels.dtype), residual, delta, target)
    tolerance = 4 * torch.finfo(kernels.dtype).eps
    torch.testing.assert_close(run_norm(kernels, residual, delta, target), expected, atol=1e-6, rtol=tolerance)


def test_a_normed_row_does_not_depend_on_its_company(kernels):
    residual, delta = noise(5, 200), noise(5, 200, seed=1)
    assert same_bits(run_norm(kernels, residual[3:4], delta[3:4])[1], run_norm(kernels, residual, delta)[1][3:4])


def test_a_step_without_rows_writes_nothing_and_still_counts_as_progress(kernels):
    x, out, none = blank(kernels, 0, 32), blank(kernels, 0, 32).zero_(), Count(0)
    before = kernels.progress()
    kernels.gather(none, ints(kernels, [0]), x, out)
    kernels.add_norm(none, None, x, Norm(torch.ones(32, device=DEVICE), None, 1e-6), out)
    kernels.linear(none, x, kernels.pack(random_weight(32, 32)), out)
    kernels.linear(none, x, kernels.pack(random_int4(32, 32, 32, padding=0)), out)
    assert not out.any()
    assert kernels.progress() == before + 4


def test_a_quantised_embedding_table_is_refused(kernels):
    with pytest.raises(TypeError, match="cannot be quantised"):
        kernels.embed(Count(1), ints(kernels, [0]), kernels.pack(random_int4(4, 32, 32)), 1.0, blank(kernels, 1, 32))

"""A block that lies wholly behind the window is freed, and its table entry names block 0, which is somebody else's."""

import math
from contextlib import closing

import pytest
import torch

from headrace.kernels.cpu import CpuKernels
from headrace.kernels.cuda import TritonKernels
from headrace.kernels.cuda.attention import Attender
from headrace.kernels.interface import BLOCK_SIZE
from headrace.kernels.reference import ReferenceKernels
from support import kernel_cases as cases
from support.triton_interpreter import DEVICE, DTYPES

SPLIT = 256  # both tuned back ends sum a context in parts of this length
# Where the window of each row's first new token begins: on both sides of the edges of a block, a tile and a split.
OLDEST = [BLOCK_SIZE, SPLIT - 1, SPLIT + 3 * BLOCK_SIZE, SPLIT + 3 * BLOCK_SIZE + 1]


def new_tokens(window, lengths):
    return [range(oldest + window - 1, oldest + window - 1 + n) for oldest, n in zip(OLDEST, lengths, strict=True)]


def assert_freed_blocks_do_not_count(kernels, window, spans, shared_blocks=0):
    layer = cases.attention_layer(2, 1, 16, window=window)
    width = math.ceil(max(span.stop for span in spans) / BLOCK_SIZE)
    tables = torch.arange(1, 1 + len(spans) * width).view(len(spans), width)
    tables[:, :shared_blocks] = tables[0, :shared_blocks]
    last_positions = torch.arange(1, width + 1) * BLOCK_SIZE - 1
    is_freed = last_positions < torch.tensor([span.start - window + 1 for span in spans])[:, None]
    assert is_freed.any()

    cache = kernels.allocate_cache(1 + tables.numel(), layer.num_kv_heads, layer.head_dim)
    parts = [cache.blocks] if isinstance(kernels, CpuKernels) else [cache.keys, cache.values]
    for seed, part in enumerate(parts):
        part.copy_(cases.noise(*part.shape, seed=seed))
    qkv = cases.buffer_of(kernels, torch.cat(cases.random_qkv(layer, [len(span) for span in spans])))

    def attend(tables):
        batch = cases.make_batch(kernels, tables.tolist(), spans)
        out = cases.blank(kernels, batch.tokens.value, layer.num_heads * layer.head_dim)
        kernels.attend(batch, layer, qkv, cache, out)
        return cases.live_rows(out)

    expected = attend(tables)
    assert expected.isfinite().all()
    for poison in (math.nan, math.inf):
        for part in parts:
            part.view(1 + tables.numel(), -1)[0] = poison
        assert cases.same_bits(attend(tables.masked_fill(is_freed, 0)), expected)


@pytest.fixture(params=["reference", "cpu"])
def kernels(request):
    if request.param == "reference":
        yield ReferenceKernels()
    else:
        with closing(CpuKernels(threads=2)) as kernels:
            yield kernels


@pytest.mark.parametrize("window", [1, 5, BLOCK_SIZE, 100, SPLIT + 30])
@pytest.mark.parametrize("lengths", [[1, 1, 1, 1], [70, 2, 33, 300], [1, 40, 1, 1]], ids=["decode", "prefill", "mixed"])
def test_on_the_cpu(kernels, window, lengths):
    assert_freed_blocks_do_not_count(kernels, window, new_tokens(window, lengths))


@pytest.mark.parametrize("shared_blocks", [0, SPLIT // BLOCK_SIZE + 1])
def test_neighbours_in_decode_do_not_take_freed_entries_for_a_shared_prefix(kernels, shared_blocks):
    # The first two are still within the window, and so may read a prefix together. The last three begin with zeros.
    spans = [range(position, position + 1) for position in (290, 299, 315, 600, 610, 900)]
    assert_freed_blocks_do_not_count(kernels, 300, spans, shared_blocks)


@pytest.mark.parametrize(
    ("window", "lengths"),
    [(40, [70, 2, 3, 2]), (SPLIT + 30, [1, 1, 1, 1])],
    ids=["prefill", "decode in splits"],
)
def test_in_triton(window, lengths):
    assert_freed_blocks_do_not_count(TritonKernels(DEVICE, DTYPES[0]), window, new_tokens(window, lengths))


def test_in_triton_when_decode_has_no_room_for_splits():
    kernels = TritonKernels(DEVICE, DTYPES[0])
    kernels.attend = Attender(kernels.device, scratch_bytes=1).attend
    assert_freed_blocks_do_not_count(kernels, 40, new_tokens(40, [1, 1, 1, 1]))

"""Keys and values in 16 bits: how they are rounded, and that attention does nothing else differently."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.cpu.ops.kv_cache import KvCache
from support import kernel_cases as cases
from support.kernel_cases import noise, same_bits

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def stored(cpu, numbers, dtype, head_dim=22):
    """What the cache holds for these numbers as keys, and as values."""
    rows = torch.nn.functional.pad(numbers, (0, -len(numbers) % (16 * head_dim))).view(-1, head_dim)
    unrotated = torch.empty(len(rows), 0)
    layer = replace(cases.attention_layer(1, 1, head_dim), cos=unrotated, sin=unrotated)
    cache = KvCache.allocate(len(rows) // 16, 1, head_dim, dtype)
    batch = cases.make_batch(cpu, [list(range(len(rows) // 16))], [range(len(rows))])
    cpu.rotary_store(batch, layer, rows.repeat(1, 3), cache)
    keys, values = cache.blocks[:, 0].unbind(1)
    return keys.unflatten(1, (head_dim, 16)).mT.flatten()[: len(numbers)], values.flatten()[: len(numbers)]


def test_numbers_at_and_around_every_tie_round_as_in_torch(cpu, dtype):
    exact = torch.arange(1 << 15, dtype=torch.int16).view(dtype)
    exact = exact[exact.isfinite()].float()
    ties = exact[:-1] + exact.diff() / 2
    sizes = torch.cat([exact, ties, ties.nextafter(exact[:-1]), ties.nextafter(exact[1:])])
    numbers = torch.cat([sizes, -sizes])
    for kept in stored(cpu, numbers, dtype):
        assert torch.equal(kept.view(torch.int16), numbers.to(dtype).view(torch.int16))


def test_float16_saturates_and_nan_stays_nan(cpu, dtype):
    all_ones = torch.tensor([-1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    numbers = torch.cat([torch.tensor([65520.0, -1e9, math.inf, -math.inf, math.nan]), all_ones])
    expected = numbers.clamp(-65504, 65504) if dtype == torch.float16 else numbers
    for kept in stored(cpu, numbers, dtype):
        assert_close(kept, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 2, 22)], ids=str)
def test_attention_gives_the_bits_of_a_float32_cache_with_the_same_numbers(cpu, dtype, shape):
    layer = cases.attention_layer(*shape)
    narrow, wide = (KvCache.allocate(60, *shape[1:], each) for each in (dtype, torch.float32))
    wide.blocks.copy_(narrow.blocks.copy_(noise(*narrow.blocks.shape) * noise(*narrow.blocks.shape, seed=1) ** 3))
    narrow.blocks[59] = wide.blocks[59] = math.nan
    spans = [range(100, 330), range(290, 291), range(270, 271), range(3, 5), range(2, 3)]
    tables = [list(range(21)), [*range(16), *range(21, 26)], [*range(16), *range(26, 31)], [31] * 21, [59] * 21]
    qkv = torch.cat(cases.random_qkv(layer, [len(span) for span in spans]))

    def attend(cache):
        out = torch.empty(len(qkv), layer.num_heads * layer.head_dim)
        cpu.attend(cases.make_batch(cpu, tables, spans), layer, qkv, cache, out)
        assert out[-1].isnan().all()
        assert out[:-1].isfinite().all()
        return out[:-1]

    assert same_bits(attend(narrow), attend(wide))

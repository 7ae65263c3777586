"""Cache groups for real models' layers, without weights."""

from types import SimpleNamespace

import pytest

from headrace.engine.checkpoints.blocks.base import KvSpec
from headrace.engine.checkpoints.cache_layout import CacheLayout


def layout_of(caches, max_model_len=4096, **options):
    return CacheLayout.of([SimpleNamespace(cache=lambda each=each: each) for each in caches], max_model_len, **options)


def gemma3(num_layers):
    return [KvSpec(1, 256, 512 if (index + 1) % 6 else None) for index in range(num_layers)]


@pytest.mark.parametrize(
    ("caches", "windows", "num_tensors"),
    [
        ([KvSpec(8, 128, None)] * 32, (None,), 32),
        ([KvSpec(8, 128, 512)] * 32, (512,), 32),
        ([KvSpec(4, 256, 512), KvSpec(4, 256, None)] * 13, (512, None), 13),
        (gemma3(18), (512,) * 5 + (None,), 3),
        (gemma3(26), (512,) * 6 + (None,), 4),
        (gemma3(62), (512,) * 6 + (None,), 10),
        ([KvSpec(2, 256, 512), None, KvSpec(1, 512, None)], (512, None), 2),
    ],
)
def test_no_two_layers_of_a_group_share_a_tensor(caches, windows, num_tensors):
    layout = layout_of(caches)
    assert (layout.windows, len(layout.tensors)) == (windows, num_tensors)
    assert len(set(layout.places.values())) == len(layout.places) == len(list(filter(None, caches)))
    for index, (group, tensor) in layout.places.items():
        assert KvSpec(tensor.num_kv_heads, tensor.head_dim, windows[group]) == caches[index]


@pytest.mark.parametrize("options", [{"max_model_len": 512}, {"keeps_all": True}])
def test_one_full_group_serves_when_nothing_would_be_freed(options):
    layout = layout_of(gemma3(26), **options)
    assert (layout.windows, len(layout.tensors)) == ((None,), 26)

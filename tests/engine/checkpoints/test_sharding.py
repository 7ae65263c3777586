"""Sharding plans for real shapes, without weights."""

from types import SimpleNamespace

import msgspec
import pytest

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.checkpoints.sharding import blocks_of
from headrace.engine.checkpoints.spec import DecoderSpec

QWEN2_72B = DecoderSpec(
    family="qwen2",
    num_layers=80,
    hidden_size=8192,
    intermediate_size=29568,
    num_heads=64,
    num_kv_heads=8,
    head_dim=128,
    vocab_size=152064,
    max_positions=32768,
    norm_eps=1e-6,
    rope={},
    tied_embeddings=False,
)


def plans(size, group_size=None, **changes):
    quantization = group_size and Quantization("gptq", group_size)
    spec = msgspec.structs.replace(QWEN2_72B, num_layers=1, quantization=quantization, **changes)
    return [
        SimpleNamespace(
            heads=attention.own_heads,
            kv_heads=attention.own_kv_heads,
            channels=mlp.own_channels,
            vocabulary=head.own_tokens,
        )
        for _, attention, mlp, head in (blocks_of(spec, rank, size) for rank in range(size))
    ]


def joined(shards, name):
    return [index for shard in shards for index in getattr(shard, name)]


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(("channels", "group_size"), [(29568, None), (29696, 128), (29568, 128), (29568, -1)])
def test_the_ranks_cover_the_72b_model_once(size, channels, group_size):
    shards = plans(size, group_size, intermediate_size=channels)
    for name, total in (("heads", 64), ("channels", channels), ("vocabulary", 152064)):
        assert joined(shards, name) == list(range(total))
    unit = 128 if group_size == 128 else 8
    for shard in shards:
        assert list(shard.kv_heads) == sorted({head // 8 for head in shard.heads})
        assert shard.channels.start % unit == 0 and abs(len(shard.channels) - channels / size) < unit


def test_known_slices():
    sixteenth = plans(16)[5]
    assert (sixteenth.heads, sixteenth.kv_heads) == (range(20, 24), range(2, 3))
    assert (len(sixteenth.channels), len(sixteenth.vocabulary)) == (1848, 9504)
    assert [len(shard.channels) for shard in plans(2, 128, intermediate_size=29696)] == [14848, 14848]
    assert [len(shard.channels) // 128 for shard in plans(2, 128)] == [115, 116]
    assert [len(shard.vocabulary) for shard in plans(2, vocab_size=50257)] == [25129, 25128]


@pytest.mark.parametrize("size", [3, 128])
def test_an_impossible_size_names_the_possible_ones(size):
    with pytest.raises(ModelError, match=f"tensor_parallel is {size}.* 1, 2, 4, 8, 16, 32, 64"):
        plans(size)

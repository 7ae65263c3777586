"""Which part of each layer a rank holds under tensor parallelism. Plain arithmetic, free of torch."""

from dataclasses import dataclass

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.spec import DecoderSpec

CHANNEL_UNIT = 8  # int4 checkpoints pack eight outputs to a word, and GPUs like rows of 16 bytes


@dataclass(frozen=True)
class Shard:
    """Queries, keys, values, gate and up are cut by outputs; the layers after them by inputs, and summed."""

    rank: int
    size: int
    heads: range
    kv_heads: range
    channels: range  # of the MLP
    vocabulary: range
    vocabulary_stride: int  # the same on every rank, though the last may hold fewer tokens


def plan_shard(spec: DecoderSpec, rank: int = 0, size: int = 1, group_size: int | None = None) -> Shard:
    """With quantisation, channels are dealt in whole groups where there are enough, and so perhaps unevenly."""
    check_parallel_size(spec, size)
    num_heads, num_kv_heads = spec.num_heads // size, max(1, spec.num_kv_heads // size)
    first_kv_head = rank * spec.num_kv_heads // size  # with fewer KV heads than ranks, neighbours share one
    units = (group_size, CHANNEL_UNIT, 1)
    unit = next(unit for unit in units if unit and 0 < unit <= spec.intermediate_size // size)
    num_units = -(-spec.intermediate_size // unit)
    first, end = (min(unit * (num_units * edge // size), spec.intermediate_size) for edge in (rank, rank + 1))
    stride = -(-spec.vocab_size // size)
    return Shard(
        rank=rank,
        size=size,
        heads=range(rank * num_heads, (rank + 1) * num_heads),
        kv_heads=range(first_kv_head, first_kv_head + num_kv_heads),
        channels=range(first, end),
        vocabulary=range(spec.vocab_size)[rank * stride : (rank + 1) * stride],
        vocabulary_stride=stride,
    )


def check_parallel_size(spec: DecoderSpec, size: int) -> None:
    def is_possible(size: int) -> bool:
        shares_kv_heads = spec.num_kv_heads % size == 0 or size % spec.num_kv_heads == 0
        return spec.num_heads % size == 0 and shares_kv_heads and size <= spec.intermediate_size

    if not is_possible(size):
        possible = ", ".join(str(size) for size in range(1, spec.num_heads + 1) if is_possible(size))
        raise ModelError(
            f"tensor_parallel is {size}, which cannot share {spec.num_heads} heads and {spec.num_kv_heads} KV heads "
            f"evenly. Use one of {possible}."
        )

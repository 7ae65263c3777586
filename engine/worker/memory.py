"""How many KV blocks to take from the host's memory."""

from headrace.bridge.errors import ModelError
from headrace.engine.host_memory import DEFAULT_POOL_BYTES
from headrace.engine.protocol import Load
from headrace.kernels.interface import BLOCK_SIZE

MAX_BLOCKS = 2**31 // BLOCK_SIZE  # slots are int32


def bytes_per_block(load: Load, item_bytes: int) -> int:
    """One KV block's keys and values on one rank, with those of a draft model."""
    tensors = [tensor for layout in load.cache_layouts() for tensor in layout.tensors]
    return 2 * BLOCK_SIZE * item_bytes * sum(tensor.num_kv_heads * tensor.head_dim for tensor in tensors)


def count_blocks(block_bytes: int, kv_cache_bytes: int | None, free_bytes: int, host_workers: int = 1) -> int:
    """The size of one worker's pool in host memory."""
    if kv_cache_bytes is not None:
        return count_given_blocks(block_bytes, kv_cache_bytes)
    pool_bytes = min(DEFAULT_POOL_BYTES, free_bytes // 4) // host_workers
    way_out = "Free some memory, use a smaller model or set kv_cache_bytes."
    cause = f"A worker's share of a quarter of the free memory is {pool_bytes} bytes"
    return _whole_blocks(block_bytes, pool_bytes, cause, way_out)


def count_given_blocks(block_bytes: int, kv_cache_bytes: int) -> int:
    return _whole_blocks(block_bytes, kv_cache_bytes, f"kv_cache_bytes is {kv_cache_bytes}", "Raise it.")


def _whole_blocks(block_bytes: int, pool_bytes: int, cause: str, way_out: str) -> int:
    if pool_bytes < block_bytes:
        raise ModelError(f"{cause}, but one KV block of {BLOCK_SIZE} tokens takes {block_bytes} bytes. {way_out}")
    return min(pool_bytes // block_bytes, MAX_BLOCKS)


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"

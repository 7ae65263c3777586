"""How much host memory is free, and how many KV blocks to take from it."""

from pathlib import Path

import psutil

from headrace.bridge.errors import ModelError
from headrace.engine.protocol import Load
from headrace.kernels.cgroups import THIS_PROCESS, cgroup_folders, read_lines, read_numbers
from headrace.kernels.interface import BLOCK_SIZE

DEFAULT_POOL_BYTES = 4 << 30
MAX_BLOCKS = 2**31 // BLOCK_SIZE  # slots are int32
LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")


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


def free_memory_bytes(process: Path = THIS_PROCESS) -> int:
    """What can still be taken under the host's limit and every cgroup's. Page cache counts as free."""
    rooms = [room for cgroup in cgroup_folders("memory", process) if (room := _room_bytes(cgroup)) is not None]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def memory_limit_bytes(process: Path = THIS_PROCESS) -> int:
    """The most that could be free."""
    limits = [limit for cgroup in cgroup_folders("memory", process) for limit in read_numbers(cgroup, *LIMIT_FILES)]
    return min([psutil.virtual_memory().total, *limits])


def size_text(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.1f} MiB"


def _room_bytes(cgroup: Path) -> int | None:
    """None if the cgroup sets no limit. Of each pair of files, version 2 has the first and version 1 the second."""
    stat = {name: int(value) for name, value in map(str.split, read_lines(cgroup / "memory.stat"))}
    limits = read_numbers(cgroup, *LIMIT_FILES)
    if "hierarchical_memory_limit" in stat:  # version 1 tells of limits above the mount too
        limits.append(stat["hierarchical_memory_limit"])
    if not limits:
        return None
    used = sum(read_numbers(cgroup, "memory.current", "memory.usage_in_bytes"))
    page_cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return min(limits) - max(0, used - page_cache)

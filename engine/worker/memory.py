"""How many KV blocks and recurrent states to take from memory."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

from headrace.bridge.errors import ModelError
from headrace.engine.host_memory import DEFAULT_POOL_BYTES
from headrace.engine.protocol import Load
from headrace.kernels.interface import BLOCK_SIZE

MAX_BLOCKS = 2**31 // BLOCK_SIZE  # slots are int32
LEAST_STATES = 2  # a sequence's own, and a snapshot
STATES_A_SEQUENCE = 3  # its own, and snapshots near the ends of its prompt and of its answer


@dataclass(frozen=True)
class PoolSizes:
    """One rank's pool is known by its number of KV blocks. A hybrid's states take about as much memory again."""

    block_bytes: int
    state_bytes: int  # 0 for a model that has none
    most_states: int

    @classmethod
    def of(cls, load: Load, item_bytes: int) -> Self:
        state_bytes = 4 * sum(sum(state.sizes) for state in load.cache_layouts()[0].states.values())
        return cls(bytes_per_block(load, item_bytes), state_bytes, STATES_A_SEQUENCE * load.settings.max_running)

    def num_states(self, num_blocks: int) -> int:
        if not self.state_bytes:
            return 0
        return min(max(num_blocks * self.block_bytes // self.state_bytes, LEAST_STATES), self.most_states)

    def num_bytes(self, num_blocks: int) -> int:
        return num_blocks * self.block_bytes + self.num_states(num_blocks) * self.state_bytes

    def beside_states(self, num_blocks: int) -> int:
        """How many blocks fit with their states in the memory of `num_blocks` alone."""
        room_bytes = num_blocks * self.block_bytes
        if fitting := bisect_right(range(1, num_blocks + 1), room_bytes, key=self.num_bytes):
            return fitting
        raise ModelError(
            f"The KV pool has {size_text(room_bytes)}, but this model needs {size_text(self.num_bytes(1))} for one "
            "sequence's recurrent state and a snapshot of it. Raise kv_cache_bytes, or free some memory."
        )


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

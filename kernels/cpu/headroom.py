"""Giving memory to the next KV blocks while no step runs, so that a burst of requests does not wait for page faults.

A fault can take milliseconds under a host that backs its guests' memory lazily. Blocks are first used in the order of
their numbers, and the prefix cache keeps them, so this takes a little early what the pool would soon take anyway.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from headrace.kernels.cpu.ops.kv_cache import KvCache

# The headroom is the least of these three.
MOST_BLOCKS = 1024
MOST_BYTES = 1 << 30
MOST_SHARE = 0.25  # of the pool

_QUIET_S = 0.25
_PIECE_BYTES = 2 << 20  # a step that comes meanwhile shares a core with one such piece for each layer
_MADV_POPULATE_WRITE = 23  # since Linux 5.14; where it is refused, steps fault their pages in as they come to them


class Headroom:
    """Of caches that share their block numbers. It keeps none of them alive."""

    def __init__(self, caches: Sequence[KvCache]) -> None:
        self.highest = torch.zeros(1, dtype=torch.int64)  # the block, which steps note here
        self._caches = [weakref.ref(cache) for cache in caches]
        self._num_blocks, self._block_bytes = len(caches[0].blocks), caches[0].blocks[0].nbytes
        affordable = MOST_BYTES // (len(caches) * self._block_bytes)
        self._wanted = min(MOST_BLOCKS, affordable, int(MOST_SHARE * self._num_blocks))
        self._ready = 0  # blocks before this one have their memory

    def grow(self) -> bool:
        """Give memory to a few more blocks, and change no byte of them. False if there is nothing to do."""
        highest = int(self.highest)
        first = max(self._ready, highest + 1)
        end = min(first + max(_PIECE_BYTES // self._block_bytes, 1), highest + 1 + self._wanted, self._num_blocks)
        if not highest or first >= end:  # block 0 is also the warm-up's, and an unused server should stay small
            return False
        for reference in self._caches:
            if cache := reference():
                _populate(cache.blocks[first].data_ptr(), (end - first) * self._block_bytes)
        self._ready = end
        return True


def _populate(address: int, num_bytes: int) -> None:
    """Through ctypes, which lets go of the GIL."""
    lead = address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + num_bytes), _MADV_POPULATE_WRITE)


def keep_headroom(caches: Sequence[KvCache], progress: Callable[[], int]) -> Headroom:
    """A thread grows it whenever `progress` stands still, until the caches are freed."""
    headroom, is_freed = Headroom(caches), threading.Event()
    weakref.finalize(caches[0], is_freed.set)

    def grow_when_idle() -> None:
        seen = progress()
        while not is_freed.wait(_QUIET_S):
            while progress() == seen and headroom.grow():
                pass
            seen = progress()

    threading.Thread(target=grow_when_idle, name="headrace-headroom", daemon=True).start()
    return headroom

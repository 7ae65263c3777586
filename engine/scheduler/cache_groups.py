"""One cache group's part of every sequence: which KV blocks its layers hold, need and can share."""

import math

from headrace.engine.scheduler.block_pool import BlockPool
from headrace.engine.scheduler.sequence import Sequence

FREED = 0  # stands in a table for a block behind the window, which no kernel reads


class CacheGroup:
    """Attention layers that keep every token, or with a window, only those that a later token can still see.

    A table keeps an entry for every block of its sequence, so a position's entry never moves. Counts are in blocks.
    """

    def __init__(self, index: int, pool: BlockPool, block_size: int, window: int | None, chunk_blocks: int) -> None:
        self._index = index
        self._key = bytes([index])  # groups hold different layers, so they never share a block
        self._pool = pool
        self._block_size = block_size
        self._window = window
        # A full group takes blocks for a whole prompt at once, and a windowed one for its window and one chunk.
        self._most_held = math.inf if window is None else math.ceil((window - 1) / block_size) + 1 + chunk_blocks

    def peak(self, num_blocks: int) -> int:
        """The most that a sequence of so many blocks holds."""
        return int(min(num_blocks, self._most_held))

    def cached_until(self, sequence: Sequence, end: int) -> int:
        """`end` if the sequence could go on from there. Otherwise a lower bound to try: the first block missing."""
        for index in self._shared_range(sequence, end):
            if self._find(sequence, index) is None:
                return index
        return end

    def num_needed(self, sequence: Sequence, hit: int) -> int:
        """How many free blocks it takes to adopt the cache up to `hit`, and then to `allocate`."""
        shared = self._shared_range(sequence, hit)
        num_held = sum(self._pool.is_held(self._find(sequence, index)) for index in shared)
        num_unfilled = len(sequence.tables[self._index].blocks) - sequence.num_computed // self._block_size
        return self._reach(sequence, self._first_seen(hit * self._block_size)) - shared.start - num_held - num_unfilled

    def adopt(self, sequence: Sequence, hit: int) -> None:
        """Cached blocks take the place of its own."""
        table, shared = sequence.tables[self._index], self._shared_range(sequence, hit)
        self._free_before(sequence, self._first_seen(hit * self._block_size))
        for index in shared:
            block = self._pool.share(self._prefix(sequence, index))
            if index < len(table.blocks):
                self._pool.release(table.blocks[index])
                table.blocks[index] = block
            else:
                table.blocks.append(block)
        table.adopted = table.blocks[shared.start : hit].tolist() if self._window else []

    def slide(self, sequence: Sequence) -> int:
        """Free what its next token cannot see. Returns how many blocks it then lacks."""
        table = sequence.tables[self._index]
        self._free_before(sequence, self._first_seen(sequence.num_computed))
        return max(0, self._reach(sequence, table.num_freed) - len(table.blocks))

    def grow(self, sequence: Sequence, count: int) -> None:
        table = sequence.tables[self._index]
        self._pool.refresh(table.adopted)
        table.blocks.extend(self._pool.allocate() for _ in range(count))

    def publish(self, sequence: Sequence, indices: range) -> None:
        table = sequence.tables[self._index]
        for index in range(max(indices.start, table.num_freed), indices.stop):
            self._pool.publish(table.blocks[index], self._prefix(sequence, index))

    def shrink(self, sequence: Sequence, length: int) -> None:
        """The last go first, so that a prefix outlives its continuations in the cache."""
        table = sequence.tables[self._index]
        while len(table.blocks) > max(length, table.num_freed):
            self._pool.release(table.blocks.pop())
        del table.blocks[length:]
        self._pool.refresh([] if length else table.adopted)
        table.num_freed = min(table.num_freed, length)

    def _first_seen(self, position: int) -> int:
        """The first block that the token at `position` attends to."""
        return 0 if self._window is None else max(0, position - self._window + 1) // self._block_size

    def _reach(self, sequence: Sequence, first: int) -> int:
        return first + self.peak(math.ceil(sequence.length / self._block_size) - first)

    def _shared_range(self, sequence: Sequence, hit: int) -> range:
        """The blocks that it must get from the cache, to go on at block `hit`."""
        return range(max(self._first_seen(hit * self._block_size), sequence.num_computed // self._block_size), hit)

    def _free_before(self, sequence: Sequence, first: int) -> None:
        table = sequence.tables[self._index]
        for index in range(table.num_freed, min(first, len(table.blocks))):
            self._pool.release(table.blocks[index])
            table.blocks[index] = FREED
        table.blocks.extend([FREED] * (first - len(table.blocks)))
        table.num_freed = max(table.num_freed, first)

    def _find(self, sequence: Sequence, index: int) -> int | None:
        return self._pool.find(self._prefix(sequence, index))

    def _prefix(self, sequence: Sequence, index: int) -> bytes:
        return sequence.prefix(index, self._block_size) + self._key

"""Who holds which KV block or slot of state, and which prefix each caches."""

from collections import OrderedDict


class BlockPool:
    """Hands out blocks that were used before and cache nothing, then untouched ones, then the stalest cached ones.

    So resident memory grows only to keep a prefix, and bookkeeping only with the blocks that were ever used.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._num_touched = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def allocate(self) -> int:
        """The caller has checked `num_free`."""
        if self._blank:
            block = self._blank.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._prefix_of.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, prefix: bytes) -> int | None:
        return self._block_of.get(prefix)

    def is_held(self, block: int | None) -> bool:
        return block in self._holders

    def share(self, prefix: bytes) -> int:
        return self.hold(self._block_of[prefix])

    def hold(self, block: int) -> int:
        """One more holder for a block that is held or cached."""
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if block in self._prefix_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def refresh(self, blocks: list[int]) -> None:
        """Those that are cached and unheld count as just used."""
        for block in blocks:
            if block in self._idle:
                self._idle.move_to_end(block)

    def publish(self, block: int, prefix: bytes) -> None:
        """Offer a full block to other sequences, unless one with the same contents is on offer."""
        if prefix not in self._block_of:
            self._block_of[prefix] = block
            self._prefix_of[block] = prefix

    def withdraw(self, prefix: bytes) -> None:
        """Undo `publish`, if that prefix is still on offer."""
        if (block := self._block_of.pop(prefix, None)) is not None:
            del self._prefix_of[block]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def forget_prefixes(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._prefix_of.clear()

"""Penalties need a sequence's earlier tokens at every step. The engine sends each once, and the worker keeps them."""

from array import array
from collections import defaultdict

from msgspec.structs import replace

from headrace.engine.protocol import Row, Step

TOKEN_BYTES = 4


class HistorySlots:
    """The engine's end: where the worker keeps each running sequence's history, and how much of it."""

    def __init__(self) -> None:
        self._sent: dict[object, tuple[int, int]] = {}
        self._free_slots: list[int] = []

    def fill(self, row: Row, owner: object, token_ids: "array[int]") -> None:
        if owner not in self._sent:
            self._sent[owner] = self._free_slots.pop() if self._free_slots else len(self._sent), 0
        row.history_slot, num_sent = self._sent[owner]
        row.history = token_ids[num_sent : row.start].tobytes()
        self._sent[owner] = row.history_slot, row.start

    def forget(self, owner: object) -> None:
        """Whenever it stops running, which covers the loss of the worker."""
        if sent := self._sent.pop(owner, None):
            self._free_slots.append(sent[0])


class HistoryCache:
    """The worker's end."""

    def __init__(self) -> None:
        self._kept: defaultdict[int, bytes] = defaultdict(bytes)

    def complete(self, step: Step) -> Step:
        return replace(step, rows=[self._complete(row) for row in step.rows])

    def _complete(self, row: Row) -> Row:
        if (slot := row.history_slot) is None:
            return row
        self._kept[slot] = self._kept[slot][: TOKEN_BYTES * row.start - len(row.history)] + row.history
        return replace(row, history=self._kept[slot], history_slot=None)

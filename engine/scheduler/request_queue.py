"""Waiting sequences whose order never changes, best first."""

import heapq
from collections.abc import Iterator

from headrace.engine.scheduler.sequence import Sequence


class RequestQueue:
    def __init__(self) -> None:
        self._heap: list[Sequence] = []
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._members

    def __iter__(self) -> Iterator[Sequence]:
        return iter(sorted(self._members))

    def add(self, sequence: Sequence) -> None:
        self._members.add(sequence)
        heapq.heappush(self._heap, sequence)

    def first(self) -> Sequence | None:
        while self._heap and self._heap[0] not in self._members:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def remove(self, sequence: Sequence) -> None:
        """Its heap entry is dropped when it surfaces, or once such entries are the majority."""
        self._members.remove(sequence)
        if len(self._heap) > 2 * len(self._members):
            self._heap = sorted(self._members)
        self.first()

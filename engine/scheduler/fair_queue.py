"""Shares the batch between calls, so that one with many choices or prompts cannot lock out the next.

A sequence's *rank* is the number of its call's sequences that run ahead of it, and a lower rank goes first: in the
queue, in a step, and when blocks run out. So every call runs one sequence before any runs a second, and a call that
is alone gets everything. A sequence without a call id always has rank 0.
"""

import bisect
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from headrace.engine.scheduler.request_queue import RequestQueue
from headrace.engine.scheduler.sequence import Order, Sequence

# For so many steps after a displacement, that rank is not filled again. Otherwise a caller that sends one request
# after another would have the same sequence computed anew between every two.
HOLD_STEPS = 64

_by_place = attrgetter("place")


@dataclass(slots=True, eq=False)
class _Call:
    running: list[Sequence] = field(default_factory=list)  # by rank
    waiting: list[Sequence] = field(default_factory=list)  # best first
    num_waiting_tokens: int = 0
    served_at: float = 0.0  # when one of its sequences last ended; the others count as having arrived then

    def set_order(self, sequence: Sequence, rank: int) -> None:
        delay = max(0.0, self.served_at - sequence.arrival)
        sequence.order = Order(sequence.is_background, rank, sequence.place.time + delay)


class FairQueue:
    """The sequences that hold no blocks, best first. It is told who runs, and keeps every sequence's `order`."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        """`clock` is the one that arrivals go by."""
        self.num_tokens = 0
        self.num_in_foreground = 0
        self._clock = clock
        self._singles = RequestQueue()
        self._calls: dict[tuple[str, bool], _Call] = {}
        self._of_calls: set[Sequence] = set()
        self._first_of_calls: Sequence | None = None  # None after any change
        self._held_rank = 0
        self._num_held_steps = 0

    def __len__(self) -> int:
        return len(self._singles) + len(self._of_calls)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._singles or sequence in self._of_calls

    def __iter__(self) -> Iterator[Sequence]:
        return iter([*self._singles, *(sequence for call in self._calls.values() for sequence in call.waiting)])

    @property
    def has_calls(self) -> bool:
        """Without any, every rank is 0."""
        return bool(self._calls)

    def add(self, sequence: Sequence) -> None:
        self.num_tokens += len(sequence.token_ids)
        self.num_in_foreground += not sequence.is_background
        if not sequence.call_id:
            return self._singles.add(sequence)
        call = self._calls.setdefault(_key(sequence), _Call())
        if sequence in call.running:  # it was preempted, and goes before its equals that have not begun
            self._stop(call, sequence)
            bisect.insort_left(call.waiting, sequence, key=_by_place)
        else:
            bisect.insort_right(call.waiting, sequence, key=_by_place)
        call.num_waiting_tokens += len(sequence.token_ids)
        self._of_calls.add(sequence)
        self._first_of_calls = None
        return None

    def first(self) -> Sequence | None:
        single = self._singles.first()
        if not self._of_calls:
            return single
        first = self._first_of_calls = self._first_of_calls or min(self._heads())
        if single and single < first:
            return single
        return None if self._num_held_steps and first.order.rank >= self._held_rank else first

    def start(self, sequence: Sequence) -> None:
        """It leaves the queue to run."""
        self._take_out(sequence)
        if sequence.call_id:
            call = self._calls[_key(sequence)]
            call.set_order(sequence, len(call.running))
            call.running.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """It leaves for good, whether it waited or ran. This changes the order of its call's running sequences."""
        if sequence in self:
            self._take_out(sequence)
        if not sequence.call_id:
            return
        call = self._calls[_key(sequence)]
        if sequence in call.running:
            call.served_at = self._clock()
            self._stop(call, sequence)
        if not (call.running or call.waiting):
            del self._calls[_key(sequence)]
        if not self._calls:
            self._num_held_steps = 0

    def hold(self, rank: int) -> None:
        """A sequence of this rank was displaced."""
        self._held_rank, self._num_held_steps = rank, HOLD_STEPS

    def note_step(self) -> None:
        if self._num_held_steps:
            self._num_held_steps -= 1

    def num_running_by_call(self) -> Counter[str]:
        return Counter({call_id: len(call.running) for (call_id, _), call in self._calls.items()})

    def num_tokens_by_call(self) -> Counter[str]:
        return Counter({call_id: call.num_waiting_tokens for (call_id, _), call in self._calls.items()})

    def _heads(self) -> Iterator[Sequence]:
        for call in self._calls.values():
            if call.waiting:
                call.set_order(call.waiting[0], len(call.running))
                yield call.waiting[0]

    def _take_out(self, sequence: Sequence) -> None:
        self.num_tokens -= len(sequence.token_ids)
        self.num_in_foreground -= not sequence.is_background
        if not sequence.call_id:
            return self._singles.remove(sequence)
        call = self._calls[_key(sequence)]
        call.waiting.remove(sequence)
        call.num_waiting_tokens -= len(sequence.token_ids)
        self._of_calls.remove(sequence)
        self._first_of_calls = None
        return None

    def _stop(self, call: _Call, sequence: Sequence) -> None:
        call.running.remove(sequence)
        for rank, other in enumerate(call.running):
            call.set_order(other, rank)
        self._first_of_calls = None


def outranked_by(sequence: Sequence, running: list[Sequence]) -> list[Sequence]:
    """The end of `running` that has to make way for it: those of a higher rank, and background ones."""
    is_background, rank, _ = sequence.order
    return running[bisect.bisect_left(running, (is_background, rank + 1), key=attrgetter("order")) :]


def sitting_out(running: list[Sequence], newcomer: Sequence | None, budget: int, max_samples: int) -> set[Sequence]:
    """Those that skip a step, because their decodes would leave too little of it to a prefill of a lower rank."""
    prefills = [sequence for sequence in running if sequence.num_uncomputed > 1]
    best = min(filter(None, (newcomer, *prefills[:1])), default=None)
    if best is None:
        return set()
    most_decodes = min(budget - min(best.num_uncomputed, budget // 2), max_samples - 1)
    excess = len(running) - len(prefills) - most_decodes
    decodes = [each for each in outranked_by(best, running) if each.num_uncomputed == 1]
    return set(decodes[-excess:]) if excess > 0 else set()


def _key(sequence: Sequence) -> tuple[str, bool]:
    return sequence.call_id, sequence.is_background

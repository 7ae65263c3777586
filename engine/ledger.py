"""Every open request, from the inbox to its last event. Whatever ends a request ends it here, once."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from headrace.bridge.errors import HeadraceError
from headrace.bridge.inbox import Ticket, timed_out
from headrace.bridge.messages import Accepted
from headrace.engine.generation import Generation
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.engine.worker.protocol import Score


@dataclass(slots=True)
class Entry:
    preparation: asyncio.Task[None] | None
    timer: asyncio.TimerHandle | None
    sequence: Sequence | None = None


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[Ticket, Entry] = {}
        self._accepted: dict[Sequence, tuple[Ticket, Generation]] = {}
        self._schedulers: dict[Sequence, Scheduler] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def num_unplaced(self) -> int:
        return max(0, len(self) - len(self._schedulers))  # another thread may ask in mid-change

    def open(self, ticket: Ticket, preparation: asyncio.Task[None]) -> None:
        timer = None
        if deadline := ticket.request.deadline:
            loop = asyncio.get_running_loop()
            timer = loop.call_later(deadline - time.time(), self.fail, ticket, timed_out(ticket.request))
        self._entries[ticket] = Entry(preparation, timer)

    def accept(self, ticket: Ticket, generation: Generation) -> None:
        entry, sequence = self._entries[ticket], generation.sequence
        entry.preparation, entry.sequence = None, sequence
        self._accepted[sequence] = ticket, generation
        ticket.deliver(Accepted(ticket.request.id, sequence.choice.num_prompt_tokens))

    def assign(self, sequence: Sequence, scheduler: Scheduler) -> None:
        if former := self._schedulers.get(sequence):
            former.remove(sequence)
        self._schedulers[sequence] = scheduler
        scheduler.add(sequence)

    def emit(self, sequence: Sequence, token_id: int, score: Score | None) -> None:
        ticket, generation = self._accepted[sequence]
        try:
            output = generation.push(token_id, score)
        except HeadraceError as error:
            return self.fail(ticket, error)
        if output.finish_reason:
            self.close(ticket)
        if not ticket.cancelled:
            ticket.deliver(output)
        return None

    def note_prompt_scores(self, sequence: Sequence) -> None:
        if accepted := self._accepted.get(sequence):
            accepted[1].note_prompt_scores()

    def close(self, ticket: Ticket) -> bool:
        """Forget the request and free its blocks; false if it had ended already."""
        entry = self._entries.pop(ticket, None)
        if entry is None:
            return False
        for pending in (entry.preparation, entry.timer):
            if pending:
                pending.cancel()
        if entry.sequence:
            del self._accepted[entry.sequence]
            self._schedulers.pop(entry.sequence).remove(entry.sequence)
        return True

    def fail(self, ticket: Ticket, error: HeadraceError) -> None:
        if self.close(ticket):
            ticket.fail(error)

    def fail_sequence(self, sequence: Sequence, error: HeadraceError) -> None:
        self.fail(self._accepted[sequence][0], error)

    def fail_all(self, error: HeadraceError, chosen: Callable[[Ticket], bool] = lambda ticket: True) -> None:
        for ticket in list(filter(chosen, self._entries)):
            self.fail(ticket, error)

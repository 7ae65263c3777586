"""Every open request, from the inbox to its last event. Whatever ends a request ends it here, once."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from headrace.bridge.errors import HeadraceError, Unavailable
from headrace.bridge.inbox import Ticket, timed_out
from headrace.bridge.logs import log_fields
from headrace.bridge.messages import Accepted, Outcome, Request
from headrace.engine.protocol import Score
from headrace.engine.requests.metrics import Meter, outcome_of
from headrace.engine.requests.output_processor import Generation
from headrace.engine.scheduler.scheduler import Scheduler
from headrace.engine.scheduler.sequence import Sequence

logger = logging.getLogger("headrace.engine")


def log_id(request: Request) -> str:
    return request.trace_id or request.id


@dataclass(slots=True)
class Entry:
    ticket: Ticket
    preparation: asyncio.Task[None] | None
    timer: asyncio.TimerHandle | None
    sequence: Sequence | None = None
    num_tokens: int = 0  # that this engine generated
    last_token_at: float | None = None


class Ledger:
    def __init__(self, meter: Meter, log_level: int) -> None:
        """`log_level` is for the line that tells how a request ended, unless it failed."""
        self._meter = meter
        self._log_level = log_level
        self._unstarted: dict[Sequence, Ticket] = {}  # whose time in the queue is yet to be measured
        self._entries: dict[Ticket, Entry] = {}
        self._accepted: dict[Sequence, tuple[Entry, Generation]] = {}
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
        self._entries[ticket] = Entry(ticket, preparation, timer)

    def accept(self, ticket: Ticket, generation: Generation) -> None:
        entry, sequence = self._entries[ticket], generation.sequence
        entry.preparation, entry.sequence = None, sequence
        self._accepted[sequence] = entry, generation
        if not (ticket.request.generated or ticket.request.is_background):
            self._unstarted[sequence] = ticket
        ticket.deliver(Accepted(ticket.request.id, sequence.choice.num_prompt_tokens))

    def assign(self, sequence: Sequence, scheduler: Scheduler) -> None:
        if former := self._schedulers.get(sequence):
            former.remove(sequence)
        self._schedulers[sequence] = scheduler
        scheduler.add(sequence)

    def note_started(self, sequences: Iterable[Sequence]) -> None:
        if self._unstarted:
            for sequence in sequences:
                if ticket := self._unstarted.pop(sequence, None):
                    self._meter.queue_time.add(_age_s(ticket))

    def log_ids(self, sequences: Iterable[Sequence]) -> list[str]:
        entries = (self._accepted[sequence][0] for sequence in sequences if sequence in self._accepted)
        return list(dict.fromkeys(log_id(entry.ticket.request) for entry in entries))

    def emit(self, sequence: Sequence, token_id: int, score: Score | None) -> None:
        entry, generation = self._accepted[sequence]
        ticket, meter, now = entry.ticket, self._meter, time.monotonic()
        try:
            output = generation.push(token_id, score)
        except HeadraceError as error:
            return self.fail(ticket, error)
        if entry.last_token_at is None:
            self._note_first_token(ticket, sequence)
        elif not sequence.is_background:
            meter.token_gap.add(now - entry.last_token_at)
        entry.last_token_at = now
        entry.num_tokens += len(output.token_ids)
        meter.num_generated_tokens += len(output.token_ids)
        if output.finish_reason:
            self.end(ticket, output.finish_reason)
        if not ticket.cancelled:
            ticket.deliver(output)
        return None

    def note_prompt_scores(self, sequence: Sequence) -> None:
        if accepted := self._accepted.get(sequence):
            accepted[1].note_prompt_scores()

    def close(self, ticket: Ticket) -> Entry | None:
        """Forget the request and free its blocks, without counting it; `None` if it had ended already."""
        entry = self._entries.pop(ticket, None)
        if entry is None:
            return None
        for pending in (entry.preparation, entry.timer):
            if pending:
                pending.cancel()
        if entry.sequence:
            del self._accepted[entry.sequence]
            self._schedulers.pop(entry.sequence).remove(entry.sequence)
            self._unstarted.pop(entry.sequence, None)
        return entry

    def end(self, ticket: Ticket, outcome: Outcome) -> None:
        if entry := self.close(ticket):
            self.record(ticket, outcome, entry)

    def fail(self, ticket: Ticket, error: HeadraceError) -> None:
        if entry := self.close(ticket):
            self.record(ticket, outcome_of(error), entry, error)
            ticket.fail(error)

    def record(
        self, ticket: Ticket, outcome: Outcome, entry: Entry | None = None, error: HeadraceError | None = None
    ) -> None:
        """Count and log a request's end. One without an entry was never let in."""
        request = ticket.request
        if request.task != "generate" or ticket.is_handed_back:
            return
        self._meter.outcomes[outcome] += 1
        sequence, has_failed = entry.sequence if entry else None, outcome == "failed"
        fields = {
            "request_id": log_id(request),
            "id": request.id if request.trace_id else None,
            "outcome": outcome,
            "prompt_tokens": sequence.choice.num_prompt_tokens if sequence else None,
            "completion_tokens": len(request.generated or ()) + entry.num_tokens if entry and sequence else None,
            "error": error.code if error else None,
            "cause": error.message if error and has_failed else None,
        }
        # An engine that stops or cannot serve says so once, not for each request.
        is_news = has_failed and sequence and not isinstance(error, Unavailable)
        log_fields(logger, logging.WARNING if is_news else self._log_level, fields)

    def fail_sequence(self, sequence: Sequence, error: HeadraceError) -> None:
        self.fail(self._accepted[sequence][0].ticket, error)

    def fail_all(self, error: HeadraceError, chosen: Callable[[Ticket], bool] = lambda ticket: True) -> None:
        for ticket in list(filter(chosen, self._entries)):
            self.fail(ticket, error)

    def _note_first_token(self, ticket: Ticket, sequence: Sequence) -> None:
        if ticket.request.generated:  # the engine that began the answer has counted this
            return
        self._meter.num_prompt_tokens += sequence.choice.num_prompt_tokens
        self._meter.num_cached_tokens += sequence.num_cached or 0
        if not sequence.is_background:
            self._meter.time_to_first_token.add(_age_s(ticket))


def _age_s(ticket: Ticket) -> float:
    return max(0.0, time.time() - (ticket.submitted or ticket.request.created))

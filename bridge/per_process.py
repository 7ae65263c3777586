"""A transport's thread, one for each process, since a thread does not survive a fork."""

import os
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from headrace.bridge.inbox import Ticket, engine_stopped
from headrace.bridge.messages import Request
from headrace.bridge.transport import Cancel, Deliver


class Carrier(Protocol):
    """Takes tickets to an engine, on a thread of its own."""

    def start(self) -> None: ...

    def submit(self, ticket: Ticket) -> None: ...

    def cancel(self, ticket: Ticket) -> None: ...

    def close(self) -> None: ...


Kind = TypeVar("Kind", bound=Carrier)


class PerProcess(Generic[Kind]):
    """`build` must not refer to the transport, whose finaliser holds this."""

    def __init__(self, build: Callable[[], Kind]) -> None:
        self._build = build
        self._by_pid: dict[int, Kind] = {}
        self._is_closed = False

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        ticket = Ticket(request, deliver)
        if self._is_closed:
            ticket.fail(engine_stopped())
            return lambda: None
        carrier = self.current()
        carrier.submit(ticket)
        return lambda: carrier.cancel(ticket)

    def check_open(self) -> None:
        if self._is_closed:
            raise engine_stopped()

    def current(self) -> Kind:
        """`setdefault` settles a race without a lock, which would have to be made after gevent's patching."""
        pid = os.getpid()
        if running := self._by_pid.get(pid):
            return running
        candidate = self._build()
        winner = self._by_pid.setdefault(pid, candidate)
        if winner is candidate:
            try:
                candidate.start()
            except BaseException:
                del self._by_pid[pid]
                raise
            if self._is_closed:  # `close` may have looked before the carrier was there
                candidate.close()
        return winner

    def close(self) -> None:
        self._is_closed = True
        if carrier := self._by_pid.get(os.getpid()):
            carrier.close()

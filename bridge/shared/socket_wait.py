"""The link's sleep between two steps' tokens: until its connection is ready, or its bell rings."""

import select
import socket
import sys
from typing import Any, NamedTuple

_READ, _WRITE = 1, 2  # as gevent's loops number them


class Wakening(NamedTuple):
    has_input: bool
    has_rung: bool


class SocketWait:
    def __init__(self, bell: socket.socket) -> None:
        self._bell = bell

    def wait(self, connection: socket.socket | None, has_output: bool, timeout_s: float | None) -> Wakening:
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        if connection:
            poll.register(connection, select.POLLIN | (select.POLLOUT if has_output else 0))
        ready = dict(poll.poll(None if timeout_s is None else 1000 * timeout_s))
        has_input = bool(connection and ready.get(connection.fileno(), 0) & ~select.POLLOUT)
        return Wakening(has_input, self._bell.fileno() in ready)

    def forget(self) -> None:
        """Before a socket that it has waited for is closed."""


class GeventSocketWait(SocketWait):
    """Keeps its watchers. gevent's `poll` makes new ones at each call, which is a quarter of what a token costs."""

    def __init__(self, bell: socket.socket, gevent: Any) -> None:
        super().__init__(bell)
        self._gevent = gevent
        self._watchers: dict[tuple[socket.socket, int], Any] = {}

    def wait(self, connection: socket.socket | None, has_output: bool, timeout_s: float | None) -> Wakening:
        """The first watcher to fire ends the wait. Input goes first, or a burst of requests would hold tokens up."""
        waiter = self._gevent.hub.Waiter()
        loop = waiter.hub.loop
        causes = [(self._watcher(loop, self._bell, _READ, 0), Wakening(False, True))]
        if connection:
            causes.append((self._watcher(loop, connection, _READ, loop.MAXPRI), Wakening(True, False)))
            if has_output:
                causes.append((self._watcher(loop, connection, _WRITE, 0), Wakening(False, False)))
        if timer := None if timeout_s is None else loop.timer(timeout_s):
            causes.append((timer, Wakening(False, False)))
        try:
            for watcher, wakening in causes:
                watcher.start(waiter.switch, wakening)
            woken: Wakening = waiter.get()
            return woken
        finally:
            for watcher, _ in causes:
                watcher.stop()
            if timer:
                timer.close()

    def forget(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].close()

    def _watcher(self, loop: Any, watched: socket.socket, events: int, priority: int) -> Any:
        if (watcher := self._watchers.get((watched, events))) is None:
            watcher = self._watchers[watched, events] = loop.io(watched.fileno(), events)
            watcher.priority = priority
        return watcher


def open_wait(bell: socket.socket) -> SocketWait:
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("select"):
        return GeventSocketWait(bell, sys.modules["gevent"])
    return SocketWait(bell)

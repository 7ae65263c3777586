"""The one seam between an app and the engine."""

import time
from collections.abc import Callable
from typing import Protocol

from headrace.bridge.errors import EngineUnreachable
from headrace.bridge.messages import EngineStatus, Event, Request

Deliver = Callable[[Event], None]
Cancel = Callable[[], None]

MAX_FALSE_STARTS = 3


class Transport(Protocol):
    """Safe across threads and greenlets. Building one starts nothing, and it may be built before a fork."""

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        """Send a request without waiting for the engine, which is started if need be.

        `deliver` gets the events in order, on any thread, and must neither block nor raise. Every refusal
        is a `Failed` event. Lost workers and engines do not show. Cancelling is always safe, also twice,
        late or from a finaliser; no last event follows it.
        """

    def status(self) -> list[EngineStatus]:
        """Report at once, also during a load; starts the engine if need be. Raises `Unavailable` if none answers."""

    def close(self) -> None:
        """Fail this transport's open requests and let go of the engine."""


class StartWatch:
    """Follows an engine's start. The engine itself gives up on a load that makes no progress."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pids: set[int] = set()

    def serving(self) -> EngineStatus | None:
        """Raises the cause if the engine cannot start."""
        engines = self._transport.status()
        for engine in engines:
            if engine.is_serving:
                return engine
        for engine in engines:
            if engine.error:
                raise engine.error.to_error()
            self._pids.add(engine.pid)
        if len(self._pids) > MAX_FALSE_STARTS * max(1, len(engines)):
            raise EngineUnreachable("the engine keeps exiting before it is ready; engine.log in runtime_dir says why")
        return None


def wait_until_serving(transport: Transport) -> None:
    watch = StartWatch(transport)
    while not watch.serving():
        time.sleep(0.05)

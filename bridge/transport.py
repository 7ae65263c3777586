"""The one seam between an app and the engine."""

import time
from collections.abc import Callable
from typing import Protocol

from headrace.bridge.errors import Unavailable
from headrace.bridge.messages import EngineStatus, Event, Request
from headrace.bridge.settings import Settings

Deliver = Callable[[Event], None]
Cancel = Callable[[], None]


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


def open_transport(settings: Settings) -> Transport:
    if settings.bridge == "thread":
        from headrace.bridge.thread import ThreadTransport

        return ThreadTransport(settings)
    from headrace.bridge.shared.transport import SharedTransport

    return SharedTransport(settings)


def wait_until_serving(transport: Transport, timeout_s: float | None = None) -> None:
    """Raises the cause if the engine cannot start. The engine itself gives up on a load that makes no progress."""
    began = time.monotonic()
    while True:
        engines = transport.status()
        if any(engine.is_serving for engine in engines):
            return
        for engine in engines:
            if engine.error:
                raise engine.error.to_error()
        if timeout_s is not None and time.monotonic() - began > timeout_s:
            details = "; ".join(engine.detail or engine.state for engine in engines)
            raise Unavailable(f"the engine is not ready after {timeout_s:g} s: {details}")
        time.sleep(0.05)

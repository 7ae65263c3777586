"""Ending a call from outside. Closing a socket does not wake a thread that reads it; shutting it down does."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from headrace.bridge.errors import Unavailable

Signal = TypeVar("Signal", threading.Event, asyncio.Event)


class CallSocket(Generic[Signal]):
    """One call's connection, whichever attempt it is on."""

    def __init__(self, was_cut: Signal) -> None:
        self.was_cut: Signal = was_cut
        self._pid = os.getpid()
        self._socket: socket.socket | None = None

    def trace(self, name: str, details: dict[str, Any]) -> None:
        """For httpx's extension of this name, which shows the socket before there is a response."""
        if name.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self._socket = details["return_value"].get_extra_info("socket")
            if self.was_cut.is_set():
                self.hang_up()

    async def trace_async(self, name: str, details: dict[str, Any]) -> None:
        self.trace(name, details)

    def cut(self) -> None:
        self.was_cut.set()
        self.hang_up()

    def hang_up(self) -> None:
        """It also reaches the server while a forked child has a copy of the socket. That child leaves it alone."""
        connection, self._socket = self._socket, None
        if connection and os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class OpenSockets:
    """A client's open calls."""

    def __init__(self) -> None:
        self._open: set[CallSocket[Any]] = set()
        self._is_closed = False

    @contextlib.contextmanager
    def holding(self, call_socket: CallSocket[Any]) -> Iterator[None]:
        self._open.add(call_socket)
        try:
            self.check()
            yield
        finally:
            self._open.discard(call_socket)

    def check(self) -> None:
        if self._is_closed:
            raise Unavailable("the client is closed", retry_after=None)

    def close(self) -> None:
        self._is_closed = True
        for call_socket in self._open.copy():
            call_socket.cut()

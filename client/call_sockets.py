"""Ending a call from outside. Closing a socket does not wake a thread that reads it; shutting it down does."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from headrace.bridge.errors import Unavailable

Signal = TypeVar("Signal", threading.Event, asyncio.Event)


class CallSocket(Generic[Signal]):
    """One call's connection, whichever attempt it is on; or all the connections of a pool."""

    def __init__(self, was_cut: Signal) -> None:
        self.was_cut: Signal = was_cut
        # With the pid that opened each, for as long as httpx holds its stream.
        self._by_stream: WeakKeyDictionary[object, tuple[int, socket.socket]] = WeakKeyDictionary()

    def trace(self, name: str, details: dict[str, Any]) -> None:
        """For httpx's extension of this name, which shows a new socket before there is a response."""
        if name.endswith((".connect_tcp.complete", ".start_tls.complete")):
            stream = details["return_value"]
            self._by_stream[stream] = os.getpid(), stream.get_extra_info("socket")
            if self.was_cut.is_set():
                self.hang_up()

    async def trace_async(self, name: str, details: dict[str, Any]) -> None:
        self.trace(name, details)

    def cut(self) -> None:
        self.was_cut.set()
        self.hang_up()

    def hang_up(self) -> None:
        """It also reaches the server while a forked child has a copy of the socket. That child leaves it alone."""
        while self._by_stream:
            with contextlib.suppress(KeyError, OSError):  # another thread may hang up too
                _, (pid, connection) = self._by_stream.popitem()
                if pid == os.getpid():
                    connection.shutdown(socket.SHUT_RDWR)


class OpenSockets:
    """A client's open calls."""

    def __init__(self) -> None:
        self.pooled = CallSocket(threading.Event())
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
        for call_socket in (*self._open.copy(), self.pooled):
            call_socket.cut()

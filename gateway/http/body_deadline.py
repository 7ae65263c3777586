"""A deadline for a request's body, whoever reads it: a route, a hook of the host app's, or nobody."""

import contextlib
import io
import math
import socket
import time
from functools import partial
from typing import IO, Any

from flask import Response, request

from headrace.bridge.errors import HeadraceError
from headrace.gateway.calls.server_checks import client_socket
from headrace.gateway.http.json_pieces import let_others_run
from headrace.gateway.http.watchdog import Watchdog, hang_up, stop_reading

PIECE_BYTES = 1 << 16  # Each has `read_timeout` to arrive, so a large upload may take as long as it needs.
MAX_DRAIN_S = 5.0
_KEY = "headrace.body"


class BodyTimeout(HeadraceError):
    """Neither an `OSError` nor a `ValueError`, which Werkzeug would take for a client that has left."""

    status_code = 408
    code = "body_timeout"


class _TimedBody(io.RawIOBase):
    """Only the time spent waiting for the client counts."""

    def __init__(
        self, source: IO[bytes], length: int | None, connection: socket.socket, timeout_s: float, watchdog: Watchdog
    ) -> None:
        self._source = source
        self._num_unread = math.inf if length is None else length
        self._connection = connection
        self._timeout_s = timeout_s
        self._watchdog = watchdog
        self._left_of_piece = PIECE_BYTES
        self._left_s = timeout_s
        self._is_late = False

    @property
    def is_read(self) -> bool:
        return not self._num_unread

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        while size < len(buffer) and not self.is_read:
            data = self._read_in_time(min(len(buffer) - size, self._left_of_piece))
            buffer[size : size + len(data)] = data
            size += len(data)
        return size

    def drain(self) -> None:
        """A client that is still sending would lose the response if the connection were closed at once."""
        deadline = time.monotonic() + min(self._timeout_s, MAX_DRAIN_S)
        with contextlib.suppress(Exception):  # Each server has its own classes for a broken body.
            while not self.is_read and (left_s := deadline - time.monotonic()) > 0:
                self._left_s = left_s
                self._read_in_time(PIECE_BYTES)
                let_others_run()  # A fast sender never makes the read wait.
        if not self.is_read:
            hang_up(self._connection)  # or the server would drain the rest, with no deadline

    def _read_in_time(self, size: int) -> bytes:
        if self._is_late:
            raise self._timeout()
        began = time.monotonic()
        alarm = self._watchdog.set(self._left_s, partial(stop_reading, self._connection))
        try:
            data = self._source.read(int(min(size, self._num_unread)))
        finally:
            if not self._watchdog.clear(alarm):
                self._is_late = True
                raise self._timeout() from None
        self._num_unread = self._num_unread - len(data) if data else 0
        self._left_s -= time.monotonic() - began
        self._left_of_piece -= len(data)
        if self._left_of_piece <= 0:
            self._left_of_piece, self._left_s = PIECE_BYTES, self._timeout_s
        return data

    def _timeout(self) -> BodyTimeout:
        limit = f"{PIECE_BYTES >> 10} KiB in {self._timeout_s:g} s"
        return BodyTimeout(f"the body did not arrive in time: it must come at no less than {limit} (read_timeout)")


def limit_body_time(timeout_s: float, watchdog: Watchdog) -> None:
    """Before anything reads the body. It needs the client's socket, which gunicorn and `flask run` provide."""
    environ = request.environ
    has_body = request.content_length or "HTTP_TRANSFER_ENCODING" in environ
    if has_body and _KEY not in environ and (connection := client_socket(environ)):
        # Middleware may have put a longer body in place, such as an unzipped one.
        length = None if environ.get("wsgi.input_terminated") else request.content_length or 0
        body = _TimedBody(environ["wsgi.input"], length, connection, timeout_s, watchdog)
        environ["wsgi.input"] = environ[_KEY] = body


def drain_body_after(response: Response) -> None:
    body: _TimedBody | None = request.environ.get(_KEY)
    if body and not body.is_read:
        response.direct_passthrough = False  # or it would never be closed
        response.call_on_close(body.drain)

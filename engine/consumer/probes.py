"""HTTP probes for a consumer's supervisor. The engine's own loop answers, so a frozen engine does not."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from urllib.parse import urlsplit

from headrace.bridge.errors import InvalidSettings

MAX_HEAD_BYTES = 8 << 10
TIMEOUT_S = 5


def listen_for_probes(address: str) -> socket.socket:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or parts.port is None:
            raise ValueError("expected HOST:PORT")
        family = socket.AF_INET6 if ":" in parts.hostname else socket.AF_INET
        return socket.create_server((parts.hostname, parts.port), family=family)
    except (OSError, ValueError) as error:
        raise InvalidSettings(f"--probes: cannot listen on {address}: {error}") from error


async def serve_probes(listener: socket.socket, is_ready: Callable[[], Awaitable[bool]]) -> asyncio.Server:
    async def status_of(head: bytes) -> HTTPStatus:
        if head.startswith(b"GET /live "):
            return HTTPStatus.OK
        if head.startswith(b"GET /ready "):
            return HTTPStatus.OK if await is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
        return HTTPStatus.NOT_FOUND

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(TIMEOUT_S):
                status = await status_of(await reader.readuntil(b"\r\n\r\n"))
            writer.write(f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Length: 0\r\n\r\n".encode())

    return await asyncio.start_server(answer, sock=listener, limit=MAX_HEAD_BYTES)

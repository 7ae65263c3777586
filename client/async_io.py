"""Drives exchanges on an asyncio loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

import httpx

from headrace.bridge.errors import HeadraceError
from headrace.bridge.results import Chunk
from headrace.client.call_sockets import CallSocket, OpenSockets
from headrace.client.endpoint import Endpoint
from headrace.client.exchanges import Exchange, Item

AsyncCallSocket = CallSocket[asyncio.Event]


class AsyncDriver:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.sockets = OpenSockets()
        self._http = httpx.AsyncClient(**endpoint.http_options())  # no pool: a connection serves only one loop

    async def items(
        self, exchange: Exchange[Item], call_socket: AsyncCallSocket | None = None
    ) -> AsyncGenerator[Item | None, None]:
        """`None` says that the server has accepted an attempt. They end early only if `call_socket` is cut."""
        call_socket = call_socket or CallSocket(asyncio.Event())
        with self.sockets.holding(call_socket):
            while not call_socket.was_cut.is_set():
                try:
                    request = self._http.build_request(
                        **exchange.attempt(), extensions={"trace": call_socket.trace_async}
                    )
                    response = await self._http.send(request, stream=True)
                    try:
                        if exchange.begin(response):
                            yield None
                        async for data in response.aiter_bytes():
                            for item in exchange.feed(data):
                                yield item
                            if exchange.is_over:
                                return
                        yield exchange.finish()
                        return
                    finally:
                        exchange.end()
                        call_socket.hang_up()
                        await response.aclose()
                except (httpx.RequestError, HeadraceError) as error:
                    if not call_socket.was_cut.is_set():
                        await _sleep(exchange.pause_after(error), call_socket)
            self.sockets.check()

    async def collect(self, exchange: Exchange[Item]) -> list[Item]:
        return [item async for item in self.items(exchange) if item is not None]


async def _sleep(pause_s: float, call_socket: AsyncCallSocket) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(pause_s):
            await call_socket.was_cut.wait()


class AsyncStream:
    """The chunks of an answer. Awaiting or entering it sends the request, and raises a refusal; so does iterating."""

    def __init__(self, driver: AsyncDriver, exchange: Exchange[Chunk]) -> None:
        self._call_socket = CallSocket(asyncio.Event())
        self._items = driver.items(exchange, self._call_socket)
        self._has_started = self._is_closed = False

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        self._has_started = True
        while not self._is_closed:
            if chunk := await anext(self._items):
                return chunk
        await self._items.aclose()
        raise StopAsyncIteration

    async def close(self) -> None:
        """Safe from any task; a reader that is waiting stops."""
        self._is_closed = True
        self._call_socket.cut()
        with contextlib.suppress(RuntimeError):  # that reader is inside it, and leaves by itself
            await self._items.aclose()

    aclose = close

    async def __aenter__(self) -> Self:
        if not self._has_started:
            self._has_started = True
            await anext(self._items, None)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

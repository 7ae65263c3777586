"""Starting a replica's workers on a Ray cluster. Ray itself is imported only by the driver, a child process."""

import asyncio
import contextlib
import hmac
import importlib.util
import logging
import secrets
import socket
from collections import deque
from collections.abc import AsyncIterator

from headrace.bridge.children import EXIT_TIMEOUT_S
from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.bridge.wire import READ_BYTES, Unframer, frame
from headrace.engine.checkpoints.spec import Report
from headrace.engine.replicas.launch import NUM_LINES_KEPT, RankProcess, describe_exit, launch_locally
from headrace.engine.replicas.ray.protocol import (
    TOKEN_BYTES,
    Kill,
    News,
    Notice,
    Order,
    Place,
    Placed,
    Refusal,
    Seat,
    Start,
)
from headrace.engine.system import listen_on

logger = logging.getLogger("headrace")

DRIVER_MODULE = "headrace.engine.replicas.ray.driver"
START_TIMEOUT_S = 60  # beyond ray_timeout: for joining the cluster and starting processes
GREETING_TIMEOUT_S = 5


class RayDriver:
    """The engine's end of the driver process."""

    def __init__(self, process: RankProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._unframer: Unframer[Notice] = Unframer(Notice)
        self._notices: deque[Notice] = deque()

    def send(self, order: Order) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(order))

    async def receive(self) -> Placed | News:
        """Raises ModelError if the driver gives up or ends."""
        with contextlib.suppress(ConnectionError):
            while not self._notices and (data := await self._reader.read(READ_BYTES)):
                self._notices += self._unframer.feed(data)
        if not self._notices:
            code, output = await self._process.end()
            raise ModelError(f"Ray's driver {describe_exit(code)}. Check the cluster with `ray status`.\n{output}")
        if isinstance(notice := self._notices.popleft(), Refusal):
            raise ModelError(notice.message)
        return notice


class RemoteProcess:
    def __init__(self, driver: RayDriver, rank: int, seat: Seat) -> None:
        self.pid = 0
        self.host, self.gpu_index = seat.host, seat.gpu_index
        self.connection: socket.socket
        self.has_ended = asyncio.Event()
        self._driver = driver
        self._news = News(rank)
        self._was_killed = False
        self._last_output: deque[str] = deque(maxlen=NUM_LINES_KEPT)

    def note(self, news: News) -> None:
        self._news, self.pid = news, news.pid or self.pid
        for line in news.output:
            self._last_output.append(line)
            logger.warning("worker %d on %s: %s", self.pid, self.host, line)
        if news.has_ended:
            self.has_ended.set()

    def activity(self) -> object:
        return self._news.activity

    async def end(self) -> tuple[int | None, str]:
        if not self._was_killed:
            self._was_killed = True
            self._driver.send(Kill(self._news.rank))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.has_ended.wait(), EXIT_TIMEOUT_S)
        return self._news.exit_code, "\n".join(self._last_output)


class RayLauncher:
    def __init__(self, settings: EngineSettings, report: Report) -> None:
        self._settings = settings
        self._report = report
        # Settled by the first launch, so that a cluster which has lost its GPUs does not go on with CPUs.
        self._on_gpus = None if settings.device == "auto" else settings.device == "cuda"

    @contextlib.asynccontextmanager
    async def launch(self, count: int) -> AsyncIterator[list[RankProcess]]:
        if not importlib.util.find_spec("ray"):
            raise ModelError('ray_address is set, but Ray is not installed. Run `pip install "headrace[ray]"`.')
        address, limit_s = self._settings.ray_address, self._settings.ray_timeout + START_TIMEOUT_S
        self._report(f"placing {count} ranks on the Ray cluster at {address}")
        async with launch_locally(1, DRIVER_MODULE) as (process,), contextlib.AsyncExitStack() as stack:
            reader, writer = await asyncio.open_connection(sock=process.connection)
            stack.callback(writer.transport.abort)
            driver = RayDriver(process, reader, writer)
            try:
                ranks = await asyncio.wait_for(self._start(driver, stack), limit_s)
            except TimeoutError:
                raise ModelError(
                    f"The Ray cluster at {address} started no workers within {limit_s:g} s. "
                    "Check the address, and the cluster with `ray status`."
                ) from None
            stack.callback(asyncio.create_task(_follow(driver, ranks)).cancel)
            try:
                yield list(ranks)
            finally:
                await asyncio.gather(*(rank.end() for rank in ranks))

    async def _start(self, driver: RayDriver, stack: contextlib.AsyncExitStack) -> list[RemoteProcess]:
        driver.send(Place(self._settings, self._on_gpus))
        while not isinstance(placed := await driver.receive(), Placed):
            pass
        self._on_gpus = placed.seats[0].gpu_index is not None
        ranks = [RemoteProcess(driver, rank, seat) for rank, seat in enumerate(placed.seats)]
        tokens = [secrets.token_bytes(TOKEN_BYTES) for _ in ranks]
        with listen_on(placed.engine_host) as listener:
            driver.send(Start(listener.getsockname()[1], tokens))
            # News comes once every rank has connected, and a failure to connect comes in its place.
            while not all(rank.pid or rank.has_ended.is_set() for rank in ranks):
                await _pass_news(driver, ranks)
            connections = await admit(listener, tokens)
        for rank, connection in zip(ranks, connections, strict=True):
            rank.connection = stack.enter_context(connection)
        return ranks


async def admit(listener: socket.socket, tokens: list[bytes]) -> list[socket.socket]:
    """The connection that opens with each token. Any other is closed, and holds up none."""
    loop = asyncio.get_running_loop()
    arrivals: list[asyncio.Future[socket.socket]] = [loop.create_future() for _ in tokens]

    async def greet(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            greeting = b""
            async with asyncio.timeout(GREETING_TIMEOUT_S):
                while (missing := TOKEN_BYTES - len(greeting)) and (data := await loop.sock_recv(connection, missing)):
                    greeting += data
            for token, arrival in zip(tokens, arrivals, strict=True):
                if hmac.compare_digest(greeting, token) and not arrival.done():
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arrival.set_result(connection.dup())

    async def accept() -> None:
        async with asyncio.TaskGroup() as greetings:
            while True:
                connection, _ = await loop.sock_accept(listener)
                greetings.create_task(greet(connection))

    listener.setblocking(False)
    async with asyncio.TaskGroup() as group:
        accepting = group.create_task(accept())
        connections = await asyncio.gather(*arrivals)
        accepting.cancel()
    return connections


async def _pass_news(driver: RayDriver, ranks: list[RemoteProcess]) -> None:
    if isinstance(news := await driver.receive(), News):
        ranks[news.rank].note(news)


async def _follow(driver: RayDriver, ranks: list[RemoteProcess]) -> None:
    try:
        while True:
            await _pass_news(driver, ranks)
    except ModelError as error:  # Ray ends the workers of a lost driver, and the group notices that
        logger.error("%s", error.message)
        for rank in ranks:
            rank.has_ended.set()

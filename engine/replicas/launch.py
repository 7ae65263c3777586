"""Starting a replica's worker processes on this host."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections import deque
from collections.abc import AsyncIterator
from typing import Protocol

import psutil

from headrace.bridge.children import EXIT_TIMEOUT_S, detached, module_command
from headrace.bridge.wire import READ_BYTES
from headrace.engine.system import activity_of

logger = logging.getLogger("headrace")

NUM_LINES_KEPT = 60
WORKER_MODULE = "headrace.engine.worker.main"


class RankProcess(Protocol):
    """A running `headrace.engine.worker.main`, however it was launched."""

    pid: int
    host: str  # the address at which the other ranks reach it
    gpu_index: int | None  # if the launcher chose its GPU
    connection: socket.socket

    def activity(self) -> object:
        """A value that changes while the process computes or reads."""

    async def end(self) -> tuple[int | None, str]:
        """Kill it if it lives, and wait, as its successor needs the memory. Gives its exit code and last output."""


class LocalProcess:
    def __init__(self, process: asyncio.subprocess.Process, connection: socket.socket) -> None:
        self.pid = process.pid
        self.host = "127.0.0.1"
        self.gpu_index: int | None = None
        self.connection = connection
        self._process = process
        self._last_output: deque[str] = deque(maxlen=NUM_LINES_KEPT)
        self._relay = asyncio.create_task(self._relay_output())

    def activity(self) -> object:
        return activity_of(self.pid)

    async def end(self) -> tuple[int | None, str]:
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self.pid).kill()  # asyncio's own kill would reap it and lose the cause of death
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_TIMEOUT_S):
                await self._process.wait()
                await asyncio.wait([self._relay])
        self._relay.cancel()
        return self._process.returncode, "\n".join(self._last_output)

    async def _relay_output(self) -> None:
        while self._process.stdout and (output := await self._process.stdout.read(READ_BYTES)):
            for line in filter(None, output.decode(errors="replace").splitlines()):
                self._last_output.append(line)
                logger.warning("worker %d: %s", self.pid, line)


@contextlib.asynccontextmanager
async def launch_locally(count: int, module: str = WORKER_MODULE) -> AsyncIterator[list[RankProcess]]:
    """Each process gets its end of the connection as its only argument."""
    processes: list[RankProcess] = []
    with contextlib.ExitStack() as sockets:
        try:
            for _ in range(count):
                ours, theirs = map(sockets.enter_context, socket.socketpair())
                theirs.set_inheritable(True)
                process = await asyncio.create_subprocess_exec(
                    *detached(module_command(module, theirs.fileno()), theirs.fileno()),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    close_fds=False,
                )
                theirs.close()
                processes.append(LocalProcess(process, ours))
            yield processes
        finally:
            await asyncio.gather(*(process.end() for process in processes))


def describe_exit(code: int | None) -> str:
    if code is None:
        return "was lost"
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was ended by {name}" + (", perhaps for lack of memory" if -code == signal.SIGKILL else "")

"""The engine's end of one worker process, with the watchdog that judges its progress."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Self

import psutil

from headrace.bridge.children import module_command
from headrace.bridge.wire import READ_BYTES, Unframer, frame
from headrace.engine.models.spec import Report
from headrace.engine.worker.protocol import Command, Fault, Progress, Ready, Reply, Sampled

logger = logging.getLogger("headrace")

TICK_S = 0.25
LOAD_STAGE_TIMEOUT_S = 900
EXIT_TIMEOUT_S = 5


class WorkerLost(Exception):
    def __init__(self, fault: Fault, *, stalled: bool = False) -> None:
        super().__init__(fault.summary)
        self.fault = fault
        self.stalled = stalled


class Worker(asyncio.Protocol):
    def __init__(self, process: asyncio.subprocess.Process, limit_s: float, report: Report, wake: Callable[[], None]):
        self.pid = process.pid
        self.limit_s = limit_s  # of silence
        self._process = process
        self._report = report
        self._wake = wake
        self._unframer: Unframer[Reply] = Unframer(Reply)
        self._replies: asyncio.Queue[Ready | Sampled | Fault | None] = asyncio.Queue()
        self._transport: asyncio.Transport
        self._last_output: deque[str] = deque(maxlen=60)
        self._is_loading = True
        self._silence_s = self._stage_s = 0.0
        self._stall = ""
        self._relay = asyncio.create_task(self._relay_output())

    @classmethod
    @contextlib.asynccontextmanager
    async def started(cls, limit_s: float, report: Report, wake: Callable[[], None]) -> AsyncIterator[Self]:
        """`wake` is called if the worker goes away."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *module_command("headrace.engine.worker.main", theirs.fileno()),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the engine, which drains
                )
            worker = cls(process, limit_s, report, wake)
            try:
                worker._transport, _ = await asyncio.get_running_loop().create_unix_connection(
                    lambda: worker, sock=ours
                )
                watchdog = asyncio.create_task(worker._watch())
                try:
                    yield worker
                finally:
                    watchdog.cancel()
                    worker._transport.abort()
            finally:
                await worker._end()

    @property
    def has_spoken(self) -> bool:
        return not self._replies.empty()

    def send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    async def receive(self) -> Ready | Sampled | Fault:
        """The only fault returned is running out of memory in a step; any other raises `WorkerLost`."""
        reply = await self._replies.get()
        if reply is None:
            await self._end()
            summary = self._stall or _describe_exit(self._process.returncode)
            raise WorkerLost(Fault("crash", summary, "\n".join(self._last_output)), stalled=bool(self._stall))
        if isinstance(reply, Fault) and (reply.kind != "memory" or self._is_loading):
            raise WorkerLost(reply)
        self._is_loading = False
        return reply

    def data_received(self, data: bytes) -> None:
        self._silence_s = 0.0
        for reply in self._unframer.feed(data):
            if not isinstance(reply, Progress):
                self._replies.put_nowait(reply)
            elif reply.detail:
                self._stage_s = 0.0
                self._report(reply.detail)

    def connection_lost(self, exc: Exception | None) -> None:
        self._replies.put_nowait(None)
        self._wake()

    async def _watch(self) -> None:
        """Counts its own ticks, not the clock, so that a pause of the whole machine accuses nobody."""
        activity = None
        while not self._stall:
            await asyncio.sleep(TICK_S)
            self._silence_s += TICK_S
            if self._is_loading:
                self._stage_s += TICK_S
                before, activity = activity, _activity(self.pid)
                if activity != before:  # importing and compiling hold the GIL, which silences the pulse
                    self._silence_s = 0.0
                if self._stage_s > LOAD_STAGE_TIMEOUT_S:
                    self._stall = f"the worker's load did not advance for {LOAD_STAGE_TIMEOUT_S} s"
            if self._silence_s > self.limit_s:
                self._stall = f"the worker made no progress for {self.limit_s:.1f} s"
        self._transport.abort()

    async def _relay_output(self) -> None:
        while self._process.stdout and (output := await self._process.stdout.read(READ_BYTES)):
            for line in filter(None, output.decode(errors="replace").splitlines()):
                self._last_output.append(line)
                logger.warning("worker %d: %s", self.pid, line)

    async def _end(self) -> None:
        """Wait for the exit, because its successor needs the memory."""
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                psutil.Process(self.pid).kill()  # asyncio's own kill would reap it and lose the cause of death
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_TIMEOUT_S):
                await self._process.wait()
                await asyncio.wait([self._relay])
        self._relay.cancel()


def _activity(pid: int) -> object:
    """A value that changes while the process computes or reads."""
    try:
        process = psutil.Process(pid)
        return object() if process.status() == psutil.STATUS_DISK_SLEEP else process.cpu_times()
    except psutil.Error:
        return None


def _describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"the worker exited with status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"the worker was ended by {name}" + (", perhaps for lack of memory" if -code == signal.SIGKILL else "")

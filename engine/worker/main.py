"""The worker process: load, then run steps until the engine goes away."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from headrace.bridge.errors import ModelError
from headrace.bridge.wire import Unframer, frame
from headrace.engine.worker.protocol import Command, Fault, Load, Progress, Reply

PULSE_S = 0.25
PR_SET_PDEATHSIG = 1


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self.work_done: Callable[[], int] | None = None  # set during a step

    def send(self, reply: Reply) -> None:
        with self._lock:
            self._connection.sendall(frame(reply))

    def commands(self) -> Iterator[Command]:
        unframer: Unframer[Command] = Unframer(Command)
        while True:
            yield from unframer.receive(self._connection)

    def pulse(self) -> NoReturn:
        """Tell the engine that all is well, which during a step means that the kernels advance."""
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLHUP)
        last_seen = None
        with contextlib.suppress(OSError):
            while not hang_up.poll(1000 * PULSE_S):
                work_done = self.work_done
                seen = work_done() if work_done else None
                if seen is None or seen != last_seen:
                    self.send(Progress())
                last_seen = seen
        os._exit(0)


def serve(channel: Channel) -> None:
    from headrace.engine.worker.runner import Runner  # slow, so the pulse starts first

    for command in channel.commands():
        if isinstance(command, Load):
            runner = Runner(command, lambda line: channel.send(Progress(line)))
            gc.freeze()
            gc.enable()
            channel.send(runner.ready)
            continue
        channel.work_done = runner.progress
        try:
            reply: Reply = runner.run(command)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            reply = describe(error)
        channel.work_done = None
        channel.send(reply)


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or "can't allocate memory" in str(error)


def describe(error: Exception) -> Fault:
    if isinstance(error, ModelError):
        return Fault("model", error.message)
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:500]}"
    details = "".join(traceback.format_exception(error))
    summary, details = (text.encode(errors="backslashreplace").decode() for text in (summary, details))
    return Fault("memory" if is_out_of_memory(error) else "crash", summary, details)


def main() -> NoReturn:
    if sys.platform == "linux":  # unlike the pulse, this also ends a stopped process
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    gc.disable()  # collections take a quarter of the time that torch's import does
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    threading.Thread(target=channel.pulse, daemon=True).start()
    try:
        serve(channel)
    except Exception as error:
        with contextlib.suppress(OSError):
            channel.send(describe(error))
    os._exit(1)  # a broken device can hang the interpreter's clean-up


if __name__ == "__main__":
    main()

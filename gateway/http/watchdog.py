"""Acts when a wait lasts too long. A socket's own timeout cannot: it starts again with each byte that trickles in."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

TICK_S = 0.25
IDLE_TICKS = 40  # after which its thread ends


@dataclass(eq=False, slots=True)
class Alarm:
    due: float
    action: Callable[[], None]


class Watchdog:
    """One thread, or greenlet, watches all alarms. It takes no lock, as gevent may patch after it was made."""

    def __init__(self) -> None:
        self._alarms: dict[Alarm, bool] = {}
        self._threads: dict[int, object] = {}  # a token for the one that runs, by pid

    def set(self, timeout_s: float, action: Callable[[], None]) -> Alarm:
        alarm = Alarm(time.monotonic() + timeout_s, action)
        self._alarms[alarm] = True
        self._start()
        return alarm

    def clear(self, alarm: Alarm) -> bool:
        """False if it has gone off."""
        return self._alarms.pop(alarm, False)

    def _start(self) -> None:
        pid, token = os.getpid(), object()
        if self._threads.setdefault(pid, token) is token:
            try:
                threading.Thread(target=self._run, args=[pid], name="headrace-watchdog", daemon=True).start()
            except RuntimeError:  # No thread is to be had, so the next alarm tries again.
                del self._threads[pid]

    def _run(self, pid: int) -> None:
        num_idle_ticks = 0
        while num_idle_ticks < IDLE_TICKS:
            time.sleep(TICK_S)
            if os.getpid() != pid:  # a greenlet lives on in a forked child
                return
            num_idle_ticks = 0 if self._alarms else num_idle_ticks + 1
            now = time.monotonic()
            for alarm in self._alarms.copy():
                if alarm.due <= now and self.clear(alarm):
                    alarm.action()
        del self._threads[pid]
        if self._alarms:  # set while this thread was leaving
            self._start()


def stop_reading(connection: socket.socket) -> None:
    """Wakes whoever reads it, and lets no later read wait. A response can still be sent, unless it is under TLS."""
    is_tls = hasattr(connection, "cipher")  # After any shutdown, Python would send on it in the clear.
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR if is_tls else socket.SHUT_RD)


def hang_up(connection: socket.socket) -> None:
    """A reader sees the stream end. gevent's wrapper would raise an error in it instead, which gunicorn logs."""
    with contextlib.suppress(OSError):
        getattr(connection, "_sock", connection).shutdown(socket.SHUT_RDWR)

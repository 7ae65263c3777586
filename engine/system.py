"""What workers and their launchers ask of the operating system."""

import ctypes
import signal
import socket
import sys
import time

import psutil

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Unlike watching a connection, this also ends a stopped process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def listen_on(host: str) -> socket.socket:
    """On a free port of that one address."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def activity_of(pid: int) -> float:
    """A number that changes while the process computes or reads."""
    try:
        process = psutil.Process(pid)
        return time.monotonic() if process.status() == psutil.STATUS_DISK_SLEEP else sum(process.cpu_times())
    except psutil.Error:
        return 0.0

"""Which other processes belong with this one, if it runs under gunicorn."""

import os
import sys

import psutil


def server_group() -> int:
    """gunicorn's masters and workers keep their process group through HUP and USR2. 0 for any other program."""
    is_gunicorn = "gunicorn.arbiter" in sys.modules and os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    return os.getpgrp() if is_gunicorn else 0


def is_fellow_worker(pid: int) -> bool:
    """Whether it is a worker of this one's master, and not one that a reload has replaced."""
    if os.environ.get("GUNICORN_PID") == str(os.getppid()):  # this is the new master after USR2
        return False
    # The master's table as it was at our fork. Each HUP gives the application a new configuration.
    earlier = sys.modules["gunicorn.arbiter"].Arbiter.WORKERS.get(pid)
    if earlier and earlier.cfg is not earlier.app.cfg:
        return False
    try:
        return os.getpgid(pid) == os.getpgrp() and psutil.Process(pid).ppid() == os.getppid()
    except psutil.Error:
        return False

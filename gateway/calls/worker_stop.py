"""Ends open requests with an error before gunicorn ends their worker, which would close them without a word.

It needs no hook in gunicorn's configuration and sets no signal handler, so it also serves an app that has neither.
"""

import contextlib
import inspect
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

logger = logging.getLogger("headrace")

CUT_MARGIN_S = 2  # before the end of `graceful_timeout`, for the errors to be written
FLUSH_TIMEOUT_S = 1.5
LAST_RESORT_AFTER_S = 0.5  # by then every request that waits for the model itself has looked at `is_due`
POLL_S = 0.1


class WorkerStop:
    """One for each gunicorn worker, which holds it."""

    def __init__(self, worker: Any) -> None:
        self.last_resort: Callable[[], None] = lambda: None  # for views that wait in other threads
        self._worker = worker
        self._requests: WeakSet[Any] = WeakSet()  # whose responses are not yet written
        self._cut_at: float | None = None

    @property
    def is_due(self) -> bool:
        return self._cut_at is not None

    @classmethod
    def of(cls, worker: Any) -> Self:
        candidate = cls(worker)  # `setdefault` settles a race between threads
        stop: Self = vars(worker).setdefault("headrace_stop", candidate)
        if stop is candidate:
            stop._start()
        return stop

    @classmethod
    def of_this_request(cls) -> Self | None:
        """WSGI does not name the worker, but it is the one that called the app."""
        frame = inspect.currentframe()
        while frame:
            if frame.f_code.co_name in ("handle_request", "handle_http2_request"):
                worker, request = frame.f_locals.get("self"), frame.f_locals.get("req")
                if request and hasattr(worker, "alive") and hasattr(worker, "cfg"):
                    stop = cls.of(worker)
                    stop._requests.add(request)  # it may have begun before the hooks were set
                    return stop
            frame = frame.f_back
        return None

    def _start(self) -> None:
        config = self._worker.cfg
        pre_request, post_request = config.pre_request, config.post_request
        worker_int, worker_abort, worker_exit = config.worker_int, config.worker_abort, config.worker_exit

        def before_request(worker: Any, request: Any) -> None:
            pre_request(worker, request)
            self._requests.add(request)

        def after_request(worker: Any, request: Any, environ: dict[str, Any], response: Any) -> None:
            self._requests.discard(request)
            post_request(worker, request, environ, response)

        def at_quit(worker: Any) -> None:
            worker_int(worker)
            self._cut()

        def at_abort(worker: Any) -> None:
            worker_abort(worker)
            self._cut()

        def at_exit(master: Any, worker: Any) -> None:
            self._cut()
            worker_exit(master, worker)

        config.set("pre_request", before_request)
        config.set("post_request", after_request)
        config.set("worker_int", at_quit)
        if self._is_async:
            config.set("worker_exit", at_exit)
        elif hasattr(self._worker, "tpool"):  # Its threads outlive its exit, until the master's `timeout` aborts it.
            config.set("worker_abort", at_abort)
        threading.Thread(target=self._watch, name="headrace-stop", daemon=True).start()

    @property
    def _is_async(self) -> bool:
        return hasattr(self._worker, "timeout_ctx")

    def _watch(self) -> None:
        """A master that stops kills every worker after `graceful_timeout`. Otherwise only an async one keeps to it."""
        listeners = _socket_names(self._worker.sockets)
        while self._worker.alive:
            time.sleep(POLL_S)
        grace_s = self._worker.cfg.graceful_timeout
        deadline = time.monotonic() + grace_s - LAST_RESORT_AFTER_S if self._is_async else math.inf
        while time.monotonic() < deadline:
            if self._is_master_stopping(listeners):
                deadline = min(deadline, time.monotonic() + max(grace_s - CUT_MARGIN_S, grace_s / 3))
            time.sleep(POLL_S)
        self._cut()

    def _is_master_stopping(self, listeners: set[str]) -> bool:
        """It closes its sockets first. Where that cannot be seen, any stop but for `max_requests` may be its."""
        worker = self._worker
        with contextlib.suppress(OSError):
            if listeners and not worker.cfg.reuse_port:
                return listeners.isdisjoint(_open_names(worker.ppid))
        return bool(worker.nr < worker.max_requests)

    def _cut(self) -> None:
        """Ctrl-C may get here three times, and waits only once."""
        if self._requests and not self.is_due:
            logger.warning("the web worker is stopping, and cuts off %d open requests", len(self._requests))
        began = self._cut_at = self._cut_at or time.monotonic()
        self._wait_for_responses(began + LAST_RESORT_AFTER_S)
        if self._requests:
            self.last_resort()
            self._wait_for_responses(began + FLUSH_TIMEOUT_S)

    def _wait_for_responses(self, deadline: float) -> None:
        while self._requests and time.monotonic() < deadline:
            time.sleep(POLL_S / 5)


def _socket_names(sockets: list[Any]) -> set[str]:
    """As /proc shows them in every process that has them."""
    with contextlib.suppress(OSError, AttributeError):  # closed already
        return {f"socket:[{os.fstat(each.fileno()).st_ino}]" for each in sockets}
    return set()


def _open_names(pid: int) -> set[str]:
    names = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.add(os.readlink(link))
    return names

"""A deadline for a request's headers, which gunicorn reads before any app is called. It loads no Flask."""

import threading
from typing import Any

from gunicorn.workers.base import Worker

from headrace.gateway.http.watchdog import Alarm, Watchdog, hang_up


def limit_header_time(worker: Worker, timeout_s: float) -> None:
    """For `post_worker_init`. The time runs from the worker's `handle` to the hook `pre_request`.

    A gthread worker calls `handle` for each request. A gevent worker calls it once for a connection, and gives the
    later requests `keepalive` seconds by itself.
    """
    if not hasattr(worker, "handle"):
        return
    handle, pre_request = worker.handle, worker.cfg.pre_request
    watchdog = Watchdog()
    alarms: dict[int, Alarm] = {}  # by thread or greenlet

    def clear() -> None:
        if alarm := alarms.pop(threading.get_ident(), None):
            watchdog.clear(alarm)

    def handle_in_time(*arguments: Any) -> object:
        alarms[threading.get_ident()] = watchdog.set(timeout_s, lambda: _cut_off(*arguments))
        try:
            return handle(*arguments)
        finally:
            clear()

    def headers_arrived(worker: Worker, request: object) -> None:
        clear()
        pre_request(worker, request)

    worker.handle = handle_in_time
    worker.cfg.set("pre_request", headers_arrived)


def _cut_off(first: Any, client: Any = None, address: object = None) -> None:
    """gthread passes a connection, whose socket a TLS handshake replaces. Others pass the listener, then the socket."""
    hang_up(client or first.sock)

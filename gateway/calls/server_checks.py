"""Warnings about the web server that the app turns out to run under."""

import ipaddress
import logging
import os
import socket
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("headrace")

SYNC_WORKER_WARNING = (
    "This is gunicorn's sync worker: it serves one request at a time, and is killed when an answer takes longer "
    "than its timeout, 30 s by default. Start gunicorn with `-k gevent` or `--threads 64`."
)


def client_socket(environ: Mapping[str, Any]) -> socket.socket | None:
    return environ.get("gunicorn.socket") or environ.get("werkzeug.socket")


def exposure_warning(address: str) -> str | None:
    """For a server without authentication that listens on this IP address."""
    try:
        if ipaddress.ip_address(address).is_loopback:
            return None
    except ValueError:
        if address == "localhost":
            return None
    return (
        f"Listening on {address} without authentication: anyone who can reach it can use the model. "
        "Set HEADRACE_API_KEYS, or register a check with @llm.authenticate."
    )


class ServerChecks:
    """Each check runs once in a process, on the first request that it concerns."""

    def __init__(self) -> None:
        self._done: dict[tuple[str, int], object] = {}

    def check_worker_class(self, environ: Mapping[str, Any]) -> None:
        if "gunicorn.socket" in environ and not environ["wsgi.multithread"] and self._is_first("worker class"):
            logger.warning(SYNC_WORKER_WARNING)

    def check_exposure(self, environ: Mapping[str, Any]) -> None:
        # These two servers put the listening address in SERVER_NAME; others may copy the Host header.
        connection = client_socket(environ)
        if connection is None or connection.family == socket.AF_UNIX:
            return
        address = environ["SERVER_NAME"]
        if self._is_first(address) and (warning := exposure_warning(address)):
            logger.warning(warning)

    def _is_first(self, topic: str) -> bool:
        ticket = object()
        return self._done.setdefault((topic, os.getpid()), ticket) is ticket

"""Waiting for the hub, or for another process's download. Every wait is reported, or it would be taken for a stall."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import get_session
from huggingface_hub.utils import WeakFileLock, parse_ratelimit_headers  # type: ignore[attr-defined]

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.spec import Report

MAX_ATTEMPTS = 5
MAX_WAIT_S = 330  # the hub counts requests in windows of five minutes
POLL_S = 1.0

Result = TypeVar("Result")


class _Busy(Exception):
    """Not an HTTP error, so it passes huggingface_hub's own retries, which wait in silence."""

    def __init__(self, status: int, wait_s: int | None) -> None:
        self.status, self.wait_s = status, wait_s


def with_retries(name: str, report: Report, download: Callable[[], Result]) -> Result:
    """Runs `download` again while the hub answers "too many requests", or its API fails."""
    hooks, attempt = get_session().event_hooks["response"], 0
    hooks.append(_raise_if_busy)
    try:
        while True:
            attempt += 1
            try:
                return download()
            except _Busy as busy:
                status, wait_s = busy.status, 2**attempt if busy.wait_s is None else busy.wait_s
            if attempt == MAX_ATTEMPTS or wait_s > MAX_WAIT_S:
                raise ModelError(
                    f"cannot download {name}: the hub answered {status} to attempt {attempt}, and may be tried again "
                    f"in {wait_s} s; for a higher limit on requests, set HF_TOKEN"
                )
            for left_s in range(wait_s, 0, -1):
                report(f"waiting for the hub: it answered {status}, and is asked again in {left_s} s")
                time.sleep(1)
    finally:
        hooks.remove(_raise_if_busy)


def _raise_if_busy(response: Any) -> None:
    if response.status_code == 429 or (response.status_code >= 500 and "/api/" in response.url.path):
        asked, limit = response.headers.get("Retry-After", ""), parse_ratelimit_headers(response.headers)
        reset_s = limit.reset_in_seconds + 1 if limit and not limit.remaining else None
        raise _Busy(response.status_code, int(asked) if asked.isdecimal() else reset_s)


@contextmanager
def watching_downloads(repository: Path, on_growth: Callable[[], None]) -> Iterator[None]:
    """A file that another process is fetching is locked, and its growth is all the progress that there is to see."""
    is_over = threading.Event()

    def watch() -> None:
        last_written = -math.inf
        while not is_over.wait(POLL_S):
            with suppress(OSError):
                written = max((path.stat().st_mtime for path in _drafts(repository)), default=last_written)
                if written > last_written:
                    last_written = written
                    on_growth()

    watcher = threading.Thread(target=watch, name="headrace-downloads", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def remove_abandoned_drafts(repository: Path) -> None:
    """huggingface_hub names each download's file anew, so nothing else would ever use or remove a killed one's."""
    for path in _drafts(repository):
        etag, _, ending = path.name.partition(".")
        lock = repository.parent / ".locks" / repository.name / f"{etag}.lock"
        if ending != "incomplete":  # older versions resume a file of that name
            with suppress(OSError), WeakFileLock(lock, timeout=0.1):
                path.unlink()


def _drafts(repository: Path) -> list[Path]:
    return list(repository.glob("blobs/*.incomplete"))

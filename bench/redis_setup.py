"""A Redis server and its consumers, as processes that a benchmark may kill and start again."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import redis
import servers

START_TIMEOUT_S = 120


class Restartable:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def redis_server(appendfsync: str) -> Iterator[tuple[Restartable, str]]:
    """Yields the server and its URL."""
    port = servers.free_port()
    program = shutil.which("redis-server", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not program:
        raise SystemExit("redis-server is missing; `make redis-server` obtains it")
    with tempfile.TemporaryDirectory() as folder:
        options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync {appendfsync}".split()
        server, url = Restartable([program, *options, "--dir", folder, "--save", ""]), f"redis://127.0.0.1:{port}"
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _answers(url) and time.monotonic() < deadline:
                time.sleep(0.05)
            yield server, url
        finally:
            server.kill()


def _answers(url: str) -> bool:
    with suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
        return bool(client.ping())
    return False


@contextmanager
def consumers(count: int, model: str, url: str, flags: Sequence[str] = ()) -> Iterator[list[Restartable]]:
    command = [sys.executable, "-P", "-m", "headrace", "engine", model, "--redis", url, *flags]
    started = [Restartable(command) for _ in range(count)]
    try:
        yield started
    finally:
        for consumer in started:
            consumer.kill()

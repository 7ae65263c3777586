"""Clients that send a command again when its connection is dropped while Redis itself is there."""

import asyncio
import queue
import socket
import ssl
import time
from typing import Any

import redis
import redis.asyncio

PATIENCE_S = 5.0  # for one command, as long as it may wait for a reply
PAUSE_S = 0.005
# No connection came about, so another try would only delay the error.
_NOT_CONNECTED = (
    *(ConnectionRefusedError, FileNotFoundError, PermissionError, socket.gaierror, ssl.SSLCertVerificationError),
    *(queue.Empty, TimeoutError),  # the pool had none free
)


def was_dropped(error: redis.RedisError) -> bool:
    """The subclasses of `ConnectionError` are refusals, such as of the password."""
    return type(error) is redis.ConnectionError and not isinstance(error.__context__, _NOT_CONNECTED)


def _may_repeat(command: str, error: redis.RedisError, began: float) -> bool:
    """A blocking read may be dropped any number of times without a fault, so its caller repeats it."""
    return command != "XREAD" and was_dropped(error) and time.monotonic() - began < PATIENCE_S


class ReconnectingRedis(redis.Redis):
    def execute_command(self, *args: Any, **options: Any) -> Any:
        began = time.monotonic()
        while True:
            try:
                return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
            except redis.RedisError as error:
                if not _may_repeat(args[0], error, began):
                    raise
            time.sleep(PAUSE_S)


class AsyncReconnectingRedis(redis.asyncio.Redis):
    async def execute_command(self, *args: Any, **options: Any) -> Any:
        began = time.monotonic()
        while True:
            try:
                return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
            except redis.RedisError as error:
                if not _may_repeat(args[0], error, began):
                    raise
            await asyncio.sleep(PAUSE_S)

"""Reaching Redis: connections, scripts, key names, and its errors in our words."""

import contextlib
import queue
from collections.abc import Iterator
from importlib import resources
from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from headrace.bridge.errors import EngineUnreachable, InvalidSettings
from headrace.bridge.settings import Settings

CONNECT_TIMEOUT_S = 2
SOCKET_TIMEOUT_S = 5
BLOCK_MS = 1000
MAX_CONNECTIONS = 32


def key_prefix(settings: Settings) -> str:
    return f"headrace:{{{quote(settings.queue_name, safe='/')}}}:"


def script_source(name: str) -> str:
    """The script's own first line, which holds its flags, then what all scripts share, then its body."""
    folder = resources.files("headrace.bridge.redis") / "lua"
    flags, _, body = (folder / f"{name}.lua").read_text().partition("\n")
    return "\n".join([flags, (folder / "common.lua").read_text(), (folder / "batches.lua").read_text(), body])


def open_pool(pool_class: Any, retry: object, settings: Settings) -> Any:
    """The library's own retries are off: a command whose answer was lost may have run."""
    try:
        pool = pool_class.from_url(
            settings.bridge,
            protocol=2,
            retry=retry,
            retry_on_error=[redis.ReadOnlyError],  # only reconnects: after a failover the name leads elsewhere
            max_connections=MAX_CONNECTIONS,
            timeout=SOCKET_TIMEOUT_S,
            socket_connect_timeout=CONNECT_TIMEOUT_S,
        )
        # Set afterwards, since a URL that is shared with other software may say otherwise.
        pool.connection_kwargs.update(decode_responses=False, socket_timeout=SOCKET_TIMEOUT_S)
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, redis.RedisError):
        # The cause may quote the password.
        raise InvalidSettings("bridge: not a valid Redis URL; percent-encode any password", param="bridge") from None
    return pool


def explain(error: redis.RedisError) -> EngineUnreachable:
    if isinstance(error, redis.exceptions.OutOfMemoryError):
        return EngineUnreachable("Redis is full (maxmemory), so it takes no new work")
    if isinstance(error, redis.ReadOnlyError):
        return EngineUnreachable("Redis is read-only; is it a replica?")
    if isinstance(error, redis.AuthenticationError):
        return EngineUnreachable("Redis refused the user name or password")
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return EngineUnreachable(f"Redis cannot be reached: {error}")
    return EngineUnreachable(f"Redis refused a command: {error}")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise explain(error) from error


def durability_warnings(info: dict[str, Any]) -> tuple[str, ...]:
    warnings = []
    if not info.get("aof_enabled", 1):
        warnings.append("Redis has no append-only file, so a restart loses jobs. Set `appendonly yes`.")
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(
            f"Redis's eviction policy {policy} can drop jobs or results. Set `maxmemory-policy noeviction`."
        )
    return tuple(warnings)


class Scripts:
    """Works for the blocking client and for the asyncio one, whose calls are then awaited."""

    def __init__(self, client: Any, settings: Settings) -> None:
        self.client = client
        self.prefix = key_prefix(settings)
        self._scripts: dict[str, Any] = {}

    def run(self, name: str, *arguments: bytes | str | float) -> Any:
        if name not in self._scripts:
            self._scripts[name] = self.client.register_script(script_source(name))
        return self._scripts[name](keys=[self.prefix], args=arguments)


def connect(settings: Settings) -> Scripts:
    """Opens no connection yet. Call it in the process that will use it, after any patching by gevent."""
    pool = open_pool(redis.BlockingConnectionPool, Retry(NoBackoff(), 0), settings)
    pool.queue_class = queue.LifoQueue  # the library's default was bound at import, perhaps before that patching
    pool.reset()
    return Scripts(redis.Redis.from_pool(pool), settings)

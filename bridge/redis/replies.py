"""Waits for what consumers send to one caller."""

from collections.abc import Callable, Iterator

import redis

from headrace.bridge.redis.reconnecting import was_dropped
from headrace.bridge.redis.server import BLOCK_MS, Scripts

MAX_ENTRIES = 64  # in one read

Entries = list[tuple[bytes, dict[bytes, bytes]]]


def follow_replies(scripts: Scripts, caller: str, is_wanted: Callable[[], bool]) -> Iterator[Entries]:
    """Raises `RedisError` unless it can go on exactly where it was."""
    key, last = f"{scripts.prefix}replies:{caller}", b"0"
    while is_wanted():
        try:
            streams = scripts.client.xread({key: last}, count=MAX_ENTRIES, block=BLOCK_MS)
        except redis.RedisError as error:
            if not was_dropped(error):
                raise
            # The new connection may lead to a Redis that has lost its last writes.
            if not scripts.client.xrange(key, last, last) and last != b"0":
                raise redis.ResponseError("EXPIRED Redis has lost replies") from error
            continue
        for _, entries in streams:
            last = entries[-1][0]
            yield entries

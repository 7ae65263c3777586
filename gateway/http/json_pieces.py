"""JSON that is written as it is made, so that a large answer never lies in memory whole."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec

from headrace.bridge.results import Logprob
from headrace.gateway.calls.packed_logprobs import PackedLogprobs

WRITE_BYTES = 1 << 16
LOGPROBS_AT_ONCE = 64
_GAP = b"\0"  # JSON has no such byte: a string escapes it


class LazyArray:
    """Its items are made `batch_size` at a time, while they are written. They may hold lazy arrays too."""

    def __init__(self, items: Iterable[object], batch_size: int) -> None:
        self._items = iter(items)
        self._batch_size = batch_size

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        separator = b""
        while batch := list(itertools.islice(self._items, self._batch_size)):
            encoded, arrays = _encode(batch)
            yield from _fill(separator + encoded[1:-1], arrays)
            separator = b","
        yield b"]"


def logprob_array(
    scores: Iterable[Logprob], describe: Callable[[Logprob], object] = lambda score: score
) -> LazyArray | list[object]:
    """Packed ones stay packed until they are written. Any others give a list, which any encoder takes."""
    described = map(describe, scores)
    return LazyArray(described, LOGPROBS_AT_ONCE) if isinstance(scores, PackedLogprobs) else list(described)


def json_pieces(data: object) -> Iterator[bytes]:
    """Each piece is whole characters."""
    return _fill(*_encode(data))


def gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins pieces into writes. Between two, other requests get their turn, which under gevent nothing else grants."""
    ready = b""
    for piece in pieces:
        if len(ready) >= WRITE_BYTES:
            yield ready
            ready = b""
            let_others_run()
        ready += piece
    yield ready


def let_others_run() -> None:
    """Not `sleep(0)`, of which gevent runs fifty before it looks at a socket."""
    time.sleep(1e-6)


def _encode(data: object) -> tuple[bytes, list[LazyArray]]:
    """Leaves a gap for each lazy array."""
    arrays: list[LazyArray] = []

    def set_aside(value: object) -> msgspec.Raw:
        if not isinstance(value, LazyArray):
            raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
        arrays.append(value)
        return msgspec.Raw(_GAP)

    return msgspec.json.encode(data, enc_hook=set_aside), arrays


def _fill(encoded: bytes, arrays: list[LazyArray]) -> Iterator[bytes]:
    first, *others = encoded.split(_GAP)
    yield first
    for lazy, after in zip(arrays, others, strict=True):
        yield from lazy.pieces()
        yield after

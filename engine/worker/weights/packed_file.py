"""A file of dataclasses and tensors: the tensors' bytes in checksummed pieces, an index, and a trailer.

Nothing is synced to disk. What a power cut spoils fails its checksum, like any other damage.
"""

import dataclasses
import math
import os
import struct
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import msgspec
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest as checksum

MAGIC = b"headrace weights 1"
PIECE_BYTES = 1 << 20  # still in the CPU's cache when it is checked
MAX_INDEX_BYTES = 64 << 20
OVERREAD_BYTES = 256  # kernels may read a little past a matrix
_TRAILER = struct.Struct(f"<QQ{len(MAGIC)}s")  # the index's length and checksum


class Unusable(Exception):
    """The file is damaged, or of another kind or version."""


class _Tensor(msgspec.Struct, array_like=True, tag=True):
    dtype: str
    shape: tuple[int, ...]


class _Instance(msgspec.Struct, array_like=True, tag=True):
    module: str
    name: str
    fields: dict[str, int]


class _Sequence(msgspec.Struct, array_like=True, tag=True):
    items: list[int]
    is_tuple: bool


# Nodes name earlier ones by their place, so that what was shared stays shared. The last is the root.
_Node = _Tensor | _Instance | _Sequence | bool | int | float | str | None


class Index(msgspec.Struct):
    key: str
    nodes: list[_Node]
    checksums: list[int]


class Contents:
    """`root` taken apart for writing. Its tensors are not copied."""

    def __init__(self, root: object) -> None:
        self._nodes: list[_Node] = []
        self._places: dict[int, int] = {}
        self._tensors: list[Tensor] = []
        self._add(root)
        self.num_bytes = sum(tensor.nbytes for tensor in self._tensors)

    def write(self, file: BinaryIO, key: str) -> None:
        checksums = []
        for piece in _pieces(self._tensors):
            checksums.append(checksum(piece))
            file.write(piece)
        index = msgspec.msgpack.encode(Index(key, self._nodes, checksums))
        file.write(index + _TRAILER.pack(len(index), checksum(index), MAGIC))

    def _add(self, value: object) -> int:
        if id(value) not in self._places:
            self._nodes.append(self._describe(value))
            self._places[id(value)] = len(self._nodes) - 1
        return self._places[id(value)]

    def _describe(self, value: Any) -> _Node:
        if isinstance(value, Tensor) and value.is_contiguous():
            self._tensors.append(value)
            return _Tensor(str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if dataclasses.is_dataclass(value):
            fields = {field.name: self._add(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return _Instance(type(value).__module__, type(value).__name__, fields)
        if type(value) in (list, tuple):
            return _Sequence([self._add(item) for item in value], isinstance(value, tuple))
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(f"cannot store a {type(value).__name__}")


def read_index(file: BinaryIO) -> Index:
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
    if end < 0:
        raise Unusable("it is truncated")
    length, expected, magic = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, end))
    if magic != MAGIC or length > min(end, MAX_INDEX_BYTES):
        raise Unusable("it is truncated, or of another format")
    index = os.pread(file.fileno(), length, end - length)
    if checksum(index) != expected:
        raise Unusable("its index is damaged")
    return msgspec.msgpack.decode(index, type=Index)


def read(
    file: BinaryIO, index: Index, take: Callable[[int], Tensor], threads: int, advance: Callable[[int], None]
) -> Any:
    """The root, its tensors read straight into bytes from `take`. `advance` gets the percentage that is done."""
    values: list[Any] = []
    for node in index.nodes:
        values.append(_build(node, values, take))
    jobs, offset = [], 0
    for piece, expected in zip(_pieces([v for v in values if isinstance(v, Tensor)]), index.checksums, strict=True):
        jobs.append((piece, offset, expected))
        offset += len(piece)

    def fill(tenth: int) -> None:
        for piece, offset, expected in jobs[len(jobs) * tenth // 10 : len(jobs) * (tenth + 1) // 10]:
            if os.preadv(file.fileno(), [piece], offset) != len(piece) or checksum(piece) != expected:
                raise Unusable(f"it is damaged near byte {offset}")

    with ThreadPoolExecutor(threads) as pool:
        for done, _ in enumerate(pool.map(fill, range(10)), 1):
            advance(10 * done)
    return values[-1]


def _build(node: _Node, values: list[Any], take: Callable[[int], Tensor]) -> object:
    match node:
        case _Tensor():
            dtype = getattr(torch, node.dtype)
            num_bytes = math.prod(node.shape) * dtype.itemsize
            return take(num_bytes + OVERREAD_BYTES)[:num_bytes].view(dtype).view(node.shape)
        case _Instance():
            kind = getattr(sys.modules.get(node.module), node.name, None)
            if not (node.module.startswith("headrace.") and isinstance(kind, type) and dataclasses.is_dataclass(kind)):
                raise Unusable(f"it holds a {node.module}.{node.name}")
            return kind(**{name: values[place] for name, place in node.fields.items()})
        case _Sequence():
            return (tuple if node.is_tuple else list)(values[place] for place in node.items)
    return node


def _pieces(tensors: list[Tensor]) -> Iterator[memoryview]:
    for tensor in tensors:
        if tensor.numel():
            data = tensor.view(-1).view(torch.uint8).numpy().data
            yield from (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))

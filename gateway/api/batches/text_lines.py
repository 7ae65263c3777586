"""Splits a text file into lines, however it was saved, holding one line at a time."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from headrace.bridge.errors import InvalidRequest, RequestTooLarge

_PADDING = " \t\n\f\v\xa0\u200b\ufeff\x1a"  # with the marks of joined files, and DOS's end of file
_BAD_BYTES = "\udc00"  # No valid text holds a lone surrogate. "surrogateescape" would raise on UTF-16.

codecs.register_error("headrace.mark", lambda error: (_BAD_BYTES, error.end))


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = bytearray()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Reads short only at the end, so that one `peek` shows the encoding."""
        while len(self._unread) < len(buffer) and (chunk := next(self._chunks, None)):
            self._unread += chunk
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        del self._unread[:size]
        return size


def read_lines(chunks: Iterable[bytes], max_bytes: int, max_blank: int) -> Iterator[tuple[int, bytes | InvalidRequest]]:
    """Each line that is not blank, as UTF-8 or as what is wrong with it, numbered as in an editor."""
    stored = io.BufferedReader(_ChunkFile(chunks))
    file = io.TextIOWrapper(stored, json.detect_encoding(stored.peek()), "headrace.mark")
    num_blank = 0
    for number, text in enumerate(iter(lambda: file.readline(max_bytes + 1), ""), 1):
        line = text.strip(_PADDING).encode(errors="replace")
        if len(line) > max_bytes or len(text.removesuffix("\n")) > max_bytes:
            yield number, RequestTooLarge(f"the line is longer than the limit of {max_bytes} bytes (max_body_bytes)")
            while text and not text.endswith("\n"):
                text = file.readline(io.DEFAULT_BUFFER_SIZE)
        elif column := text.find(_BAD_BYTES) + 1:
            encoding = file.encoding.removesuffix("-sig").upper()
            yield number, InvalidRequest(f"character {column} is not valid {encoding}; save it as UTF-8")
        elif line:
            yield number, line
        elif (num_blank := num_blank + 1) > max_blank:
            yield number, RequestTooLarge(f"the file has more than {max_blank} blank lines")
            return

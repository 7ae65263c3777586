"""Splits a text file into lines, however it was saved, holding one line at a time."""

import codecs
import itertools
import re
import sys
from collections.abc import Iterable, Iterator

from headrace.bridge.errors import InvalidRequest, RequestTooLarge

# UTF-32 comes first, because its little-endian mark begins like UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_PADDING = " \t\f\v\xa0\u200b\ufeff\x1a"  # with the marks of joined files, and DOS's end of file


def read_lines(
    chunks: Iterable[bytes], max_bytes: int, max_blank: int = sys.maxsize
) -> Iterator[tuple[int, bytes | InvalidRequest]]:
    """Each line that is not blank, as UTF-8 or as what is wrong with it, numbered as in an editor."""
    chunks, head = iter(chunks), b""
    while len(head) < 4 and (chunk := next(chunks, None)) is not None:
        head += chunk
    encoding = _encoding_of(head)
    max_stored = max_bytes * len("\n".encode(encoding))
    num_blank = 0
    for number, stored in enumerate(_split(itertools.chain([head], chunks), encoding, max_stored + 1), 1):
        try:
            line = None if len(stored) > max_stored else codecs.decode(stored, encoding).strip(_PADDING).encode()
        except UnicodeDecodeError as error:
            yield number, InvalidRequest(f"byte {error.start + 1} is not valid {encoding.upper()}; save it as UTF-8")
            continue
        if line is None or len(line) > max_bytes:
            yield number, RequestTooLarge(f"the line is longer than the limit of {max_bytes} bytes (max_body_bytes)")
        elif line:
            yield number, line
        elif (num_blank := num_blank + 1) > max_blank:
            yield number, RequestTooLarge(f"the file has more than {max_blank} blank lines")
            return


def _encoding_of(head: bytes) -> str:
    """JSON begins with ASCII, so the zero bytes around that show a wide encoding that has no mark."""
    for encoding in _WIDE_ENCODINGS:
        if re.match("[\ufeff\t-~]", head[:4].decode(encoding, "replace")):
            return encoding
    return "utf-8"


def _split(chunks: Iterable[bytes], encoding: str, keep_bytes: int) -> Iterator[bytearray]:
    """Lines end in LF, CRLF or CR. Only the first `keep_bytes` of each are kept."""
    feed, carriage_return = "\n".encode(encoding), "\r".encode(encoding)
    width, breaks = len(feed), re.compile(b"%b|%b" % (feed, carriage_return))
    line, odd_bytes, last_break = bytearray(), b"", b""
    for chunk in chunks:
        data = odd_bytes + chunk
        end = len(data) - len(data) % width
        start = position = 0
        while found := breaks.search(data, position, end):
            if found.start() % width:  # parts of two characters
                position = found.start() + 1
                continue
            line += data[start : found.start()][: keep_bytes - len(line)]
            if line or (last_break, found[0]) != (carriage_return, feed):
                yield line
            line, last_break = bytearray(), found[0]
            start = position = found.end()
        line += data[start:end][: keep_bytes - len(line)]
        odd_bytes = data[end:]
    yield line + odd_bytes

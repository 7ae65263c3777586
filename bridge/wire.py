"""Messages on a byte stream: a length, then MessagePack."""

import socket
import struct
from typing import Any, Generic, TypeVar

import msgspec

from headrace.bridge.messages import MAX_REQUEST_BYTES

Message = TypeVar("Message")

HEADER = struct.Struct("<I")
MAX_FRAME_BYTES = 4 * MAX_REQUEST_BYTES
READ_BYTES = 1 << 16


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


class Unframer(Generic[Message]):
    """Turns bytes, however they were cut, back into messages. Garbage raises `ConnectionError`."""

    def __init__(self, message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(buffer)[0]
            if end > MAX_FRAME_BYTES:
                raise ConnectionError(f"a message of {end} bytes is over the limit of {MAX_FRAME_BYTES}")
            if len(buffer) < end:
                break
            try:
                messages.append(self._decoder.decode(buffer[HEADER.size : end]))
            except (msgspec.DecodeError, RecursionError) as error:
                raise ConnectionError(f"unreadable message: {error}") from error
            del buffer[:end]
        return messages

    def receive(self, connection: socket.socket) -> list[Message]:
        """Read once. The end of the stream is a `ConnectionError` too."""
        if data := connection.recv(READ_BYTES):
            return self.feed(data)
        raise ConnectionError("the connection was closed")

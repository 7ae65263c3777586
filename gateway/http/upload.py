"""Reads a multipart form with one file, as it arrives."""

from collections.abc import Iterator

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.sansio.multipart import Data, Epilogue, Event, Field, File, MultipartDecoder, NeedData

from headrace.bridge.errors import InvalidRequest, RequestTooLarge
from headrace.gateway.http.body import READ_BYTES
from headrace.gateway.http.body_deadline import BodyTimeout

MAX_FILE_BYTES = 200 << 20
MAX_OTHER_BYTES = 1 << 18  # headers and fields
MAX_NAME_CHARS = 255


class Upload:
    """`filename` and `fields` are complete once `chunks` has ended."""

    def __init__(self) -> None:
        self.filename: str | None = None
        self.fields: dict[str, bytes] = {}

    def chunks(self) -> Iterator[bytes]:
        field, size = None, 0
        for event in _events():
            if isinstance(event, Field | File):
                field = None if event.name == "file" else event.name
                if field is None:
                    if self.filename is not None:
                        raise InvalidRequest("file: send one at a time", param="file")
                    self.filename = event.filename[:MAX_NAME_CHARS] if isinstance(event, File) else "upload"
            elif isinstance(event, Data) and field is not None:
                self.fields[field] = (self.fields.get(field, b"") + event.data)[:MAX_NAME_CHARS]
            elif isinstance(event, Data) and event.data:
                if (size := size + len(event.data)) > MAX_FILE_BYTES:
                    raise _too_large()
                yield event.data


def _events() -> Iterator[Event]:
    boundary = request.mimetype_params.get("boundary")
    if request.mimetype != "multipart/form-data" or not boundary:
        raise InvalidRequest("the body must be multipart/form-data, with the fields file and purpose")
    decoder = MultipartDecoder(boundary.encode(), MAX_OTHER_BYTES, max_parts=16)
    received = 0
    while max(received, request.content_length or 0) <= MAX_FILE_BYTES + MAX_OTHER_BYTES:
        try:
            if isinstance(event := decoder.next_event(), NeedData):
                data = request.stream.read(READ_BYTES)
                received += len(data)
                decoder.receive_data(data or None)
                continue
        except BodyTimeout:
            raise
        except RequestEntityTooLarge:
            raise RequestTooLarge("the form is over the app's MAX_CONTENT_LENGTH, or has too many fields") from None
        except Exception as error:  # Each server has its own classes for a broken body.
            raise InvalidRequest("the form is cut short or wrongly framed") from error
        if isinstance(event, Epilogue):
            return
        yield event
    raise _too_large()


def _too_large() -> RequestTooLarge:
    return RequestTooLarge(f"file: it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", param="file")

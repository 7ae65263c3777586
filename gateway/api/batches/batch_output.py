"""OpenAI's lines for a batch's answers and errors."""

from headrace.bridge.errors import ErrorRecord
from headrace.gateway.http.json_pieces import json_pieces
from headrace.gateway.http.openapi import Json

ID_PREFIX = "batch_req_"
LINE_OPENING = b'{"id":"%b' % ID_PREFIX.encode()


def answer_line(request_id: str, custom_id: str, body: Json, num_restarts: int = 0) -> bytes:
    response: Json = {"status_code": 200, "request_id": request_id, "body": body}
    if num_restarts:
        response["restarts"] = num_restarts
    return _line(request_id, custom_id, response, None)


def error_line(request_id: str, custom_id: str, number: int, error: ErrorRecord) -> bytes:
    cause = {"code": error.code, "message": error.message, "param": error.param, "line": number}
    return _line(request_id, custom_id, None, cause)


def _line(request_id: str, custom_id: str, response: Json | None, error: Json | None) -> bytes:
    fields = {"id": ID_PREFIX + request_id, "custom_id": custom_id, "response": response, "error": error}
    line = b"".join(json_pieces(fields))
    for character in "\x85\u2028\u2029":  # Python's `splitlines` would break the line there.
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line + b"\n"

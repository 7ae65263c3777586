"""JSON responses, written without the host app's JSON provider, and errors in OpenAI's shape."""

import itertools
import math
import re
from typing import Any

from flask import Response

from headrace.bridge.errors import HeadraceError, Unauthorized
from headrace.gateway.http.json_pieces import gathered, json_pieces

MAX_WRITES_AHEAD = 16  # at least 1 MiB


def json_response(body: object, status: int = 200) -> Response:
    """A large body with lazy arrays is sent as it is made, and so has no Content-Length."""
    writes = gathered(json_pieces(body))
    ahead = list(itertools.islice(writes, MAX_WRITES_AHEAD))
    content = b"".join(ahead) if len(ahead) < MAX_WRITES_AHEAD else itertools.chain(ahead, writes)
    return Response(content, status, mimetype="application/json")


def error_body(message: str, status: int, code: str, param: str | None = None) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: HeadraceError) -> dict[str, Any]:
    """Leaves out the notes, which can hold the engine's traceback."""
    return error_body(error.message, error.status_code, error.code, error.param)


def error_response(error: HeadraceError) -> Response:
    response = json_response(describe_error(error), error.status_code)
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    if isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def rename_field(error: HeadraceError, ours: str, theirs: str) -> HeadraceError:
    """Makes an error about the internal request's field `ours` name the field that the caller sent."""
    if error.param is None or ours == theirs or re.split(r"[.\[]", error.param)[0] != ours:
        return error
    message = f"{theirs}: {error.message.removeprefix(f'{error.param}: ')}"
    return type(error)(message, param=theirs, retry_after=error.retry_after)

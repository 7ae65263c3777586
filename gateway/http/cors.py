"""Lets pages of other origins call the API. Keys travel in headers, so cookies are never allowed."""

import re

from flask import Response, request

from headrace.bridge.calling import CREATED_HEADER
from headrace.gateway.calls.trace import ID_HEADER

PREFLIGHT_MAX_AGE_S = 600
_EXPOSED = f"{ID_HEADER}, {CREATED_HEADER}, Retry-After, WWW-Authenticate, Content-Disposition"
_HEADER_NAMES = re.compile(r"[\w, .-]{1,2048}", re.ASCII)


def allow_origins(response: Response, origins: tuple[str, ...]) -> None:
    if not origins:
        return
    response.vary.add("Origin")
    origin = request.headers.get("Origin")
    if origin is None or not (origin in origins or "*" in origins):
        return
    headers = response.headers
    headers["Access-Control-Allow-Origin"] = "*" if "*" in origins else origin
    if request.method != "OPTIONS":
        headers["Access-Control-Expose-Headers"] = _EXPOSED
        return
    headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
    headers["Access-Control-Max-Age"] = str(PREFLIGHT_MAX_AGE_S)
    # SDKs send headers of their own, and a wildcard would not cover Authorization.
    response.vary.add("Access-Control-Request-Headers")
    if _HEADER_NAMES.fullmatch(wanted := request.headers.get("Access-Control-Request-Headers", "")):
        headers["Access-Control-Allow-Headers"] = wanted

"""The engines' state as /status and `headrace status` show it."""

from collections.abc import Iterable
from typing import Any

import msgspec

from headrace.bridge.messages import EngineStatus


def describe_engines(engines: Iterable[EngineStatus]) -> dict[str, Any]:
    """An error shows only as its message: its notes can hold a traceback."""
    return {
        "engines": [
            msgspec.to_builtins(engine) | {"error": engine.error.message if engine.error else None}
            for engine in engines
        ]
    }


def cause_of(engine: EngineStatus) -> str:
    return engine.error.message if engine.error else engine.detail

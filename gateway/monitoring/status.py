"""The engines' state as /status and `headrace status` show it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from headrace.bridge.messages import EngineStatus

if TYPE_CHECKING:
    from headrace.bridge.redis.jobs import JobCounts


def describe_engines(engines: Iterable[EngineStatus], jobs: "Sequence[JobCounts]" = ()) -> dict[str, Any]:
    """`jobs` has an entry for each Redis queue."""
    body: dict[str, Any] = {"engines": [_describe(engine) for engine in engines]}
    if jobs:
        body["jobs"] = {state: sum(counts.by_state[state] for counts in jobs) for state in jobs[0].by_state}
    return body


def cause_of(engine: EngineStatus) -> str:
    return engine.error.message if engine.error else engine.detail


def _describe(engine: EngineStatus) -> dict[str, Any]:
    """An error shows only as its message: its notes can hold a traceback."""
    fields: dict[str, Any] = msgspec.to_builtins(engine) | {"error": engine.error.message if engine.error else None}
    del fields["totals"]
    return fields

"""Many requests, answered in order with a bounded number in flight."""

import secrets
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing

import msgspec

from headrace.bridge.errors import InvalidRequest, Overloaded
from headrace.bridge.messages import Request
from headrace.bridge.results import Completion
from headrace.bridge.transport import Transport
from headrace.bridge.typed_output import with_parsed
from headrace.gateway.calls.call import Call
from headrace.gateway.calls.disconnects import ClientWatch

RETRY_PAUSE_S = 0.2


def map_in_order(
    transport: Transport, requests: Iterator[Request], max_in_flight: int, client: ClientWatch | None
) -> Generator[Completion, None, None]:
    """Each request is accepted before the next is sent, so a later one never takes the room of an earlier one."""
    in_flight: deque[Call] = deque()
    call_id = secrets.token_hex(12)
    try:
        while True:
            try:
                request = next(requests, None)
            except InvalidRequest:
                yield from _collect(in_flight)  # An error takes its turn, after the answers before it.
                raise
            if request is None:
                break
            request = msgspec.structs.replace(request, call_id=call_id)
            while isinstance((call := Call(transport, request, client)).refusal(), Overloaded):
                request = msgspec.structs.replace(request, id=secrets.token_hex(12))
                if in_flight:
                    yield in_flight.popleft().completion()
                else:
                    time.sleep(RETRY_PAUSE_S)
            in_flight.append(call)
            while in_flight and (len(in_flight) >= max_in_flight or in_flight[0].is_over):
                yield in_flight.popleft().completion()
        yield from _collect(in_flight)
    finally:
        for call in in_flight:
            call.close()


def parse_each(answers: Generator[Completion, None, None], kind: object) -> Generator[Completion, None, None]:
    with closing(answers):
        for answer in answers:
            yield with_parsed(answer, kind)


def _collect(in_flight: deque[Call]) -> Iterator[Completion]:
    while in_flight:
        yield in_flight.popleft().completion()

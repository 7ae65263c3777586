"""/v1/generate: a stream that its caller can take up again after any chunk, at any web worker."""

from collections.abc import Callable, Iterator

from flask import Blueprint, Response, request

from headrace.bridge.calling import CREATED_HEADER
from headrace.bridge.messages import EngineStatus, Event, Output, Request
from headrace.bridge.transport import Cancel, Deliver, Transport
from headrace.gateway.api.native.schemas import GenerateBody, UnixTime, chunk_fields, native_events
from headrace.gateway.calls.call import Stream
from headrace.gateway.calls.disconnects import ClientWatch
from headrace.gateway.calls.served_models import ServedModel, choose_model
from headrace.gateway.calls.server_checks import ServerChecks
from headrace.gateway.http.body import read_json_object
from headrace.gateway.http.openapi import EVENTS, described
from headrace.gateway.http.sse import event, sse_response


def add_native_routes(blueprint: Blueprint, served: Callable[[], list[ServedModel]], checks: ServerChecks) -> None:
    @blueprint.post("/v1/generate")
    @described(
        "Stream token ids, or go on with an answer", GenerateBody, headers={CREATED_HEADER: UnixTime}, replies=(EVENTS,)
    )
    def generate() -> Response:
        checks.check_worker_class(request.environ)
        body = GenerateBody.parse(read_json_object(served()[0].settings.max_body_bytes))
        transport = _CacheCount(choose_model(served(), body.model).transport)
        asked = body.to_request(request.headers.get(CREATED_HEADER))
        stream = Stream(transport, asked, ClientWatch.current())
        response = sse_response(_events(stream, transport), stream)
        response.headers[CREATED_HEADER] = str(asked.asked_at)
        return response


class _CacheCount:
    """A transport for one request, which notes how much of its prompt was cached."""

    def __init__(self, transport: Transport) -> None:
        self.num_tokens = 0
        self._transport = transport

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        def note(event: Event) -> None:
            if isinstance(event, Output):
                self.num_tokens = event.num_cached_tokens
            deliver(event)

        return self._transport.submit(request, note)

    def status(self) -> list[EngineStatus]:
        return self._transport.status()

    def close(self) -> None:
        self._transport.close()


def _events(stream: Stream, cached: _CacheCount) -> Iterator[bytes]:
    """The first says what was cached: a call that goes on with it would count the prompt that this one computed."""
    if first := next(stream, None):
        yield event(chunk_fields(first) | {"cached_tokens": cached.num_tokens})
    yield from native_events(stream)

"""A response as numbered events."""

from collections.abc import Iterable, Iterator
from itertools import count

from headrace.bridge.errors import ClientDisconnected, HeadraceError
from headrace.bridge.results import Chunk
from headrace.gateway.api.common.answer_parts import Change, Closed, Ended, Grew, Opened, Part, changes_of
from headrace.gateway.api.openai.responses_api.output import ResponseWriter, content_of, describe_logprobs
from headrace.gateway.http.json_pieces import gathered
from headrace.gateway.http.openapi import Json
from headrace.gateway.http.responses import describe_error
from headrace.gateway.http.sse import event_pieces


def response_events(chunks: Iterable[Chunk], writer: ResponseWriter) -> Iterator[bytes]:
    numbers = count()

    def encode(events: Iterable[tuple[str, Json]]) -> Iterator[bytes]:
        for kind, data in events:
            yield from event_pieces({"type": kind, "sequence_number": next(numbers)} | data, kind)

    yield from gathered(
        encode((f"response.{kind}", {"response": writer.opening}) for kind in ("created", "in_progress"))
    )
    parts: list[Part] = []
    try:
        for change in changes_of(chunks):
            if isinstance(change, Opened):
                parts.append(change.part)
            yield from gathered(encode((f"response.{kind}", data) for kind, data in _events_of(change, writer)))
    except ClientDisconnected:
        return
    except HeadraceError as error:
        if parts:
            parts[-1].is_cut_short = True
        # The event's own fields are flat, but the `openai` package raises only on a nested `error`.
        fault = {"code": error.code, "message": error.message, "param": error.param} | describe_error(error)
        yield from gathered(encode([("error", fault), ("response.failed", {"response": writer.failure(parts, error)})]))


def _events_of(change: Change, writer: ResponseWriter) -> Iterator[tuple[str, Json]]:
    if isinstance(change, Ended):
        response = writer.ending(change)
        yield response["status"], {"response": response}
        return
    part = change.part
    place: Json = {"item_id": writer.item_id(part), "output_index": part.index}
    if part.kind != "call":
        place["content_index"] = 0
    subject = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}[part.kind]
    if isinstance(change, Grew):
        scores = {"logprobs": describe_logprobs(change.logprobs)} if part.kind == "text" else {}
        yield f"{subject}.delta", place | {"delta": change.text} | scores
    elif isinstance(change, Closed):
        if part.kind == "call":
            yield f"{subject}.done", place | {"name": part.call.name, "arguments": part.text}
        else:
            content = content_of(part)
            yield f"{subject}.done", place | {name: content[name] for name in ("text", "logprobs") if name in content}
            yield "content_part.done", place | {"part": content_of(part)}  # A lazy array is written once.
        yield "output_item.done", {"output_index": part.index, "item": writer.item(part)}
    else:
        yield "output_item.added", {"output_index": part.index, "item": writer.item(part, is_new=True)}
        if part.kind != "call":
            yield "content_part.added", place | {"part": content_of(part)}

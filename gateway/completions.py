"""Answers a parsed request in OpenAI's format, whole or as events."""

from collections.abc import Iterable, Iterator
from typing import Any

from flask import Response

from headrace.bridge.results import Chunk, Completion, FinishReason, Usage
from headrace.gateway.backends import Backend
from headrace.gateway.calls import Call, Stream
from headrace.gateway.disconnects import ClientWatch
from headrace.gateway.responses import json_response
from headrace.gateway.schemas import ChatBody, CompletionBody
from headrace.gateway.sse import TextEvent, event, sse_response

Json = dict[str, Any]


class _TextFormat:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole(self, text: str) -> Json:
        return {"text": text}

    def opening(self) -> Json | None:
        return None

    def piece(self, text: str) -> Json:
        return {"text": text}


class _ChatFormat(_TextFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}}

    def piece(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}


def answer(backend: Backend, body: CompletionBody | ChatBody) -> Response:
    request = body.to_request()
    form = _ChatFormat() if isinstance(body, ChatBody) else _TextFormat()
    envelope = {
        "id": f"{form.id_prefix}-{request.id}",
        "object": form.chunk_object if body.stream else form.whole_object,
        "created": int(request.created),
        "model": backend.model_name,
    }
    if body.stream:
        stream = Stream(backend.transport, request, ClientWatch.current())
        return sse_response(_events(stream, form, envelope, bool(body.stream_options.include_usage)), stream)
    completion = Call(backend.transport, request, ClientWatch.current()).completion()
    choices = _choices(form.whole(completion.text), completion.finish_reason)
    return json_response(envelope | choices | _usage(completion.usage))


def whole_answer(request_id: str, created: int, model: str, completion: Completion, is_chat: bool) -> Json:
    """The body that `answer` would send, for an answer that is already there."""
    form = _ChatFormat() if is_chat else _TextFormat()
    envelope = {"id": f"{form.id_prefix}-{request_id}", "object": form.whole_object, "created": created, "model": model}
    return envelope | _choices(form.whole(completion.text), completion.finish_reason) | _usage(completion.usage)


def _events(chunks: Iterable[Chunk], form: _TextFormat, envelope: Json, include_usage: bool) -> Iterator[bytes]:
    if include_usage:
        envelope = envelope | {"usage": None}
    if opening := form.opening():
        yield event(envelope | _choices(opening))
    template = TextEvent(envelope | _choices(form.piece(TextEvent.SLOT)))
    for chunk in chunks:
        if chunk.usage is None:
            yield template.fill(chunk.text)
            continue
        # The finish reason gets an event of its own: some clients stop reading text when they see one.
        ending = template.fill(chunk.text) if chunk.text else b""
        ending += event(envelope | _choices(form.piece(""), chunk.finish_reason))
        if include_usage:
            ending += event(envelope | {"choices": []} | _usage(chunk.usage))
        yield ending


def _choices(content: Json, finish_reason: FinishReason | None = None) -> Json:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}


def _usage(usage: Usage) -> Json:
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
    }

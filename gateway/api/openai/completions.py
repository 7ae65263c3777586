"""Answers a parsed request in OpenAI's format, whole or as events."""

import hashlib
import itertools
import secrets
from collections.abc import Iterable, Iterator

import msgspec
from flask import Response
from msgspec.structs import replace

from headrace.bridge.errors import InvalidRequest, RequestTooLarge
from headrace.bridge.messages import MAX_REQUEST_BYTES, Request
from headrace.bridge.results import Chunk, Completion, Usage
from headrace.gateway.api.openai.choices import ChatChoice, TextChoice
from headrace.gateway.api.openai.schemas import MAX_ANSWERS, ChatBody, CompletionBody
from headrace.gateway.calls.call import Call, CallGroup, Stream
from headrace.gateway.calls.disconnects import ClientWatch
from headrace.gateway.calls.served_models import ServedModel
from headrace.gateway.http.openapi import Json
from headrace.gateway.http.responses import json_response, rename_field
from headrace.gateway.http.sse import TextEvent, event, is_plain, sse_response


def answer(served_model: ServedModel, body: CompletionBody | ChatBody) -> Response:
    try:
        return _answer(served_model, body, _fan_out(body))
    except InvalidRequest as error:
        raise rename_field(error, "response_format", body.format_field) from None


def whole_answer(
    request_id: str, created: int, model: str, completion: Completion, is_chat: bool, fingerprint: str = ""
) -> Json:
    """The body that `answer` would send, for an answer that is already there.

    Without a fingerprint the field is left out, so a batch's output keeps the size that an earlier release measured.
    """
    form = ChatChoice if is_chat else TextChoice
    envelope = {"id": f"{form.id_prefix}-{request_id}", "object": form.whole_object, "created": created, "model": model}
    return envelope | ({"system_fingerprint": fingerprint} if fingerprint else {}) | _whole(form, [completion], 1)


def _fan_out(body: CompletionBody | ChatBody) -> list[Request]:
    """A request for each choice, prompt by prompt."""
    prompts, n = body.prompts, body.n
    if len(prompts) == n == 1:
        return [body.request_for(prompts[0])]
    param = "n" if n > 1 else "prompt"
    if len(prompts) * n > MAX_ANSWERS:
        reason = f"{len(prompts)} prompts with n = {n} are more than the limit of {MAX_ANSWERS} choices"
        raise InvalidRequest(f"{param}: {reason}", param=param)
    requests, num_bytes, call_id = [], 0, secrets.token_hex(12)
    for prompt in prompts:
        first = replace(body.request_for(prompt), call_id=call_id)
        num_bytes += n * len(msgspec.msgpack.encode(first))
        if num_bytes > MAX_REQUEST_BYTES:
            reason = f"a copy of the request for each choice is more than the limit of {MAX_REQUEST_BYTES} bytes"
            raise RequestTooLarge(f"{param}: {reason}", param=param)
        requests += [first, *(_further_choice(first, number) for number in range(1, n))]
    return requests


def _further_choice(first: Request, number: int) -> Request:
    # Hashed, because with `seed + number` the calls with neighbouring seeds would share most of their choices.
    digest = hashlib.sha256(f"{first.sampling.seed} {number}".encode()).digest()
    seed = int.from_bytes(digest[:8], signed=True)
    return replace(first, id=secrets.token_hex(12), sampling=replace(first.sampling, seed=seed))


def _answer(served_model: ServedModel, body: CompletionBody | ChatBody, requests: list[Request]) -> Response:
    form, first, client = ChatChoice if isinstance(body, ChatBody) else TextChoice, requests[0], ClientWatch.current()
    envelope = {
        "id": f"{form.id_prefix}-{first.id}",
        "object": form.chunk_object if body.stream else form.whole_object,
        "created": int(first.created),
        "model": served_model.model_name,
    }

    def streamed(chunks: Iterable[tuple[int, Chunk]], source: Iterable[object]) -> Response:
        choices = [form(index) for index in range(len(requests))]
        return sse_response(_events(chunks, choices, envelope, body.n, bool(body.stream_options.include_usage)), source)

    if len(requests) == 1:
        if body.stream:
            stream = Stream(served_model.transport, first, client)
            return streamed(zip(itertools.repeat(0), stream), stream)
        return json_response(envelope | _whole(form, [Call(served_model.transport, first, client).completion()], 1))
    group = CallGroup(served_model.transport, requests, client, is_chunked=body.stream)
    if refusal := group.refusal():
        index, error = refusal
        raise rename_field(error, "prompt", f"prompt[{index // body.n}]" if len(requests) > body.n else "prompt")
    return (
        streamed(group, group) if body.stream else json_response(envelope | _whole(form, group.completions(), body.n))
    )


def _whole(form: type[TextChoice], answers: list[Completion], n: int) -> Json:
    choices = [form(index).whole(completion) for index, completion in enumerate(answers)]
    return {"choices": choices, "usage": _usage([completion.usage for completion in answers], n)}


def _events(
    chunks: Iterable[tuple[int, Chunk]], choices: list[TextChoice], envelope: Json, n: int, include_usage: bool
) -> Iterator[bytes]:
    if include_usage:
        envelope = envelope | {"usage": None}

    def wrap(choice: Json) -> Json:
        return envelope | {"choices": [choice]}

    if openings := [event(wrap(opening)) for choice in choices if (opening := choice.opening())]:
        yield b"".join(openings)
    templates = [TextEvent(wrap(choice.piece(Chunk(TextEvent.SLOT, [])))) for choice in choices]
    usages: dict[int, Usage] = {}
    for index, chunk in chunks:
        if is_plain(chunk):
            yield templates[index].fill(chunk.text)
            continue
        has_news = chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs
        data = event(wrap(choices[index].piece(chunk))) if has_news else b""
        if chunk.usage:
            # The finish reason gets an event of its own: some clients stop reading text when they see one.
            data += event(wrap(choices[index].ending(chunk.finish_reason)))
            usages[index] = chunk.usage
            if include_usage and len(usages) == len(choices):
                data += event(envelope | {"choices": [], "usage": _usage([usages[key] for key in sorted(usages)], n)})
        yield data


def _usage(usages: list[Usage], n: int) -> Json:
    """A prompt counts once, by its first choice."""
    prompt_tokens = sum(usage.prompt_tokens for usage in usages[::n])
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    counts: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages[::n])},
    }
    if reasoning_tokens := sum(usage.reasoning_tokens for usage in usages):
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return counts

"""The response object and its items."""

import time

import msgspec

from headrace.bridge.errors import HeadraceError
from headrace.bridge.messages import Request
from headrace.gateway.api.common.answer_parts import Ended, Part
from headrace.gateway.api.openai.choices import describe_logprob
from headrace.gateway.api.openai.responses_api.schemas import ResponseBody
from headrace.gateway.calls.packed_logprobs import PackedLogprobs
from headrace.gateway.http.json_pieces import logprob_array
from headrace.gateway.http.openapi import Json

_ECHOED = (
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
)


class ResponseWriter:
    def __init__(self, body: ResponseBody, request: Request, model: str) -> None:
        self._id = request.id
        self.opening: Json = {
            "id": f"resp_{request.id}",
            "object": "response",
            "created_at": int(request.created),
            "status": "in_progress",
            "model": model,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            "text": {"format": msgspec.to_builtins(body.text.format) or {"type": "text"}},
            **{name: msgspec.to_builtins(getattr(body, name)) for name in _ECHOED},
        }

    def ending(self, ended: Ended) -> Json:
        usage = ended.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        response = self.opening | {"output": [self.item(part) for part in ended.parts], "usage": counts}
        if ended.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def failure(self, parts: list[Part], error: HeadraceError) -> Json:
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status_code, "server_error")
        output = [self.item(part) for part in parts]
        return self.opening | {"status": "failed", "output": output, "error": {"code": code, "message": error.message}}

    def item_id(self, part: Part) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[part.kind]
        return f"{prefix}_{self._id}{part.index:02}"

    def item(self, part: Part, *, is_new: bool = False) -> Json:
        status = "in_progress" if is_new else "incomplete" if part.is_cut_short else "completed"
        item: Json = {"id": self.item_id(part), "status": status}
        if part.kind == "call":
            call = part.call
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": part.text}
        content = [] if is_new else [content_of(part)]
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}


def content_of(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": describe_logprobs(part.logprobs)}


def describe_logprobs(logprobs: PackedLogprobs | None) -> object:
    return logprob_array(logprobs or (), describe_logprob)

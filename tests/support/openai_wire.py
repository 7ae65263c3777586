"""Reads raw OpenAI answers, holds them to the `openai` package's types, and joins streams."""

import copy
import json

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

KINDS = {"chat.completion": ChatCompletion, "chat.completion.chunk": ChatCompletionChunk, "text_completion": Completion}


def validated(body, is_chunk=False):
    """The package's `Completion` lacks two nulls of the API's: an open choice's reason, an echo's first score."""
    checked = copy.deepcopy(body)
    for choice in checked["choices"] if body["object"] == "text_completion" else ():
        if is_chunk and choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        if (scores := choice["logprobs"]) and scores["token_logprobs"][0] is None:
            del scores["token_logprobs"][0], scores["top_logprobs"][0]
    KINDS[body["object"]].model_validate(checked, strict=True)
    return body


def chunks_of(text):
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", ""), done
    chunks = [validated(json.loads(block.removeprefix("data: ")), is_chunk=True) for block in blocks]
    assert len({chunk["id"] for chunk in chunks}) == 1
    return chunks


def joined(chunks):
    """The choices of the whole answer."""
    choices = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        choice = choices.setdefault(piece["index"], {"index": piece["index"], "logprobs": None, "finish_reason": None})
        assert choice["finish_reason"] is None
        choice["finish_reason"] = piece["finish_reason"]
        if "text" in piece:
            choice["text"] = choice.get("text", "") + piece["text"]
        else:
            _add_delta(choice.setdefault("message", {"refusal": None}), piece["delta"])
        if scores := piece["logprobs"]:
            before = choice["logprobs"] or {}
            choice["logprobs"] = {name: more and before.get(name, []) + more for name, more in scores.items()}
    for message in (choice.get("message", {}) for choice in choices.values()):
        if "tool_calls" in message:
            message["content"] = message["content"] or None
    return [choices[index] for index in sorted(choices)]


def _add_delta(message, delta):
    for name, value in delta.items():
        if name != "tool_calls":
            message[name] = message.get(name, "") + value
    for piece in copy.deepcopy(delta.get("tool_calls", [])):
        calls, index = message.setdefault("tool_calls", []), piece.pop("index")
        if "id" in piece:
            assert index == len(calls)
            calls.append(piece)
        else:
            calls[index]["function"]["arguments"] += piece["function"]["arguments"]


def both_ways(http, route, body):
    """The whole answer, once it is known that the stream says the same. `http` is Flask's or httpx's client."""
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    whole = validated(json.loads(response.text))
    stream = http.post(route, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = chunks_of(stream.text)
    assert _without_call_ids(joined(chunks)) == _without_call_ids(whole["choices"])
    uncached = {"prompt_tokens_details": None}
    assert (last["choices"], last["usage"] | uncached) == ([], whole["usage"] | uncached)
    return whole


def _without_call_ids(choices):
    """Each request draws its own."""
    choices = copy.deepcopy(choices)
    for call in (call for choice in choices for call in choice.get("message", {}).get("tool_calls", ())):
        assert call.pop("id")
    return choices

"""One choice of an OpenAI answer, whole or in pieces, in the spelling of each route."""

import codecs
import itertools
import operator

from headrace.bridge.results import Chunk, Completion, FinishReason, Logprob, ToolCallDelta, merge_deltas
from headrace.gateway.calls.packed_logprobs import PackedLogprobs
from headrace.gateway.http.json_pieces import logprob_array
from headrace.gateway.http.openapi import Json


class TextChoice:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, index: int) -> None:
        self._index = index
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def whole(self, answer: Completion) -> Json:
        return self._wrap({"text": answer.text}, answer.logprobs, answer.finish_reason)

    def opening(self) -> Json | None:
        return None

    def piece(self, chunk: Chunk) -> Json:
        return self._wrap({"text": chunk.text}, chunk.logprobs)

    def ending(self, finish_reason: FinishReason | None) -> Json:
        return self._wrap({"text": ""}, [], finish_reason)

    def _wrap(self, content: Json, scores: list[Logprob], finish_reason: FinishReason | None = None) -> Json:
        logprobs = self._logprobs(content, scores) if scores else None
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, content: Json, scores: list[Logprob]) -> Json:
        chosen = scores.without_alternatives() if isinstance(scores, PackedLogprobs) else scores
        if chosen[0].logprob is None:
            self._offset = -_added_length(content["text"], chosen)
        offsets = []
        for score in chosen:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(bytes(score.bytes)))
        return {
            "tokens": [_spelling(score) for score in chosen],
            "token_logprobs": [score.logprob for score in chosen],
            "top_logprobs": logprob_array(scores, _by_spelling),
            "text_offset": offsets,
        }


class ChatChoice(TextChoice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, answer: Completion) -> Json:
        content = answer.text or (None if answer.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None} | _reasoning(answer.reasoning)
        if answer.tool_calls:
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in answer.tool_calls]
        return self._wrap({"message": message}, answer.logprobs, answer.finish_reason)

    def opening(self) -> Json | None:
        return self._wrap({"delta": {"role": "assistant", "content": ""}}, [])

    def piece(self, chunk: Chunk) -> Json:
        delta = _reasoning(chunk.reasoning) | ({"content": chunk.text} if chunk.text else {})
        if chunk.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in merge_deltas(chunk.tool_calls)]
        return self._wrap({"delta": delta}, chunk.logprobs)

    def ending(self, finish_reason: FinishReason | None) -> Json:
        return self._wrap({"delta": {}}, [], finish_reason)

    def _logprobs(self, content: Json, scores: list[Logprob]) -> Json:
        return {"content": logprob_array(scores, describe_logprob), "refusal": None}


def describe_logprob(score: Logprob) -> Json:
    return _entry(score) | {"top_logprobs": [_entry(top) for top in score.top_logprobs]}


def _reasoning(text: str) -> Json:
    """OpenAI has no name for it. Clients read DeepSeek's or vLLM's."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(call_id: str, name: str | None, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    return {"index": delta.index} | _call(delta.id, delta.name, delta.arguments)


def _added_length(text: str, scores: list[Logprob]) -> int:
    """How many characters an echo's tokens have before its text begins: a tokenizer may add BOS and a space."""
    spelled = b"".join(bytes(score.bytes) for score in scores).decode(errors="replace")
    bos = len(scores[0].token)

    def num_matching(length: int) -> int:
        return sum(itertools.takewhile(bool, map(operator.eq, spelled[length:], text)))

    return max((0, 1, bos, bos + 1), key=num_matching)


def _entry(score: Logprob) -> Json:
    return {"token": score.token, "logprob": score.logprob, "bytes": score.bytes}


def _spelling(score: Logprob) -> str:
    """Parts of characters are spelled out, or they would all be the one key U+FFFD."""
    if "\ufffd" in score.token and score.token.encode() != bytes(score.bytes):
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.bytes)
    return score.token


def _by_spelling(score: Logprob) -> Json | None:
    """The likeliest tokens and the chosen one. Of two that are spelled alike, the likelier stays."""
    if score.logprob is None:
        return None
    found: Json = {}
    for each in (*score.top_logprobs, score):
        found.setdefault(_spelling(each), each.logprob)
    return found

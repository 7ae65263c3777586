"""From a request to something that the scheduler can run. It runs on pool threads, never on the loop."""

from collections.abc import Iterable
from typing import TypeVar

from headrace.bridge.errors import InvalidRequest, PromptTooLong
from headrace.bridge.messages import Request, Sampling
from headrace.engine.generation import Generation
from headrace.engine.models.spec import ModelSpec
from headrace.engine.sequence import Sequence
from headrace.engine.text.detokenizer import Detokenizer
from headrace.engine.text.prompts import PromptEncoder
from headrace.engine.worker.protocol import Choice

Number = TypeVar("Number", int, float)


class Intake:
    def __init__(self, model: ModelSpec, context: int) -> None:
        self._context = context
        self._vocab_size = model.decoder.vocab_size
        self._eos_ids = set(model.eos_token_ids)
        self._defaults = model.defaults
        self._encoder = PromptEncoder(model.tokenizer, self._vocab_size, context)

    def prepare(self, request: Request, pool_tokens: int) -> Generation:
        sampling = request.sampling
        prompt = self._encoder.encode(request)
        max_len = self._max_len(request, len(prompt), pool_tokens)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_ids("generated", request.generated or ())
        end_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._eos_ids)}
        sequence = Sequence(
            prompt + (request.generated or []),
            self._choice(sampling, len(prompt)),
            max_len=max_len,
            min_len=len(prompt) + sampling.min_tokens,
            early_mask=self._mask_without(end_ids) if sampling.min_tokens else b"",
            arrival=request.created,
            priority=request.priority,
            is_background=request.is_background,
        )
        is_completion = request.messages is None
        detokenizer = Detokenizer(
            self._encoder.tokenizer,
            prompt,
            sampling.stop,
            continues_prompt=is_completion,
            trims_start=self._encoder.replies_open_with_metadata and not is_completion,
        )
        generation = Generation(request.id, sequence, detokenizer, end_ids, end_ids | self._eos_ids)
        if any(generation.push(token_id).finish_reason for token_id in request.generated or ()):
            raise InvalidRequest("generated: the answer to resume has already ended", param="generated")
        return generation

    def _max_len(self, request: Request, num_prompt_tokens: int, pool_tokens: int) -> int:
        sampling, context = request.sampling, self._context
        limit = min(context, pool_tokens)
        where = f"the model's context of {context} tokens"
        if pool_tokens < context:
            where = f"the KV cache's {pool_tokens} tokens (kv_cache_bytes)"
        if num_prompt_tokens >= limit:
            param = "prompt" if request.messages is None else "messages"
            raise PromptTooLong(f"{param}: {num_prompt_tokens} tokens leave no room to answer in {where}", param=param)
        room = limit - num_prompt_tokens
        for param, wanted in (("max_tokens", sampling.max_tokens), ("min_tokens", sampling.min_tokens)):
            if wanted and wanted > room:
                reason = f"{num_prompt_tokens} prompt tokens and {wanted} more do not fit {where}; at most {room} do"
                raise PromptTooLong(f"{param}: {reason}", param=param)
        by_default = max(min(self._defaults.max_tokens or room, room), sampling.min_tokens)
        return num_prompt_tokens + (sampling.max_tokens or by_default)

    def _choice(self, given: Sampling, num_prompt_tokens: int) -> Choice:
        defaults = self._defaults
        return Choice(
            seed=given.seed or 0,
            temperature=_first(given.temperature, defaults.temperature, 1.0),
            top_k=max(_first(given.top_k, defaults.top_k, 0), 0),
            top_p=_first(given.top_p, defaults.top_p, 1.0),
            min_p=_first(given.min_p, defaults.min_p, 0.0),
            repetition_penalty=_first(given.repetition_penalty, defaults.repetition_penalty, 1.0),
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            num_prompt_tokens=num_prompt_tokens,
        )

    def _check_ids(self, param: str, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            if not 0 <= token_id < self._vocab_size:
                message = f"{param}: token id {token_id} is outside the vocabulary of {self._vocab_size}"
                raise InvalidRequest(message, param=param)

    def _mask_without(self, token_ids: set[int]) -> bytes:
        allowed = (1 << self._vocab_size) - 1 & ~sum(1 << token_id for token_id in token_ids)
        if not allowed:
            raise InvalidRequest("stop_token_ids: they leave no token to reach min_tokens with", param="stop_token_ids")
        return allowed.to_bytes(-(-self._vocab_size // 32) * 4, "little")


def _first(given: Number | None, default: Number | None, fallback: Number) -> Number:
    return given if given is not None else default if default is not None else fallback

"""The bodies of OpenAI's completion requests."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Self

import msgspec

from headrace.bridge.errors import InvalidRequest
from headrace.bridge.messages import Int32, Request, Sampling

# Fields that never change the answer.
IGNORED_FIELDS = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

# Unsupported fields, with the values that ask for nothing.
NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "best_of": (1,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logit_bias": ({},),
        "logprobs": (False,),
        "modalities": (["text"],),
        "n": (1,),
        "reasoning_effort": ("none",),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
    }
)


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class GenerationBody(Sampling, frozen=True, kw_only=True):
    """What both routes take. An unknown field is refused, since it might have changed the answer."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    timeout: float | None = None

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        fields = {name: value for name, value in body.items() if value is not None and name not in IGNORED_FIELDS}
        for name in [name for name in fields if name in NEUTRAL_VALUES]:
            _require_neutral(name, fields.pop(name))
        cls._normalise(fields)
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest.from_validation(error) from None

    @classmethod
    def _normalise(cls, fields: dict[str, Any]) -> None:
        """Rewrite the alternative spellings of a value to the one in the schema."""
        if isinstance(stop := fields.get("stop"), str):
            fields["stop"] = [stop] if stop else []

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*Sampling.__struct_fields__, "priority", "timeout")}


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[Int32]

    @classmethod
    def _normalise(cls, fields: dict[str, Any]) -> None:
        super()._normalise(fields)
        fields.setdefault("max_tokens", 16)
        prompts = fields.get("prompt")
        if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
            if len(prompts) > 1:
                raise InvalidRequest(f"prompt: {len(prompts)} prompts in one request; send one each", param="prompt")
            fields["prompt"] = prompts[0]

    def to_request(self) -> Request:
        return Request.build(prompt=self.prompt, **self._options())


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None

    def to_request(self) -> Request:
        options = self._options() | {"max_tokens": self.max_completion_tokens or self.max_tokens}
        return Request.build(messages=self.messages, **options)


def _require_neutral(name: str, value: object) -> None:
    # The types are compared too: `"logprobs": 0` asks for log-probabilities, and equals False.
    if not any(type(value) is type(neutral) and value == neutral for neutral in NEUTRAL_VALUES[name]):
        allowed = " or ".join(json.dumps(neutral) for neutral in NEUTRAL_VALUES[name])
        raise InvalidRequest(f"{name}: not supported; leave it out or send {allowed}", param=name)

"""The body of a request for a response."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from headrace.bridge.formats import MAX_TOOLS, JsonObjectFormat, TextFormat, ToolName
from headrace.bridge.messages import MAX_TOP_LOGPROBS, ReasoningEffort, Request
from headrace.gateway.api.common.translation import Options, TranslatedBody, function_tool, named_tool, unsupported
from headrace.gateway.api.openai.responses_api.items import Item, messages_of
from headrace.gateway.http.openapi import Json

_STATEFUL = ("previous_response_id", "conversation", "prompt")


class FunctionTool(Options, frozen=True, tag="function"):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionChoice(Options, frozen=True, tag="function"):
    name: ToolName


class SubsetChoice(Options, frozen=True, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[FunctionChoice]


class SchemaFormat(Options, frozen=True, tag="json_schema"):
    name: str
    schema: Json
    description: str | None = None
    strict: bool | None = None


class TextOptions(Options, frozen=True):
    format: TextFormat | JsonObjectFormat | SchemaFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Options, frozen=True):
    effort: ReasoningEffort | None = None
    # The reasoning comes whole, so there is nothing to summarise.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponseBody(TranslatedBody, frozen=True, kw_only=True):
    """Nothing is stored, so `input` holds the whole conversation."""

    NAMES = MappingProxyType(
        {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format", "tools": "tools"}
    )

    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    tools: Annotated[tuple[FunctionTool, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | SubsetChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: tuple[str, ...] = ()
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    truncation: Literal["disabled"] = "disabled"
    background: bool = False
    # These never change the answer. `max_tool_calls` counts built-in tools only.
    metadata: dict[str, str] | None = None
    client_metadata: Any = None
    max_tool_calls: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
    stream_options: Any = None
    user: Any = None

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        for name in _STATEFUL:
            if body.get(name) is not None:
                raise unsupported(name, "nothing is stored, so send the whole conversation as `input`")
        if body.get("background") is True:
            raise unsupported("background", "wait for the response, or use /v1/jobs")
        if isinstance(items := body.get("input"), list):
            body = {**body, "input": [{"type": "message"} | item if isinstance(item, dict) else item for item in items]}
        return super().parse(body)

    def to_request(self) -> Request:
        return Request.build(
            messages=messages_of(self.instructions, self.input),
            max_tokens=self.max_output_tokens,
            tools=[function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self._response_format(),
            logprobs=bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            top_logprobs=self.top_logprobs,
            reasoning_effort=self.reasoning.effort,
            **self.shared_options(),
        )

    def _tool_choice(self) -> str | Json:
        choice = self.tool_choice
        if isinstance(choice, SubsetChoice):
            tools = [named_tool(tool.name) for tool in choice.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        return choice if isinstance(choice, str) else named_tool(choice.name)

    def _response_format(self) -> Json | None:
        form = self.text.format
        if isinstance(form, SchemaFormat):
            return {"type": "json_schema", "json_schema": msgspec.structs.asdict(form)}
        return {"type": "json_object"} if isinstance(form, JsonObjectFormat) else None

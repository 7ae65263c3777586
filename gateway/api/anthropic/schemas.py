"""The bodies of a request for a message, and of one for its token count."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

from msgspec import Meta

from headrace.bridge.formats import MAX_TOOLS, ToolName
from headrace.bridge.messages import Int32, Request
from headrace.gateway.api.anthropic.blocks import BlockMessage, TextBlock, messages_of
from headrace.gateway.api.common.translation import Options, TranslatedBody, function_tool, named_tool, unsupported
from headrace.gateway.http.openapi import Json


class CustomTool(Options, frozen=True, kw_only=True):
    type: Literal["custom"] | None = None
    name: ToolName
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    cache_control: Any = None
    eager_input_streaming: Any = None


class ToolUse(Options, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Options, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Options, frozen=True, tag="json_schema"):
    schema: Json


class OutputConfig(Options, frozen=True):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class KeepThinking(Options, frozen=True, tag="clear_thinking_20251015"):
    """The one edit that changes nothing."""

    keep: Literal["all"]


class ContextManagement(Options, frozen=True):
    edits: tuple[KeepThinking, ...] = ()


class CountBody(TranslatedBody, frozen=True, kw_only=True):
    NAMES = MappingProxyType(
        {
            "messages": "messages",
            "continue_final_message": "messages",
            "stop": "stop_sequences",
            "response_format": "output_config.format",
            "tools": "tools",
        }
    )

    messages: Annotated[list[BlockMessage], Meta(min_length=1)]
    system: str | list[TextBlock] = ""
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    stop_sequences: tuple[str, ...] = ()
    tools: Annotated[tuple[CustomTool, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: ToolUse = ToolUse(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier name of `output_config.format`
    context_management: ContextManagement | None = None
    # These never change the answer.
    cache_control: Any = None
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None

    def to_lookup(self) -> Request:
        options = self._options()
        with self.own_names():
            return Request.build_lookup("tokenize", **options)

    def _options(self) -> dict[str, Any]:
        messages = messages_of(self.system, self.messages)
        is_prefilled = bool(messages) and messages[-1]["role"] == "assistant"
        if is_prefilled and "tool_calls" in messages[-1]:
            raise unsupported("messages", "they end with a tool_use block, so send its tool_result too")
        if is_prefilled and not messages[-1]["content"]:
            messages, is_prefilled = messages[:-1], False
        tools = [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        form = self.output_config.format or self.output_format
        return {
            "messages": messages,
            "continue_final_message": is_prefilled,
            "stop": self.stop_sequences,
            "tools": tools,
            "tool_choice": self._tool_choice(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.schema}},
            "reasoning_effort": self._effort(),
            "thinking_token_budget": self.thinking.budget_tokens,
        } | self.shared_options()

    def _effort(self) -> str:
        thinks = self.chat_template_kwargs.get("enable_thinking", self.thinking.type != "disabled")
        return (self.output_config.effort or "high") if thinks else "none"

    def _tool_choice(self) -> str | Json:
        kind, name = self.tool_choice.type, self.tool_choice.name
        if (kind == "tool") != (name is not None):
            raise unsupported("tool_choice", "send a `name` with the type 'tool', and only then")
        return named_tool(name) if name else "required" if kind == "any" else kind


class MessageBody(CountBody, frozen=True, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]

    def to_request(self) -> Request:
        options = self._options()
        with self.own_names():
            return Request.build(max_tokens=self.max_tokens, **options)

"""What a model's chat template can write: it is tried once, and whatever it leaves out is put in the messages."""

from typing import Any

from headrace.bridge.errors import InvalidRequest
from headrace.engine.text.call_formats import HERMES, format_in
from headrace.engine.text.chat import ChatTemplate
from headrace.engine.text.tool_prompts import Message, fitted_to, with_calls_as_text, with_instructions

PROBE = "probe_word"


class ChatTemplateAdapter:
    def __init__(self, template: ChatTemplate, source: str, *, is_chatglm: bool) -> None:
        def shows_probe(messages: list[Message], tools: list[dict[str, Any]] | None = None) -> bool:
            try:
                return PROBE in template.render(messages, tools)
            except InvalidRequest:
                return False

        question = {"role": "user", "content": "?"}
        function = {"name": PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {}}}
        exchange: list[Message] = [
            question,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "!", "tool_call_id": call["id"]},
        ]
        own_format = (
            format_in(source) if shows_probe([question], [{"type": "function", "function": function}]) else None
        )
        self.call_format = own_format or HERMES
        self._writes_tools = own_format is not None
        self._writes_calls = is_chatglm or shows_probe(exchange)
        self._has_system_role = is_chatglm or shows_probe([{"role": "system", "content": PROBE}, question])

    def adapt(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The messages and the tools to give to the template."""
        is_described = bool(tools) and not self._writes_tools
        if is_described or not self._writes_calls:
            messages = with_calls_as_text(messages)
        if is_described:
            return with_instructions(messages, tools, has_system_role=self._has_system_role), None
        return fitted_to(self.call_format, messages), tools or None

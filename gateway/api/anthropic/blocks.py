"""Messages of content blocks, as the messages of a chat."""

from typing import Any, Literal

import msgspec

from headrace.bridge.errors import InvalidRequest
from headrace.gateway.api.common.translation import Record
from headrace.gateway.api.common.turns import Turns


class TextBlock(Record, frozen=True, tag="text"):
    text: str


class ThinkingBlock(Record, frozen=True, tag="thinking"):
    thinking: str


class ToolUseBlock(Record, frozen=True, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Record, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock] | None = None
    is_error: bool | None = None


class BlockMessage(Record, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]


def messages_of(system: str | list[TextBlock], messages: list[BlockMessage]) -> list[dict[str, Any]]:
    turns = Turns()
    for text in filter(None, [system] if isinstance(system, str) else [block.text for block in system]):
        turns.add_text("system", text)
    for index, message in enumerate(messages):
        content = message.content or ""
        for place, block in enumerate([TextBlock(text=content)] if isinstance(content, str) else content):
            if isinstance(block, TextBlock):
                turns.add_text(message.role, block.text, continues=place > 0)
            elif message.role != (role := "user" if isinstance(block, ToolResultBlock) else "assistant"):
                param = f"messages[{index}].content[{place}]"
                raise InvalidRequest(f"{param}: this block belongs in a message with the role {role!r}", param=param)
            elif isinstance(block, ThinkingBlock):
                turns.add_reasoning(block.thinking)
            elif isinstance(block, ToolUseBlock):
                turns.add_call(block.id, block.name, msgspec.json.encode(block.input).decode())
            else:
                turns.add_result(block.tool_use_id, _result_text(block))
    return turns.messages()


def _result_text(block: ToolResultBlock) -> str:
    content = block.content or ""
    text = content if isinstance(content, str) else "".join(part.text for part in content)
    return f"Error: {text}" if block.is_error else text  # chat templates have no flag for it

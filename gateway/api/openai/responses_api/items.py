"""The items of `input`, as the messages of a chat."""

from collections.abc import Sequence
from typing import Any, Literal

from headrace.gateway.api.common.translation import Record, unsupported
from headrace.gateway.api.common.turns import Turns


class InputText(Record, frozen=True, tag="input_text"):
    text: str


class OutputText(Record, frozen=True, tag="output_text"):
    text: str


class ReasoningText(Record, frozen=True, tag="reasoning_text"):
    text: str


class SummaryText(Record, frozen=True, tag="summary_text"):
    text: str


class MessageItem(Record, frozen=True, tag="message"):
    """Its `type` may be left out."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputText | OutputText]


class ReasoningItem(Record, frozen=True, tag="reasoning"):
    content: list[ReasoningText] | None = None
    summary: list[SummaryText] | None = None
    encrypted_content: str | None = None


class FunctionCallItem(Record, frozen=True, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(Record, frozen=True, tag="function_call_output"):
    call_id: str
    output: str | list[InputText | OutputText]


Item = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem


def messages_of(instructions: str | None, items: str | list[Item]) -> list[dict[str, Any]]:
    turns = Turns()
    if instructions:
        turns.add_text("system", instructions)
    for index, item in enumerate([MessageItem(role="user", content=items)] if isinstance(items, str) else items):
        if isinstance(item, MessageItem):
            turns.add_text(item.role, _text_of(item.content))
        elif isinstance(item, FunctionCallItem):
            turns.add_call(item.call_id, item.name, item.arguments)
        elif isinstance(item, FunctionOutputItem):
            turns.add_result(item.call_id, _text_of(item.output))
        elif item.encrypted_content and not item.content:
            raise unsupported(f"input[{index}].encrypted_content", "send the reasoning as `content`, or leave it out")
        else:
            turns.add_reasoning(_text_of(item.content or item.summary or ""))
    return turns.messages()


def _text_of(content: str | Sequence[InputText | OutputText | ReasoningText | SummaryText]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)

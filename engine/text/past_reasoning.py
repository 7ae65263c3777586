"""Put the reasoning of earlier turns where a template reads it, if that is not `reasoning_content`."""

from collections.abc import Callable

from headrace.engine.text.tool_prompts import Message

Placement = Callable[[Message], Message]


def as_thinking_field(message: Message) -> Message:
    reasoning = message.get("reasoning_content")
    return {"thinking": reasoning} | message if reasoning else message


def as_harmony_field(message: Message) -> Message:
    """The template writes the text before a call as reasoning too, and refuses a call that has both."""
    message = as_thinking_field(message)
    if message.get("tool_calls") and message.get("thinking") and message["content"]:
        return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
    return message


def as_thinking_part(message: Message) -> Message:
    if message["role"] != "assistant" or not (reasoning := message.get("reasoning_content")):
        return message
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}

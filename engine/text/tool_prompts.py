"""Put tools, earlier calls and their results in a form that the model's chat template can write."""

import json
from typing import Any

from headrace.engine.text.call_formats import LLAMA, CallFormat, short_id

Message = dict[str, Any]

INSTRUCTIONS = """\
You can call functions to help with the request. These are their signatures:
<tools>
{tools}
</tools>

To call one, write its name and arguments as a JSON object between tags, once for each call:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""


def with_instructions(messages: list[Message], tools: list[dict[str, Any]], *, has_system_role: bool) -> list[Message]:
    """For a template that ignores tools."""
    instructions = INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """In the Hermes format. Results and a question after them share a turn, as some templates demand alternation."""
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        parts = [f"<tool_response>\n{content}\n</tool_response>" if role == "tool" else content]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            call = json.dumps({"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False)
            parts.append(f"<tool_call>\n{call}\n</tool_call>")
        if follows_result and role in ("tool", "user"):
            turns[-1][1].extend(parts)
        elif role == "tool":
            turns.append(({"role": "user"}, parts))
        else:
            turns.append(({name: value for name, value in message.items() if name != "tool_calls"}, parts))
        follows_result = role == "tool"
    return [fields | {"content": "\n".join(filter(None, parts))} for fields, parts in turns]


def fitted_to(style: CallFormat, messages: list[Message]) -> list[Message]:
    """Llama's templates take one call a turn, and Mistral's only ids of their own kind."""
    if style is LLAMA:
        return [part for message in messages for part in _one_call_each(message)]
    return list(map(_with_short_ids, messages)) if style.has_short_ids else messages


def _one_call_each(message: Message) -> list[Message]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _with_short_ids(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short_id(str(call.get("id")))} for call in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short_id(str(message.get("tool_call_id")))}
    return message

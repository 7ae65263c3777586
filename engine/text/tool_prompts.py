"""Put tools, earlier calls and their results in a form that the model's chat template can write."""

import json
from typing import Any

from headrace.engine.text.call_formats import GRANITE, HARMONY, LLAMA, CallFormat, short_id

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


def with_calls_as_text(style: CallFormat, messages: list[Message]) -> list[Message]:
    """For a template that ignores earlier calls."""
    return list(map(_in_granite_text, messages)) if style is GRANITE else _in_hermes_text(messages)


def _in_granite_text(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"role": "tool_response"}
    if calls := [_name_and_arguments(call) for call in message.get("tool_calls", ())]:
        return message | {"content": f"{message['content']}<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"}
    return message


def _name_and_arguments(call: Message) -> dict[str, Any]:
    return {key: call["function"][key] for key in ("name", "arguments")}


def _in_hermes_text(messages: list[Message]) -> list[Message]:
    """Results and a question after them share a turn, as some templates demand alternation."""
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        parts = [f"<tool_response>\n{content}\n</tool_response>" if role == "tool" else content]
        for call in message.get("tool_calls", ()):
            parts.append(f"<tool_call>\n{json.dumps(_name_and_arguments(call), ensure_ascii=False)}\n</tool_call>")
        if follows_result and role in ("tool", "user"):
            turns[-1][1].extend(parts)
        elif role == "tool":
            turns.append(({"role": "user"}, parts))
        else:
            turns.append(({name: value for name, value in message.items() if name != "tool_calls"}, parts))
        follows_result = role == "tool"
    return [fields | {"content": "\n".join(filter(None, parts))} for fields, parts in turns]


def fitted_to(style: CallFormat, messages: list[Message]) -> list[Message]:
    """Llama's and Harmony's templates take one call a turn, and Mistral's only ids of their own kind."""
    if style is HARMONY:
        return _each_call_before_its_result(messages)
    if style is LLAMA:
        return [part for message in messages for part in _one_call_each(message)]
    return list(map(_with_short_ids, messages)) if style.has_short_ids else messages


def tools_fitted_to(style: CallFormat, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Harmony's template fails on a function without a description."""
    if style is not HARMONY:
        return tools
    functions = (tool["function"] for tool in tools)
    return [
        {"type": "function", "function": each | {"description": each.get("description") or ""}} for each in functions
    ]


def _each_call_before_its_result(messages: list[Message]) -> list[Message]:
    """The template credits a result to the latest call."""
    fitted: list[Message] = []
    waiting: list[Message] = []  # the calls of the latest turn that are not written yet
    turn: Message = {}  # its text goes with the first that is

    def write(call: Message) -> None:
        nonlocal turn
        waiting.remove(call)
        fitted.append(turn | {"tool_calls": [call]})
        turn = {"role": "assistant", "content": ""}

    for message in messages:
        if message["role"] == "tool" and waiting:
            write(next((call for call in waiting if call.get("id") == message.get("tool_call_id")), waiting[0]))
        while message["role"] != "tool" and waiting:
            write(waiting[0])
        if message.get("tool_calls"):
            turn, waiting = message, list(message["tool_calls"])
        else:
            fitted.append(message)
    while waiting:
        write(waiting[0])
    return fitted


def _one_call_each(message: Message) -> list[Message]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _with_short_ids(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short_id(str(call.get("id")))} for call in calls]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short_id(str(message.get("tool_call_id")))}
    return message

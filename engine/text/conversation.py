"""Check OpenAI-style messages, and put them in the form that chat templates expect."""

from typing import Any

import msgspec

from headrace.bridge.errors import InvalidRequest
from headrace.bridge.messages import MAX_NESTING, is_too_deep

ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return copies with text for content, objects for tool arguments, and no null fields."""
    return [_normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalize_message(message: dict[str, Any], param: str) -> dict[str, Any]:
    fields = {name: value for name, value in message.items() if value is not None}
    role = fields.get("role")
    if role not in ROLES:
        raise _invalid(f"{param}.role", f"expected one of {', '.join(ROLES)}, got {role!r:.80}")
    if role == "developer":  # OpenAI's newer name, which few templates know
        fields["role"] = "system"

    # Templates ask whether the key is there, so an empty list is left out.
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise _invalid(f"{param}.tool_calls", "expected a list")
    if calls:
        fields["tool_calls"] = [_parse_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
        fields.setdefault("content", "")  # many templates join it to other text without a check
    for name in ("reasoning_content", "reasoning"):  # clients and templates differ on the name
        if name in fields:
            if not isinstance(reasoning := fields[name], str):
                raise _invalid(f"{param}.{name}", "expected text")
            fields |= {"reasoning_content": reasoning, "reasoning": reasoning, "content": fields.get("content", "")}
            break
    fields["content"] = _content_text(fields.get("content"), f"{param}.content")
    return fields


def _content_text(content: object, param: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _invalid(param, "expected text or a list of text parts")
    return "".join(_part_text(part, f"{param}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, param: str) -> str:
    if not isinstance(part, dict):
        raise _invalid(param, "expected an object with a type and a text")
    if part.get("type") == "refusal" and isinstance(refusal := part.get("refusal"), str):
        return refusal
    if part.get("type") != "text":
        raise _invalid(f"{param}.type", f"only 'text' parts are supported, got {part.get('type')!r:.80}")
    if not isinstance(text := part.get("text"), str):
        raise _invalid(f"{param}.text", "expected text")
    return text


def _parse_call(call: object, param: str) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, and would quote OpenAI's string a second time."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        raise _invalid(param, "expected an object with a function")
    if not isinstance(function.get("name"), str):
        raise _invalid(f"{param}.function.name", "expected text")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _invalid(f"{param}.function.arguments", f"expected a JSON object ({error})") from None
    if not isinstance(arguments, dict):
        raise _invalid(f"{param}.function.arguments", "expected a JSON object")
    if is_too_deep(arguments):
        raise _invalid(f"{param}.function.arguments", f"nested more than {MAX_NESTING} levels deep")
    return call | {"function": function | {"arguments": arguments}}


def _invalid(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {reason}", param=param)

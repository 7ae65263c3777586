"""A request's response format and tools as grammars, in llguidance's dialect of Lark."""

import json
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from llguidance import regex_to_lark

from headrace.bridge.errors import InvalidRequest
from headrace.bridge.formats import (
    AllowedTools,
    ChoiceFormat,
    Function,
    JsonSchemaFormat,
    NamedTool,
    RegexFormat,
    ResponseFormat,
    TextFormat,
)
from headrace.bridge.messages import Sampling
from headrace.engine.text.call_formats import GAP, HARMONY, CallFormat, any_name
from headrace.engine.text.reasoning_formats import ReasoningFormat, Thinking

# The time to compile grows with the square of these.
MAX_PATTERN_CHARS = 4096
MAX_KEYS = 2048
MAX_FORCING_CHARS = 32 << 10
_COMBINING_KEYWORDS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties")
# llguidance can overlook a keyword, but not a value: a regex that looks around, or a bound such as -2**63.
_FRAGILE_KEYWORDS = ("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# A message in which Harmony tells the user what it is about to call.
_HARMONY_PREAMBLE = '"<|channel|>commentary<|message|>" THOUGHT'


@dataclass(frozen=True, slots=True)
class OutputConstraint:
    """What an answer may be: a text, in `format` if there is one, or calls to `functions`."""

    format: ResponseFormat | None
    functions: list[Function]
    must_call: bool
    may_call_several: bool

    @classmethod
    def of(cls, sampling: Sampling) -> "OutputConstraint":
        choice, functions = sampling.tool_choice, [tool.function for tool in sampling.tools]
        must_call = choice == "required"
        if isinstance(choice, NamedTool | AllowedTools):
            chosen = [choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools
            names = {tool.function.name for tool in chosen}
            functions = [function for function in functions if function.name in names]
            must_call = isinstance(choice, NamedTool) or choice.allowed_tools.mode == "required"
        return cls(
            None if isinstance(sampling.response_format, TextFormat) else sampling.response_format,
            [] if choice == "none" else functions,
            must_call,
            sampling.parallel_tool_calls and not isinstance(choice, NamedTool),
        )

    def loosened(self) -> "OutputConstraint":
        """Without the patterns and bounds of the tools that are not strict."""
        functions = [
            each if each.strict else msgspec.structs.replace(each, parameters=_without_fragile(each.parameters))
            for each in self.functions
        ]
        return replace(self, functions=functions)

    @property
    def is_guided(self) -> bool:
        return bool(self.format or self.functions)

    @property
    def allows_free_text(self) -> bool:
        return not (self.format or self.must_call)


def format_grammar(response_format: ResponseFormat, reasoning: ReasoningFormat, thinking: Thinking) -> str:
    if isinstance(response_format, RegexFormat):
        _check_size("response_format", {"pattern": response_format.regex})
        rules = ["answer: TEXT", f"TEXT: {_pattern(response_format.regex)}{_no_thought(thinking)}"]
    elif isinstance(response_format, ChoiceFormat):
        choices = " | ".join(map(_literal, response_format.choices))
        rules = ["answer: TEXT", f"TEXT: ({choices}){_no_thought(thinking)}"]
    elif isinstance(response_format, JsonSchemaFormat):
        _check_size("response_format", response_format.json_schema.schema)
        rules = [f"answer: {_json(response_format.json_schema.schema, is_strict=True)}"]
    else:
        rules = [f"answer: {_json({'type': 'object'}, is_strict=True)}"]
    return _grammar(rules, reasoning, thinking, has_regex=isinstance(response_format, RegexFormat))


def calls_grammar(
    constraint: OutputConstraint, style: CallFormat, reasoning: ReasoningFormat, thinking: Thinking
) -> str:
    """The lexer is greedy and never backs up, so the text before a call and the call's head are one lexeme."""
    indexes = range(len(constraint.functions))
    calls = f"({' | '.join(f'FIRST_{index} arguments_{index}' for index in indexes)})"
    if constraint.may_call_several and style.may_repeat:
        calls += f" ({' | '.join(f'NEXT_{index} arguments_{index}' for index in indexes)})*"
    if end := style.closing + style.ending:
        calls += f" {_pattern(end)}"
    rules, lead = [f"answer: {calls}"], _pattern(GAP)
    are_messages = style is HARMONY and thinking != "none"
    if are_messages and constraint.allows_free_text:
        lead = f"({_HARMONY_PREAMBLE})?"
        rules = [f"answer: TEXT | {calls}", f"TEXT: {lead} TEXT_OPENING UNMARKED"]
    elif constraint.allows_free_text:
        trigger = _pattern(style.trigger_for(function.name for function in constraint.functions))
        before = "ANY" if style.may_follow_text else _pattern(GAP)
        rules = [f"answer: TEXT | {calls}", f"TEXT: ANY & ~({before} {trigger} ANY){_no_thought(thinking)}"]
        lead = "TEXT" if style.may_follow_text else lead
    elif thinking == "none" or are_messages:
        lead = ""
    for index, function in enumerate(constraint.functions):
        _check_size("tools", function.parameters)
        head = any_name([function.name]) + style.middle
        rules += [
            f"FIRST_{index}: {lead} {_pattern(style.opening + head)}",
            f"NEXT_{index}: {_pattern(style.closing + style.joint + head)}",
            f"arguments_{index}: {_json(_arguments_schema(function), is_strict=bool(function.strict))}",
        ]
    return _grammar(rules, reasoning, thinking, has_headers=are_messages)


def _grammar(
    rules: list[str],
    reasoning: ReasoningFormat,
    thinking: Thinking,
    *,
    has_regex: bool = False,
    has_headers: bool = False,
) -> str:
    """With `has_headers`, the rules themselves say what opens the text."""
    answer = "TEXT_OPENING answer" if reasoning.text_opening and not has_headers else "answer"
    start = {"none": "answer", "open": f"THOUGHT {answer}", "possible": f"WHOLE_THOUGHT? {answer}"}[thinking]
    marks = " | ".join(map(_literal, (reasoning.closing, *reasoning.reserved)))
    gap = "" if reasoning.text_opening else GAP  # a header comes at once
    shared = [
        "ANY: /(?s:.*)/",
        f"THOUGHT_OPENING: {_pattern(gap)} {_literal(reasoning.opening)}",
        f"TEXT_OPENING: {_pattern(reasoning.text_opening)}",
        f"UNMARKED: ANY & ~(ANY ({marks}) ANY)",
        f"THOUGHT: UNMARKED {_literal(reasoning.closing)} {_pattern(reasoning.sequel)}",
        "WHOLE_THOUGHT: THOUGHT_OPENING THOUGHT",
    ]
    grammar = "\n".join([f"start: {start}", *shared, *rules, ""])
    # Text that the grammar dictates is split into tokens as in training, which helps the model. But each step reads
    # all of that text, and a short pattern can dictate millions of characters.
    if has_regex or '"pattern' in grammar or len(grammar) > MAX_FORCING_CHARS:
        return '%llguidance {"no_forcing": true}\n' + grammar
    return grammar


def _check_size(param: str, schema: object) -> None:
    if isinstance(schema, dict):
        required = schema.get("required")
        if max(len(schema), len(required) if isinstance(required, list) else 0) > MAX_KEYS:
            raise InvalidRequest(f"{param}: too large: an object has over {MAX_KEYS} keys", param=param)
        keyed = schema.get("patternProperties")
        for pattern in (schema.get("pattern"), *(keyed if isinstance(keyed, dict) else ())):
            if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_CHARS:
                raise InvalidRequest(
                    f"{param}: too large: a regex has over {MAX_PATTERN_CHARS} characters", param=param
                )
    if isinstance(schema, dict | list | tuple):
        for child in schema.values() if isinstance(schema, dict) else schema:
            _check_size(param, child)


def _without_fragile(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return [_without_fragile(child) for child in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: child if key in ("const", "enum") else _without_fragile(child)
        for key, child in schema.items()
        if key not in _FRAGILE_KEYWORDS or isinstance(child, dict | bool)  # then it is a property of that name
    }


def _no_thought(thinking: Thinking) -> str:
    return " & ~(THOUGHT_OPENING ANY)" if thinking == "possible" else ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _pattern(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _json(schema: dict[str, Any], *, is_strict: bool) -> str:
    """The only whitespace is one optional space after a comma or colon, so no model can get lost in it."""
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": not is_strict,
        "coerce_one_of": not is_strict,
    }
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False, separators=(",", ":"))


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A function has no use for arguments that it does not list."""
    schema = {"type": "object"} | ({"properties": {}} if function.parameters is None else function.parameters)
    if schema["type"] != "object":
        raise InvalidRequest(f"tools: the parameters of {function.name!r} must be of type 'object'", param="tools")
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or schema.keys() & _COMBINING_KEYWORDS:
        return schema
    is_complete = all(isinstance(name, str) and name in listed for name in required)
    return {"additionalProperties": False} | schema if is_complete else schema

"""How model families write tool calls. The patterns serve both the grammar and the parser, so the two agree."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

GAP = r"[ \n]{0,8}"
_NAME_KEY = rf'{GAP}"name": ?"'
_ARGUMENTS_KEY = rf'",{GAP}"arguments": ?'
_LLAMA_OPENING = rf'\{{(?:{GAP}"type": ?"function",)?{_NAME_KEY}'
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are `opening NAME middle ARGUMENTS (closing joint NAME middle ARGUMENTS)* closing ending`."""

    trigger: str  # the part of `opening` after which only a call can follow
    opening: str
    middle: str
    closing: str
    joint: str
    ending: str = ""
    markers: tuple[str, ...] = ()  # they may be special tokens
    may_follow_text: bool = True
    has_short_ids: bool = False
    may_repeat: bool = True

    def trigger_for(self, names: Iterable[str]) -> str:
        """A call without a marker is told from other JSON by its name."""
        return f'{self.trigger}|{self.opening}(?:{any_name(names)})"'

    def call_id(self, request_id: str, index: int) -> str:
        key = f"{request_id}/{index}"
        return short_id(key) if self.has_short_ids else f"call_{hashlib.sha256(key.encode()).hexdigest()[:24]}"


HERMES = CallFormat(
    trigger=rf"<tool_call>{GAP}\{{",
    opening=rf"<tool_call>{GAP}\{{{_NAME_KEY}",
    middle=_ARGUMENTS_KEY,
    closing=rf"{GAP}\}}{GAP}</tool_call>",
    joint=rf"{GAP}<tool_call>{GAP}\{{{_NAME_KEY}",
    markers=("<tool_call>", "</tool_call>"),
)
LLAMA = CallFormat(
    trigger=r"<\|python_tag\|>",
    opening=rf"(?:<\|python_tag\|>{GAP})?{_LLAMA_OPENING}",
    middle=rf'",{GAP}"(?:parameters|arguments)": ?',
    closing=rf"{GAP}\}}",
    joint=rf";?{GAP}{_LLAMA_OPENING}",
    markers=("<|python_tag|>",),
    may_follow_text=False,
)
MISTRAL = CallFormat(
    trigger=r"\[TOOL_CALLS\]",
    opening=rf"\[TOOL_CALLS\] ?\[{GAP}\{{{_NAME_KEY}",
    middle=_ARGUMENTS_KEY,
    closing=rf'(?:, ?"id": ?"[A-Za-z0-9]{{9}}")?{GAP}\}}',
    joint=rf",{GAP}\{{{_NAME_KEY}",
    ending=rf"{GAP}\]",
    markers=("[TOOL_CALLS]",),
    has_short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    trigger=r"\[TOOL_CALLS\]",
    opening=r"\[TOOL_CALLS\]",
    middle=r"(?:\[CALL_ID\][A-Za-z0-9]{9})?\[ARGS\]",
    closing="",
    joint=r"\[TOOL_CALLS\]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    has_short_ids=True,
)
# Granite 3.1 spells the marker without its bars.
GRANITE = CallFormat(
    trigger=r"<\|tool_call\|>|<tool_call> ?\[",
    opening=rf"(?:<\|tool_call\|>|<tool_call>) ?\[{GAP}\{{{_NAME_KEY}",
    middle=_ARGUMENTS_KEY,
    closing=rf"{GAP}\}}",
    joint=rf",{GAP}\{{{_NAME_KEY}",
    ending=rf"{GAP}\]",
    markers=("<|tool_call|>", "<tool_call>"),
)
# A call is a message of its own, which ends the answer. Its recipient stands before or after its channel.
HARMONY = CallFormat(
    trigger=r"<\|message\|>",
    opening=r"(?:<\|channel\|>(?:commentary|analysis))? to=functions\.",
    middle=r"(?:<\|channel\|>commentary)?(?: ?<\|constrain\|> ?json| json| code)? ?<\|message\|>",
    closing="",
    joint=r"<\|call\|>",
    markers=("<|channel|>", "<|constrain|>", "<|message|>"),
    may_repeat=False,
)


def format_in(template: str) -> CallFormat | None:
    """The format that a chat template writes, if it is one of these."""
    if "<|channel|>" in template and "<|message|>" in template:
        return HARMONY
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # the same tag around XML
    if "<|tool_call|>" in template and "<|start_of_role|>" in template:
        return GRANITE
    return LLAMA if "<|start_header_id|>" in template else None


def any_name(names: Iterable[str]) -> str:
    return "|".join(name.replace(".", r"\.") for name in names)


def short_id(key: str) -> str:
    """Mistral's templates take nine letters or digits, and nothing else."""
    if _SHORT_ID.fullmatch(key):
        return key
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
    return "".join(letters[byte % len(letters)] for byte in hashlib.sha256(key.encode()).digest()[:9])

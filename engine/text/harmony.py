"""Read an answer in Harmony, the format of gpt-oss: a row of messages, each with a header that names its channel."""

from typing import Literal

import regex

from headrace.engine.text.reasoning_formats import Thinking

MAX_HEADER_CHARS = 256
BETWEEN_MESSAGES = "\n\n"

_HEADER = regex.compile(
    rf"(?:<\|start\|>(?:assistant)?|(?=<\|channel\|>| to=))(?P<fields>.{{0,{MAX_HEADER_CHARS}}}?<\|message\|>)",
    regex.DOTALL,
)
# The model sometimes begins a message without ending the one before.
_BODY_END = regex.compile(r"<\|end\|>|(?P<next><\|start\|>|<\|channel\|>)")

Channel = Literal["reasoning", "text"]


class HarmonySplitter:
    """The `analysis` channel is reasoning, and the others are text.

    With `is_guided` a grammar has the last message in hand, so that passes unread, and a call keeps its header.
    """

    def __init__(self, thinking: Thinking, *, is_guided: bool) -> None:
        self._is_guided = is_guided
        self._channel: Channel | None = "reasoning" if thinking == "open" else None
        self._begun: set[Channel] = set()
        self._separator = ""
        self._held = ""
        self.is_over = False  # the last message has begun
        self.was_thinking = False  # during the last push

    @property
    def is_thinking(self) -> bool:
        return self._channel == "reasoning"

    def is_framing(self, is_marker: bool) -> bool:
        """Whether the next token stands between messages, where no stop string applies."""
        return is_marker or self._channel is None

    def push(self, new_text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that are newly certain."""
        self._held += new_text
        found: dict[Channel, str] = {"reasoning": "", "text": ""}
        self.was_thinking = self.is_thinking
        while self._held and (channel := self._channel or self._take_header()):
            self.was_thinking |= self.is_thinking
            if body := self._take_body():
                found[channel] += self._separator + body
                self._separator = ""
                self._begun.add(channel)
            if self._channel:
                break
        return found["reasoning"], found["text"]

    def flush(self) -> tuple[str, str]:
        """A header that was cut short says nothing."""
        held, self._held = self._held, ""
        return (held if self._channel == "reasoning" else "", held if self._channel == "text" else "")

    def _take_header(self) -> Channel | None:
        """The channel of the message, or None until that is known. What has no header is text."""
        match = _HEADER.match(self._held, partial=True)
        if match and match.partial:
            return None
        fields = match["fields"] if match else ""
        name = fields.partition("<|channel|>")[2].lstrip()  # some tokenizers put a space after a special token
        is_call = self._is_guided and " to=" in fields
        if match:
            self._held = self._held[match.start("fields") if is_call else match.end() :]
        self._channel = "reasoning" if name.startswith("analysis") and not is_call else "text"
        self._separator = BETWEEN_MESSAGES if self._channel in self._begun and not is_call else ""
        self.is_over |= is_call or not match or name.startswith("final")
        return self._channel

    def _take_body(self) -> str:
        held, self._held = self._held, ""
        match = None if self.is_over and self._is_guided else _BODY_END.search(held, partial=True)
        if not match:
            return held
        if match.partial:
            self._held = match[0]
        else:
            self._held, self._channel = (match["next"] or "") + held[match.end() :], None
        return held[: match.start()]

"""Keep the reasoning that opens an answer apart from the rest."""

import regex

from headrace.engine.text.call_formats import GAP
from headrace.engine.text.harmony import HarmonySplitter
from headrace.engine.text.reasoning_formats import HARMONY_CHANNELS, MAX_NEWLINES, NEWLINES, ReasoningFormat, Thinking


class TagSplitter:
    """For a thought between two tags."""

    def __init__(self, style: ReasoningFormat, thinking: Thinking) -> None:
        self._state = thinking
        self._opening = regex.compile(GAP + regex.escape(style.opening))
        self._closing = regex.compile(NEWLINES + regex.escape(style.closing))
        self._wrapper = style.wrapper
        self._unwrapper: _Unwrapper | None = None
        self._held = ""
        self._num_droppable = 0  # newlines
        self.was_thinking = False  # during the last push

    @property
    def is_thinking(self) -> bool:
        return self._state == "open"

    @property
    def is_over(self) -> bool:
        """No more reasoning can come."""
        return self._state == "none"

    def is_framing(self, is_marker: bool) -> bool:
        """Never, so that a caller can stop at the closing tag."""
        return False

    def push(self, new_text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that are newly certain."""
        text, self._held, reasoning = self._held + new_text, "", ""
        if self._state == "possible" and text:
            match = self._opening.match(text, partial=True)
            if match and match.partial:
                self._held = text
                return "", ""
            self._state = "open" if match else "none"
            if match:
                text, self._num_droppable = text[match.end() :], MAX_NEWLINES
        self.was_thinking = self.is_thinking
        if self.was_thinking:
            text = self._drop_newlines(text)
            if not (match := self._closing.search(text, partial=True)):
                return text, ""
            reasoning = text[: match.start()]
            if match.partial:
                self._held = match[0]
                return reasoning, ""
            text, self._state, self._num_droppable = text[match.end() :], "none", MAX_NEWLINES
            self._unwrapper = _Unwrapper(*self._wrapper) if self._wrapper else None
        text = self._drop_newlines(text)
        return reasoning, self._unwrapper.push(text) if self._unwrapper else text

    def flush(self) -> tuple[str, str]:
        if self._unwrapper:
            return "", self._unwrapper.flush()
        held, self._held = self._held, ""
        return (held, "") if self._state == "open" else ("", held)

    def _drop_newlines(self, text: str) -> str:
        while self._num_droppable and text:
            if text[0] == "\n":
                text, self._num_droppable = text[1:], self._num_droppable - 1
            else:
                self._num_droppable = 0
        return text


class _Unwrapper:
    """Drops one tag from the very start of a text, and another from its very end."""

    def __init__(self, opening: str, closing: str) -> None:
        self._opening = regex.compile(GAP + regex.escape(opening))
        self._closing = regex.compile(rf"{regex.escape(closing)}{GAP}\Z")
        self._has_begun = False
        self._held = ""

    def push(self, new_text: str) -> str:
        text, self._held = self._held + new_text, ""
        if not self._has_begun:
            match = self._opening.match(text, partial=True)
            if match and match.partial:
                self._held = text
                return ""
            text, self._has_begun = text[match.end() if match else 0 :], True
        if match := self._closing.search(text, partial=True):
            text, self._held = text[: match.start()], match[0]
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._closing.match(held) else held


ReasoningSplitter = TagSplitter | HarmonySplitter


def splitter_for(style: ReasoningFormat, thinking: Thinking, *, is_guided: bool) -> ReasoningSplitter | None:
    if thinking == "none":
        return None
    if style is HARMONY_CHANNELS:
        return HarmonySplitter(thinking, is_guided=is_guided)
    return TagSplitter(style, thinking)

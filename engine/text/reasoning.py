"""Keep the reasoning that opens an answer apart from the rest."""

from typing import Literal

import regex

from headrace.engine.text.call_formats import GAP

OPENING, CLOSING = "<think>", "</think>"
MAX_NEWLINES = 2  # next to a tag, so many belong to it

# Where an answer begins: the model may open a thought, the prompt has opened one, or there is none.
Thinking = Literal["possible", "open", "none"]


class ReasoningSplitter:
    def __init__(self, thinking: Thinking) -> None:
        self._state = thinking
        self._opening = regex.compile(GAP + OPENING)
        self._closing = regex.compile(rf"\n{{0,{MAX_NEWLINES}}}{CLOSING}")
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
        return reasoning, self._drop_newlines(text)

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._state == "open" else ("", held)

    def _drop_newlines(self, text: str) -> str:
        while self._num_droppable and text:
            if text[0] == "\n":
                text, self._num_droppable = text[1:], self._num_droppable - 1
            else:
                self._num_droppable = 0
        return text

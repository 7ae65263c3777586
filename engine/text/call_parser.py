"""Take tool calls out of an answer's text as it arrives."""

import regex

from headrace.bridge.results import ToolCallDelta
from headrace.engine.text.call_formats import GAP, CallFormat, any_name


class CallParser:
    """Holds text back while it could be the start of a call. Arguments pass through as the model writes them."""

    def __init__(self, style: CallFormat, names: list[str], request_id: str, *, may_follow_text: bool) -> None:
        self.num_calls = 0
        self._style = style
        self._request_id = request_id
        self._may_follow_text = may_follow_text
        head = rf"(?P<name>{any_name(names)}){style.middle}\{{"
        self._first = regex.compile(GAP + style.opening + head)
        self._next = regex.compile(style.closing + style.joint + head)
        self._end = regex.compile(f"{style.closing}(?:{style.ending})?")
        self._held = ""
        self._is_plain = False  # no call can come any more
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and not self._depth

    def push(self, new_text: str) -> tuple[str, list[ToolCallDelta]]:
        self._held += new_text
        text, deltas = "", []
        if self._depth and self._held:
            deltas.append(ToolCallDelta(self.num_calls - 1, self._take_arguments()))
        while self._held and not self._depth:
            match = self._next.match(self._held) if self.num_calls else self._find_first()
            if self.num_calls and not match:  # the grammar lets only another call or the end follow
                break
            start = match.start() if match else len(self._held)
            text += self._held[:start]
            if not match or match.partial:
                self._held = self._held[start:]
                break
            self._held = self._held[match.end() - 1 :]
            call_id = self._style.call_id(self._request_id, self.num_calls)
            deltas.append(ToolCallDelta(self.num_calls, self._take_arguments(), call_id, match["name"]))
            self.num_calls += 1
        return text, deltas

    def flush(self) -> str:
        """What never became a call is text after all, but for the marks that close the last one."""
        held, self._held = self._held, ""
        if self.num_calls and (end := self._end.match(held, partial=True)):
            return held[end.end() :].strip()
        return held

    def _find_first(self) -> "regex.Match[str] | None":
        if self._may_follow_text:
            return self._first.search(self._held, partial=True)
        match = None if self._is_plain else self._first.match(self._held, partial=True)
        self._is_plain = match is None
        return match

    def _take_arguments(self) -> str:
        """Up to the brace that closes them, if it has come."""
        held = self._held
        for index, character in enumerate(held):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self._held = held[index + 1 :]
                    return held[: index + 1]
        self._held = ""
        return held

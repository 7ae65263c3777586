"""Cut a stream of text at its first stop string."""


class StopFilter:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, stop: tuple[str, ...]) -> None:
        self.match: str | None = None
        self._stop = stop
        self._held = ""

    def push(self, new_text: str, *, may_stop: bool) -> str:
        if self.match:
            return ""
        if not self._stop:
            return new_text
        text = self._held + new_text
        if may_stop and (found := self._first_match(text)):
            (start, self.match), self._held = found, ""
            return text[:start]
        # A position that fails this test is released, so each is given up only once.
        num_safe = next((index for index in range(len(text)) if self._begins_stop(text[index:])), len(text))
        self._held = text[num_safe:]
        return text[:num_safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, str] | None:
        """A match must end in the new text: one inside the held text has been passed over."""
        matches = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stop)
        return min((match for match in matches if match[0] >= 0), default=None)

    def _begins_stop(self, tail: str) -> bool:
        return any(len(tail) < len(stop) and stop.startswith(tail) for stop in self._stop)

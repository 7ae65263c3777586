"""End a thought that has had its tokens, whatever the model and its template make of an effort."""

from types import MappingProxyType

from headrace.bridge.messages import Sampling

_TOKENS_BY_EFFORT = MappingProxyType({"none": 0, "minimal": 256, "low": 1024, "medium": 8192})


def thought_budget(sampling: Sampling) -> int | None:
    if sampling.thinking_token_budget is not None and sampling.reasoning_effort != "none":
        return sampling.thinking_token_budget
    return _TOKENS_BY_EFFORT.get(sampling.reasoning_effort or "")


class ThoughtLimit:
    def __init__(self, budget: int, closing_ids: list[int], vocab_size: int) -> None:
        self._budget = budget
        self._closing_ids = closing_ids
        self._num_mask_bytes = -(-vocab_size // 32) * 4
        self._start: int | None = None  # where in the answer the closing tag begins

    @property
    def is_reached(self) -> bool:
        return self._start is not None

    def mask(self, num_tokens: int, *, is_mid_character: bool) -> bytes:
        """For the token after so many of an open thought: the next of the closing tag, or empty if it is free."""
        if self._start is None:
            if num_tokens < self._budget or is_mid_character:
                return b""
            self._start = num_tokens
        rest = self._closing_ids[num_tokens - self._start :]
        return (1 << rest[0]).to_bytes(self._num_mask_bytes, "little") if rest else b""

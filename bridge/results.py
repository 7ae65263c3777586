"""What callers get back. These are dataclasses, so that a Flask view can return them inside its JSON."""

from dataclasses import dataclass

from headrace.bridge.messages import FinishReason


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_tokens` is the part of `prompt_tokens` that came from the prefix cache."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole answer."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of an answer. Only the last has `finish_reason` and `usage`, and only its `text` can be empty."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    usage: Usage | None = None

"""Folds a request's events into chunks or a whole answer."""

from headrace.bridge.errors import ErrorRecord
from headrace.bridge.messages import Accepted, Event, FinishReason, Output
from headrace.bridge.results import Chunk, Completion, Usage


class Transcript:
    """What has arrived and was not yet taken. Its owner does the locking."""

    def __init__(self) -> None:
        self.is_accepted = False
        self.finish_reason: FinishReason | None = None
        # A stored exception would tie its traceback's frames into a cycle, so each raise builds a new one.
        self.error: ErrorRecord | None = None
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._num_prompt_tokens = self._num_cached_tokens = self._num_generated_tokens = 0

    @property
    def has_text(self) -> bool:
        return bool(self._texts)

    @property
    def is_over(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def add(self, event: Event) -> None:
        if isinstance(event, Output):
            if event.text:
                self._texts.append(event.text)
            self._token_ids += event.token_ids
            self._num_generated_tokens += len(event.token_ids)
            self._num_cached_tokens = event.num_cached_tokens or self._num_cached_tokens
            self.finish_reason = event.finish_reason
        elif isinstance(event, Accepted):
            self.is_accepted = True
            self._num_prompt_tokens = event.num_prompt_tokens
        else:
            self.error = event.error

    def take_chunk(self) -> Chunk:
        usage = self._usage() if self.finish_reason else None
        chunk = Chunk("".join(self._texts), self._token_ids, self.finish_reason, usage)
        self._texts, self._token_ids = [], []
        return chunk

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion("".join(self._texts), self._token_ids, self.finish_reason, self._usage())

    def _usage(self) -> Usage:
        return Usage(self._num_prompt_tokens, self._num_generated_tokens, self._num_cached_tokens)

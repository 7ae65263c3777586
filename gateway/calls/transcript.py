"""Folds a request's events into chunks or a whole answer."""

from headrace.bridge.errors import ErrorRecord
from headrace.bridge.messages import Accepted, Event, Output
from headrace.bridge.results import Chunk, Completion, FinishReason, Usage, join_chunks, merge_deltas


class Transcript:
    """What has arrived and was not yet taken. Its owner does the locking."""

    def __init__(self, num_resumed_tokens: int = 0) -> None:
        self.accepted: Accepted | None = None
        self.has_content = False
        self.finish_reason: FinishReason | None = None
        # A stored exception would tie its traceback's frames into a cycle, so each raise builds a new one.
        self.error: ErrorRecord | None = None
        self.num_cached_tokens = 0
        self._outputs: list[Output] = []
        self._num_generated_tokens = num_resumed_tokens

    @property
    def is_over(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def add(self, event: Event) -> None:
        if isinstance(event, Output):
            self._outputs.append(event)
            self.has_content = self.has_content or event.has_content
            self._num_generated_tokens += len(event.token_ids)
            self.num_cached_tokens = event.num_cached_tokens or self.num_cached_tokens
            self.finish_reason = event.finish_reason
        elif isinstance(event, Accepted):
            self.accepted = event
        else:
            self.error = event.error

    def take_chunk(self) -> Chunk:
        outputs, self._outputs, self.has_content = self._outputs, [], False
        last = outputs[-1]
        if len(outputs) == 1 and not last.finish_reason:  # most chunks
            calls, logprobs = list(last.tool_calls), list(last.logprobs)
            return Chunk(last.text, last.token_ids, None, None, last.reasoning, calls, logprobs)
        return Chunk(
            text="".join(output.text for output in outputs),
            token_ids=[token_id for output in outputs for token_id in output.token_ids],
            finish_reason=last.finish_reason,
            usage=self._usage(last) if last.finish_reason else None,
            reasoning="".join(output.reasoning for output in outputs),
            tool_calls=merge_deltas(delta for output in outputs for delta in output.tool_calls),
            logprobs=[logprob for output in outputs for logprob in output.logprobs],
            stop_string=last.stop_string,
        )

    def take_completion(self) -> Completion:
        return join_chunks([self.take_chunk()])

    def _usage(self, last: Output) -> Usage:
        num_prompt_tokens = self.accepted.num_prompt_tokens if self.accepted else 0
        return Usage(num_prompt_tokens, self._num_generated_tokens, self.num_cached_tokens, last.num_reasoning_tokens)

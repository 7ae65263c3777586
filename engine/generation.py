"""One request's answer: tokens become text, and the text decides when it ends."""

from headrace.bridge.messages import Output
from headrace.bridge.results import FinishReason
from headrace.engine.sequence import Sequence
from headrace.engine.text.detokenizer import Detokenizer
from headrace.engine.worker.protocol import Score


class Generation:
    def __init__(
        self, request_id: str, sequence: Sequence, detokenizer: Detokenizer, end_ids: set[int], silent_ids: set[int]
    ) -> None:
        self.sequence = sequence
        self._request_id = request_id
        self._detokenizer = detokenizer
        self._end_ids = end_ids
        self._silent_ids = silent_ids
        self._length = sequence.choice.num_prompt_tokens

    def push(self, token_id: int, score: Score | None = None) -> Output:
        """Depends on the tokens alone, so pushing them again rebuilds a lost request's held-back text."""
        self._length += 1
        sequence, detokenizer = self.sequence, self._detokenizer
        text = ""
        if token_id not in self._silent_ids:
            text = detokenizer.push(token_id, may_stop=self._length >= sequence.min_len)
        reason: FinishReason | None = None
        if detokenizer.stopped:
            reason = "stop"
        elif token_id in self._end_ids or self._length >= sequence.max_len:
            text += detokenizer.flush()
            reason = "stop" if token_id in self._end_ids or detokenizer.stopped else "length"
        return Output(self._request_id, [token_id], text, reason, sequence.num_cached or 0)

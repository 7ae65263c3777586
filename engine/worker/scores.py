"""Read a step's samples and scores out of buffers on the host."""

from collections.abc import Sequence

from torch import Tensor

from headrace.engine.protocol import Row, Sampled, Score
from headrace.kernels.interface import Scores


def is_scored(row: Row) -> bool:
    return row.num_samples > 0 and (row.params.top_logprobs is not None or bool(row.targets))


class SampleReader:
    def __init__(self, samples: Tensor, scores: Scores, vocab_size: int) -> None:
        self._samples = samples.numpy()
        self._logprobs = scores.logprobs.numpy()
        self._top_ids = scores.top_ids.numpy()
        self._top_logprobs = scores.top_logprobs.numpy()
        self._vocab_size = vocab_size

    def read(self, rows: Sequence[Row]) -> Sampled:
        scores, end = [], 0
        for row in rows:
            first, end = end, end + row.num_samples
            if (count := row.params.top_logprobs) is not None:
                scores += [self._score(index, min(count, self._vocab_size)) for index in range(first, end)]
        return Sampled(self._samples[:end].tolist(), scores)

    def _score(self, index: int, count: int) -> Score:
        if self._samples[index] < 0:
            return Score(0.0, [], [])  # no NaN, which would make the ranks' replies unequal
        top_ids, top_logprobs = self._top_ids[index, :count].tolist(), self._top_logprobs[index, :count].tolist()
        return Score(float(self._logprobs[index]), top_ids, top_logprobs)

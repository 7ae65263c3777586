"""Log-probabilities in arrays, at 12 bytes each. As `Logprob` objects they take over 300."""

import math
from array import array
from collections.abc import Iterable, Iterator

from headrace.bridge.results import Logprob

Label = tuple[int, str, bytes]  # a token's id, text and bytes


class Labels:
    """Numbers the tokens that a call has met, so that each is spelled out only once."""

    def __init__(self) -> None:
        self.by_number: list[Label] = []
        self._numbers: dict[Label, int] = {}

    def number_of(self, score: Logprob) -> int:
        label = score.token_id, score.token, bytes(score.bytes)
        number = self._numbers.setdefault(label, len(self.by_number))
        if number == len(self.by_number):
            self.by_number.append(label)
        return number


class _Run:
    """Each token's entry is followed by those of its alternatives."""

    __slots__ = ("labels", "num_alternatives", "numbers", "values")

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.num_alternatives = bytearray()
        self.numbers = array("I")
        self.values = array("d")  # NaN stands for None

    def append(self, score: Logprob) -> None:
        entries = [score, *score.top_logprobs]
        self.num_alternatives.append(len(score.top_logprobs))
        self.numbers.extend(map(self.labels.number_of, entries))
        self.values.extend([math.nan if entry.logprob is None else entry.logprob for entry in entries])

    def unpack(self, with_alternatives: bool) -> Iterator[Logprob]:
        start = 0
        for count in self.num_alternatives:
            places = range(start + 1, start + 1 + count) if with_alternatives else ()
            yield self._entry(start, [self._entry(place, []) for place in places])
            start += 1 + count

    def _entry(self, place: int, alternatives: list[Logprob]) -> Logprob:
        token_id, token, spelling = self.labels.by_number[self.numbers[place]]
        value = self.values[place]
        return Logprob(token_id, token, list(spelling), None if math.isnan(value) else value, alternatives)


class PackedLogprobs:
    """Stands in for a list of `Logprob`s that is only extended, measured and iterated."""

    def __init__(self, labels: Labels | None = None) -> None:
        self._labels = labels or Labels()
        self._runs: list[_Run] = []
        self._own_run: _Run | None = None
        self._length = 0

    def extend(self, scores: Iterable[Logprob]) -> None:
        """Another `PackedLogprobs` is shared and not copied, so it must not grow afterwards."""
        if isinstance(scores, PackedLogprobs):
            self._runs += scores._runs
            self._own_run = None
            self._length += len(scores)
            return
        for score in scores:
            if self._own_run is None:
                self._own_run = _Run(self._labels)
                self._runs.append(self._own_run)
            self._own_run.append(score)
            self._length += 1

    def without_alternatives(self) -> list[Logprob]:
        return [score for run in self._runs for score in run.unpack(with_alternatives=False)]

    def __iter__(self) -> Iterator[Logprob]:
        for run in self._runs:
            yield from run.unpack(with_alternatives=True)

    def __len__(self) -> int:
        return self._length

"""Which drafts a step gets: those that raise its expected tokens for its expected time.

Time is counted in rows. A step takes `step_rows` for reading the weights, and one more for each of its tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Self

from headrace.engine.protocol import Ready
from headrace.engine.scheduler.sequence import Sequence
from headrace.engine.scheduler.speculation.tally import Tally

# The policy is forgiving: on a processor with half or twice the figure, it gains nearly as much.
CPU_STEP_ROWS = 6
GPU_STEP_ROWS = 100
LEAST_SPEED_UP = 1.02
OVERLAP_SPEED_UP = 1.15  # what planning a step ahead is worth, which a step with drafts forgoes
SEARCHED_TOKENS = 1 << 18  # in one step, by all its sequences together: about a millisecond
EXPECTED_OF_MODEL = 0.75
MODEL_MEMORY = 0.998  # over a step, so that a draft model that did badly is tried again in time
EXPECTED_ANSWER = 128  # tokens that an answer still has to go, or as many as it has come
CATCH_UP_SHARE = 0.25  # of the weights' reading for those tokens, which the draft model may spend on catching up


@dataclass(slots=True)
class Drafts:
    tokens: dict[int, list[int]]  # by the sequence's place in the step
    by_model: bool = False  # the tokens only hold places, which the worker fills


class Speculator:
    def __init__(
        self, max_tokens: int, step_rows: float, *, overlaps: bool = False, model_cost: float | None = None
    ) -> None:
        """`model_cost` is the time of the draft model's step, if there is one, as a share of the served model's."""
        self._max_tokens = max_tokens
        self._step_rows = step_rows
        self._least_speed_up = OVERLAP_SPEED_UP if overlaps else LEAST_SPEED_UP
        self._model_cost = model_cost
        self._model_tally = Tally()

    @classmethod
    def of(cls, ready: Ready, max_tokens: int) -> Self:
        step_rows = CPU_STEP_ROWS if ready.device == "cpu" else GPU_STEP_ROWS
        return cls(max_tokens, step_rows, overlaps=ready.steps_in_flight > 1, model_cost=ready.draft_cost)

    def propose(self, sequences: list[Sequence], room: int) -> Drafts:
        """For a planned step of one token from each sequence, which has `room` for so many more."""
        speed_up, sizes = self._choose(self._lookup_chances(sequences), len(sequences), room, 0.0)
        if self._model_cost is not None:
            self._model_tally.fade(MODEL_MEMORY)
            chances = self._model_chances(sequences, self._model_cost)
            model_speed_up, model_sizes = self._choose(chances, len(sequences), room, self._model_cost)
            if model_speed_up > max(speed_up, self._least_speed_up):
                return Drafts({index: [0] * size for index, size in model_sizes.items()}, by_model=True)
        if speed_up < self._least_speed_up:
            return Drafts({})
        return Drafts({index: _looked_up(sequences[index], size) for index, size in sizes.items()})

    def is_promising(self, sequences: list[Sequence]) -> bool:
        """Whether these would likely get drafts, if their next step waited for the samples of the one in flight."""
        chances = self._lookup_chances(sequences, waits=True)
        speed_up, _ = self._choose(chances, len(sequences), self._max_tokens * len(sequences), 0.0)
        return speed_up >= self._least_speed_up

    def note_model_draft(self, sequence: Sequence, draft: list[int], samples: list[int]) -> None:
        sequence.num_seen_by_draft_model = len(sequence.token_ids) + len(draft)
        if not draft:  # it is beyond the draft model's context, and should leave the steps to the lookup
            sequence.draft_model_tally.note(is_hit=False)
        for guess, token_id in zip(draft, samples, strict=False):
            for tally in (sequence.draft_model_tally, self._model_tally):
                tally.note(is_hit=guess == token_id)
            if guess != token_id:
                break

    def _lookup_chances(self, sequences: list[Sequence], *, waits: bool = False) -> dict[int, Iterator[float]]:
        chances: dict[int, Iterator[float]] = {}
        reach = SEARCHED_TOKENS // len(sequences)
        for index, sequence in enumerate(sequences):
            if not sequence.is_guided and sequence.lookup.follow(sequence.token_ids, reach):
                skipped = 0 if waits else _num_unknown(sequence)
                chances[index] = islice(sequence.lookup.chances(), skipped, skipped + self._most_drafts(sequence))
        return chances

    def _model_chances(self, sequences: list[Sequence], cost: float) -> dict[int, Iterator[float]]:
        chances: dict[int, Iterator[float]] = {}
        expected = self._model_tally.chance(EXPECTED_OF_MODEL)
        for index, sequence in enumerate(sequences):
            length, tally = len(sequence.token_ids), sequence.draft_model_tally
            tally.fade(MODEL_MEMORY)
            behind = length - max(sequence.num_seen_by_draft_model, sequence.num_cached or 0)
            ahead = min(sequence.max_len - length, max(EXPECTED_ANSWER, length - sequence.params.num_prompt_tokens))
            is_worth_catching_up = behind * cost <= CATCH_UP_SHARE * ahead * self._step_rows / len(sequences)
            if is_worth_catching_up and not sequence.is_guided and not _num_unknown(sequence):
                chances[index] = islice(map(tally.chance(expected).__pow__, count(1)), self._most_drafts(sequence))
        return chances

    def _most_drafts(self, sequence: Sequence) -> int:
        """A row's samples share one mask, so a draft stops short of where that changes."""
        end = sequence.num_computed
        limit = min(sequence.min_len, sequence.max_len) if end < sequence.min_len else sequence.max_len
        return min(self._max_tokens, limit - end - 1)

    def _choose(
        self, chances: dict[int, Iterator[float]], num_rows: int, room: int, cost: float
    ) -> tuple[float, dict[int, int]]:
        """Lengthen the drafts a token at a time, while that pays. Returns the expected speed-up, and their sizes."""
        tokens, rows = float(num_rows), self._step_rows + num_rows
        plain_rate = tokens / rows
        sizes: dict[int, int] = {}
        growing = list(chances)
        while growing:
            least = (1 + cost) * tokens / rows
            offers = [(chance, index) for index in growing if (chance := next(chances[index], 0.0)) > least]
            offers = sorted(offers, reverse=True)[:room]
            more_tokens = sum(chance for chance, _ in offers)
            more_rows = cost * self._step_rows + (1 + cost) * len(offers)
            if more_tokens * rows <= tokens * more_rows:
                break
            tokens, rows, room = tokens + more_tokens, rows + more_rows, room - len(offers)
            growing = [index for _, index in offers]
            for index in growing:
                sizes[index] = sizes.get(index, 0) + 1
        return tokens / rows / plain_rate, sizes


def _num_unknown(sequence: Sequence) -> int:
    """1 if its row carries a sample of the step in flight. A draft then takes the lookup to be right about that."""
    return sequence.num_computed - len(sequence.token_ids)


def _looked_up(sequence: Sequence, size: int) -> list[int]:
    skipped = _num_unknown(sequence)
    return sequence.lookup.draft(sequence.token_ids, skipped + size)[skipped:]

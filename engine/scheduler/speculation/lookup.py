"""Drafts from a sequence's own past: what followed the last time that it ended in these tokens."""

from array import array
from collections.abc import Iterator
from itertools import count, cycle, islice

from headrace.engine.scheduler.speculation.tally import Tally

WIDTH = array("i").itemsize
SHORTEST_MATCH = 2
LONGEST_SOUGHT = 8  # a match this long is followed until it breaks
# Matches fall into grades by their length. Each grade starts from how often it is right in English chat and editing.
GRADES = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 3, 3, 4)
EXPECTED = (0.3, 0.45, 0.6, 0.8, 0.95)


class Lookup:
    """Its guess is judged at every token, drafted or not, so backing off needs no trial to end."""

    def __init__(self) -> None:
        self._text = bytearray()  # the tokens so far, in a form that is searched at the speed of C
        self._source = 0  # the position of the token that is expected next; 0 without a match
        self._length = 0  # of the match
        self._tallies = [Tally() for _ in EXPECTED]

    def follow(self, token_ids: "array[int]", reach: int) -> bool:
        """Catch up, and look among the last `reach` tokens for a longer match; true if there is any match."""
        new = token_ids[len(self._text) // WIDTH :]
        self._text += new
        for token_id in new:
            if not self._source:
                break
            is_hit = token_ids[self._source] == token_id
            self._tallies[_grade(self._length)].note(is_hit=is_hit)
            self._source, self._length = (self._source + 1, self._length + 1) if is_hit else (0, 0)
        if new:
            self._search(WIDTH * max(0, len(token_ids) - reach))
        return self._source > 0

    def chances(self) -> Iterator[float]:
        """For each further token of the draft: that it is right, and all before it."""
        chance = 1.0
        for grade in map(_grade, count(self._length)):
            chance *= self._tallies[grade].chance(EXPECTED[grade])
            yield chance

    def draft(self, token_ids: "array[int]", size: int) -> list[int]:
        """A match that runs into the end is a loop, and goes round again."""
        return list(islice(cycle(token_ids[self._source : self._source + size]), size))

    def _search(self, first: int) -> None:
        """One pass backwards: a longer match can only lie at or before the latest shorter one."""
        text, end = self._text, len(self._text) - WIDTH
        for length in range(max(SHORTEST_MATCH, self._length + 1), LONGEST_SOUGHT + 1):
            found = text.rfind(text[-WIDTH * length :], first, end)
            if found < 0 or found % WIDTH:
                return
            end = found + WIDTH * length
            self._source, self._length = end // WIDTH, length


def _grade(length: int) -> int:
    return GRADES[min(length, len(GRADES) - 1)]

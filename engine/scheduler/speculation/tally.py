"""How often a kind of guess has been right lately."""

from dataclasses import dataclass

PRIOR_TRIALS = 4  # what an expectation weighs against experience
MEMORY = 0.97  # what is left of a trial after the next


@dataclass(slots=True)
class Tally:
    hits: float = 0.0
    trials: float = 0.0

    def note(self, *, is_hit: bool) -> None:
        self.hits, self.trials = MEMORY * self.hits + is_hit, MEMORY * self.trials + 1

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.trials *= kept

    def chance(self, expected: float) -> float:
        return (self.hits + PRIOR_TRIALS * expected) / (self.trials + PRIOR_TRIALS)

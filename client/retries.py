"""Whether a failed attempt is made again, and when."""

import random
import time
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime

from headrace.bridge.errors import HeadraceError, Overloaded, Unavailable

FIRST_PAUSE_S, MAX_PAUSE_S = 0.25, 8.0
MAX_RETRY_AFTER_S = 60.0
MAX_JITTER = 0.25


@dataclass(eq=False)
class Crowd:
    """The calls of one `map`, which may be what fills the engine."""

    served: set["Retries"] = field(default_factory=set)  # at this moment
    num_admitted: int = 0


class Retries:
    """One call's. Progress refills them."""

    def __init__(self, limit: int, crowd: Crowd | None = None) -> None:
        self._limit = limit
        self._crowd = crowd or Crowd()
        self._num_admitted = self._crowd.num_admitted
        self._num_spent = 0

    def note_admission(self) -> None:
        self._crowd.served.add(self)
        self._crowd.num_admitted += 1
        self._num_admitted = self._crowd.num_admitted

    def note_progress(self) -> None:
        self._num_spent = 0

    def note_end(self) -> None:
        """Of an attempt."""
        self._crowd.served.discard(self)

    def pause_after(self, error: HeadraceError) -> float | None:
        """`None` if the call is to fail."""
        crowd, asked_s = self._crowd, error.retry_after or 0
        if not isinstance(error, Unavailable) or asked_s > MAX_RETRY_AFTER_S:
            return None
        if isinstance(error, Overloaded) and (crowd.served or crowd.num_admitted != self._num_admitted):
            self._num_spent, self._num_admitted = 0, crowd.num_admitted
        if self._num_spent >= self._limit:
            return None
        back_off_s = min(FIRST_PAUSE_S * 2.0 ** min(self._num_spent, 30), MAX_PAUSE_S)
        self._num_spent += 1
        # Not the module's own generator, which the program may have seeded.
        return max(asked_s, back_off_s) * random.SystemRandom().uniform(1, 1 + MAX_JITTER)


def parse_retry_after(header: str) -> float | None:
    """Seconds, or a date."""
    try:
        return max(0.0, float(header))
    except ValueError:
        pass
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None

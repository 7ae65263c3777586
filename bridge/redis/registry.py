"""The consumers that are alive, as they last described themselves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import msgspec

from headrace.bridge.errors import EngineUnreachable, HeadraceError
from headrace.bridge.fingerprints import weights_of
from headrace.bridge.messages import EngineStatus
from headrace.bridge.redis.server import Scripts


@dataclass(frozen=True)
class ConsumerRegistry:
    consumers: dict[bytes, list[EngineStatus]]
    num_unclaimed: int

    @classmethod
    def read(cls, scripts: Scripts) -> Self:
        num_unclaimed, *entries = scripts.run("registry")
        consumers = {name: msgspec.json.decode(status, type=list[EngineStatus]) for name, status in sorted(entries)}
        return cls(consumers, num_unclaimed)

    def statuses(self) -> list[EngineStatus]:
        """Requests that are still in Redis count as waiting on the first."""
        statuses = [status for some in self.consumers.values() for status in some]
        if statuses:
            statuses[0] = msgspec.structs.replace(statuses[0], waiting=statuses[0].waiting + self.num_unclaimed)
        return statuses

    @cached_property
    def weights(self) -> set[str]:
        """Of the consumers that serve. A release without fingerprints adds the empty text."""
        return {weights_of(status.fingerprint) for status in self.statuses() if status.is_serving}

    @cached_property
    def has_starting(self) -> bool:
        return any(status.state == "starting" for status in self.statuses())

    def warnings(self) -> tuple[str, ...]:
        known = sorted(self.weights - {""})
        if len(known) < 2:
            return ()
        return (
            f"The engines of this queue hold different weights ({', '.join(known)}), and a new request may get any "
            "of them. Unless you are replacing the model, give each its own `queue`.",
        )

    def refusal(self, queue: str) -> HeadraceError | None:
        """Why no consumer would take a live request."""
        statuses = self.statuses()
        if any(status.is_serving or status.state == "starting" for status in statuses):
            return None
        for status in statuses:
            if status.error:
                return status.error.to_error()
        return EngineUnreachable(f"no engine consumes the queue {queue!r}; run `headrace engine MODEL --redis URL`")

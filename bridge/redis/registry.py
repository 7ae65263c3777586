"""The consumers that are alive, as they last described themselves."""

from dataclasses import dataclass
from typing import Self

import msgspec

from headrace.bridge.errors import EngineUnreachable, HeadraceError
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

    def refusal(self, queue: str) -> HeadraceError | None:
        """Why no consumer would take a live request."""
        statuses = self.statuses()
        if any(status.is_serving or status.state == "starting" for status in statuses):
            return None
        for status in statuses:
            if status.error:
                return status.error.to_error()
        return EngineUnreachable(f"no engine consumes the queue {queue!r}; run `headrace engine MODEL --redis URL`")

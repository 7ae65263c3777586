"""One running thing for each process, since a thread does not survive a fork."""

import os
from collections.abc import Callable
from typing import Protocol, TypeVar


class Startable(Protocol):
    def start(self) -> None: ...


Thing = TypeVar("Thing", bound=Startable)


def start_once(by_pid: dict[int, Thing], build: Callable[[], Thing]) -> Thing:
    """`setdefault` settles a race without a lock, which would have to be made after gevent's patching."""
    pid = os.getpid()
    if running := by_pid.get(pid):
        return running
    candidate = build()
    winner = by_pid.setdefault(pid, candidate)
    if winner is candidate:
        try:
            candidate.start()
        except BaseException:
            del by_pid[pid]
            raise
    return winner

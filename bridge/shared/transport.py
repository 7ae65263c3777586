"""The caller's end of the `shared` transport."""

import os
import time
import weakref

from headrace.bridge.inbox import Ticket, engine_stopped
from headrace.bridge.messages import EngineStatus, Request
from headrace.bridge.per_process import start_once
from headrace.bridge.settings import Settings
from headrace.bridge.shared.control import query_status
from headrace.bridge.shared.launcher import RETRY_S, Launcher
from headrace.bridge.shared.link import Link
from headrace.bridge.transport import Cancel, Deliver

STATUS_ATTEMPTS = 4


class SharedTransport:
    def __init__(self, settings: Settings) -> None:
        self._launcher = Launcher(settings)
        self._links: dict[int, Link] = {}  # by pid: nothing opened before a fork is used after it
        self._finalizer = weakref.finalize(self, _release, self._launcher, self._links)
        self._finalizer.atexit = False

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        ticket = Ticket(request, deliver)
        if not self._finalizer.alive:
            ticket.fail(engine_stopped())
            return lambda: None
        link = self._link()
        link.submit(ticket)
        return lambda: link.cancel(ticket)

    def status(self) -> list[EngineStatus]:
        if not self._finalizer.alive:
            raise engine_stopped()
        launcher = self._launcher
        for attempt in range(STATUS_ATTEMPTS):
            try:
                launcher.end_if_frozen()
                connection = launcher.connect()
                if statuses := query_status(launcher.home, connection):
                    return statuses
            except OSError as error:
                raise launcher.unreachable(f"cannot reach or start the engine: {error.strerror}") from error
            if not launcher.settings.autostart:
                raise launcher.unreachable("no engine is running")
            time.sleep(RETRY_S * 2**attempt)
        raise launcher.unreachable("the engine exits at start")

    def close(self) -> None:
        self._finalizer()

    def _link(self) -> Link:
        return start_once(self._links, lambda: Link(self._launcher))


def _release(launcher: Launcher, links: dict[int, Link]) -> None:
    if link := links.get(os.getpid()):
        link.close()
    launcher.close()

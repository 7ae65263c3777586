"""The caller's end of the `redis://` transport."""

import os
import weakref

from headrace.bridge.messages import EngineStatus, Request
from headrace.bridge.per_process import PerProcess
from headrace.bridge.redis.link import RedisLink
from headrace.bridge.redis.registry import ConsumerRegistry
from headrace.bridge.redis.server import Scripts, connect, explained
from headrace.bridge.settings import Settings
from headrace.bridge.transport import Cancel, Deliver


class RedisTransport:
    def __init__(self, settings: Settings) -> None:
        connect(settings)  # checks the URL
        self.settings = settings
        self._scripts: dict[int, Scripts] = {}  # by pid, like the links
        # Connections of its own, so that no number of threads polling jobs can hold up live tokens.
        self._links = PerProcess(lambda: RedisLink(settings, connect(settings)))
        self._finalizer = weakref.finalize(self, self._links.close)
        self._finalizer.atexit = False

    @property
    def scripts(self) -> Scripts:
        pid = os.getpid()
        return self._scripts.get(pid) or self._scripts.setdefault(pid, connect(self.settings))

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        return self._links.submit(request, deliver)

    def status(self) -> list[EngineStatus]:
        with explained():
            registry = ConsumerRegistry.read(self.scripts)
        if not registry.consumers and (refusal := registry.refusal(self.settings.queue_name)):
            raise refusal
        return registry.statuses()

    def close(self) -> None:
        self._finalizer()

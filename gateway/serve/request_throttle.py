"""Keeps /health quick in a gevent worker while a burst of requests comes in."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import gevent
from gevent.lock import Semaphore

BURST = 4


class RequestThrottle:
    """Lets a few POSTs start between two polls of the sockets.

    gevent serves in order of arrival, so a health check would otherwise wait until every request before it in
    the accept queue had been through Flask. This way they are accepted at once, and wait here instead.
    """

    def __init__(self, app: WSGIApplication) -> None:
        self._app = app
        self._turns = Semaphore(BURST)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] == "POST":
            self._turns.acquire()
            gevent.get_hub().loop.timer(0).start(self._turns.release)  # timers run only after a poll
        return self._app(environ, start_response)

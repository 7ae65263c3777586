"""Test your views without a model.

with scripted(llm, "Paris") as transport:
    assert client.post("/ask", json={"question": "Capital of France?"}).json == {"answer": "Paris"}
assert transport.requests[0].sampling.max_tokens == 64
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType

from headrace.bridge.errors import ErrorRecord, HeadraceError, Unavailable
from headrace.bridge.messages import Accepted, EngineStatus, Failed, Output, Request
from headrace.bridge.transport import Cancel, Deliver
from headrace.gateway.extension import Headrace

__all__ = ["ScriptedTransport", "scripted"]

_Answer = str | HeadraceError | Sequence[str | HeadraceError | EllipsisType]
_Script = _Answer | Callable[[Request], _Answer]


class ScriptedTransport:
    """Gives each request the next answer, and repeats the last: `Headrace(app, transport=ScriptedTransport("Hi"))`.

    An answer is a text; an error, which refuses the request; a list of chunks, which may end in an error, or in
    `...` to stay open; or a function from the request to one of those. A chunk counts as one token.
    """

    def __init__(self, *answers: _Script) -> None:
        self.requests: list[Request] = []
        self.cancelled: list[Request] = []
        self._answers = answers or ("",)
        self._turns = itertools.count()
        self._open: dict[str, Deliver] = {}

    def submit(self, request: Request, deliver: Deliver) -> Cancel:
        self.requests.append(request)
        script = self._answers[min(next(self._turns), len(self._answers) - 1)]
        answer = script(request) if callable(script) else script
        if isinstance(answer, HeadraceError):
            deliver(Failed(request.id, ErrorRecord.of(answer)))
        else:
            deliver(Accepted(request.id, _count_words(request)))
            self._play(request.id, [answer] if isinstance(answer, str) else answer or [""], deliver)

        def cancel() -> None:
            if self._open.pop(request.id, None):
                self.cancelled.append(request)

        return cancel

    def status(self) -> list[EngineStatus]:
        return [EngineStatus(model="scripted", state="ready", pid=os.getpid(), running=len(self._open))]

    def close(self) -> None:
        while self._open:
            request_id, deliver = self._open.popitem()
            deliver(Failed(request_id, ErrorRecord.of(Unavailable("the transport is closed"))))

    def _play(self, request_id: str, steps: Sequence[str | HeadraceError | EllipsisType], deliver: Deliver) -> None:
        for index, step in enumerate(steps):
            if isinstance(step, str):
                deliver(Output(request_id, [index], step, "stop" if index == len(steps) - 1 else None))
                continue
            if isinstance(step, HeadraceError):
                deliver(Failed(request_id, ErrorRecord.of(step)))
            else:
                self._open[request_id] = deliver
            return


@contextmanager
def scripted(llm: Headrace, *answers: _Script) -> Iterator[ScriptedTransport]:
    """Put a `ScriptedTransport` behind an existing extension, for the length of a `with` block."""
    transport = ScriptedTransport(*answers)
    previous, llm._backends.stand_in = llm._backends.stand_in, transport
    try:
        yield transport
    finally:
        llm._backends.stand_in = previous
        transport.close()


def _count_words(request: Request) -> int:
    if request.messages:
        return sum(len(str(message.get("content") or "").split()) for message in request.messages)
    return len(request.prompt.split() if isinstance(request.prompt, str) else request.prompt)

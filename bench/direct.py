"""Drive an engine in this process through its inbox: no gateway, no HTTP, and no socket to a caller."""

import asyncio
import queue
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import load

from headrace.bridge.messages import Event, Failed, Output, Request, is_last
from headrace.bridge.settings import Settings
from headrace.bridge.thread import ThreadTransport
from headrace.engine.checkpoints.describe import describe_model
from headrace.engine.checkpoints.spec import ModelSpec

ANSWER_TIMEOUT_S = 900


def describe(model: str) -> ModelSpec:
    return asyncio.run(describe_model(model, lambda line: None))


def settings_for(model: str) -> Settings:
    """As `headrace serve` reads them, with `servers.NO_SPECULATION`."""
    return Settings.load({"model": model, "speculative_tokens": 0})


@contextmanager
def engine(model: str) -> Iterator[ThreadTransport]:
    """This transport only puts a ticket on the inbox, whose events the engine's loop delivers by a plain call."""
    with closing(ThreadTransport(settings_for(model))) as transport:
        complete(transport, "Warm up the", 8)
        yield transport


def complete(transport: ThreadTransport, prompt: str, new_tokens: int) -> load.Answer:
    """The caller's thread sleeps until the last token, so that it costs the engine nothing."""
    began = time.perf_counter()
    arrivals: list[float] = []
    token_ids: list[int] = []
    ending: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def deliver(event: Event) -> None:
        if isinstance(event, Output):
            arrivals.append(time.perf_counter())
            token_ids.extend(event.token_ids)
        if is_last(event):
            ending.put(event)

    transport.submit(Request.build(prompt=prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True), deliver)
    if isinstance(last := ending.get(timeout=ANSWER_TIMEOUT_S), Failed):
        raise SystemExit(f"the engine failed a request: {last.error}")
    return load.Answer(began, arrivals, len(token_ids))


def run(transport: ThreadTransport, workload: str, seed: int) -> load.Result:
    return load.drive(partial(complete, transport), workload, seed)

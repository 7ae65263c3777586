"""One process's live requests over Redis.

As over the shared socket, the caller keeps each request's tokens. Whenever a consumer or Redis itself is lost, it
sends the request again as a new attempt, and whatever still arrives for the old attempt is ignored.
"""

import contextlib
import itertools
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import redis

from headrace.bridge.errors import EngineUnreachable, HeadraceError
from headrace.bridge.inbox import Ticket, engine_stopped, too_many_waiting
from headrace.bridge.messages import Event, is_last
from headrace.bridge.redis.records import encode_live_request
from headrace.bridge.redis.registry import ConsumerRegistry
from headrace.bridge.redis.server import BLOCK_MS, Scripts, explain
from headrace.bridge.resumable import Resumable, fail_each, fail_overdue
from headrace.bridge.settings import Settings

logger = logging.getLogger("headrace")

TICK_S = 0.25
LEASE_MS = 5000  # how long a killed web worker's requests run on


@dataclass(frozen=True)
class Replies:
    caller: str
    entries: list[tuple[bytes, dict[bytes, bytes]]] | redis.RedisError


@dataclass(slots=True)
class Attempt:
    name: str
    entry: bytes
    call: Resumable
    holder: bytes = b""  # no consumer, while it is in Redis


class RedisLink:
    """One thread owns the state, and a second only waits for replies."""

    def __init__(self, settings: Settings, scripts: Scripts) -> None:
        self._settings = settings
        self._scripts = scripts
        self._pid = os.getpid()
        self._mail: queue.SimpleQueue[Ticket | Replies | None] = queue.SimpleQueue()
        self._closed = False
        self._has_ended = False  # from then on any thread may empty the mail
        self._calls: dict[Ticket, Resumable] = {}
        self._unsent: dict[Resumable, float] = {}  # since when
        self._attempts: dict[str, Attempt] = {}
        self._attempt_of: dict[Resumable, Attempt] = {}
        self._withdrawn: list[Attempt] = []
        self._numbers = itertools.count()
        self._caller: str | None = None  # our name in Redis, until a fault or a quiet spell ends it
        self._last_reply = b"0"
        self._refusal: HeadraceError | None = None
        self._next_tick = self._last_beat = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="headrace-redis", daemon=True).start()

    def submit(self, ticket: Ticket) -> None:
        self._mail.put(ticket)
        if self._has_ended:
            self._refuse_late_tickets()

    def cancel(self, ticket: Ticket) -> None:
        if os.getpid() == self._pid:
            ticket.cancelled = "withdrawn"
            self._mail.put(ticket)

    def close(self) -> None:
        self._closed = True
        self._mail.put(None)

    def _run(self) -> None:
        while not self._closed:
            with contextlib.suppress(queue.Empty):
                item = self._mail.get(timeout=TICK_S if self._caller or self._calls else None)
                if os.getpid() != self._pid:  # a greenlet lives on in a forked child
                    return
                self._guarded(self._take, item)
            if self._mail.empty() or time.monotonic() >= self._next_tick:
                self._guarded(self._exchange, time.monotonic())
        self._has_ended = True
        self._refuse_late_tickets()
        self._fail(engine_stopped(), lambda call: True)
        with contextlib.suppress(redis.RedisError):
            self._flush_withdrawals()
        self._caller = None

    def _refuse_late_tickets(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if isinstance(item := self._mail.get_nowait(), Ticket):
                    item.fail(engine_stopped())

    def _guarded(self, action: Callable[..., None], argument: object) -> None:
        try:
            action(argument)
        except redis.RedisError as error:
            self._lose_redis(error)
        except Exception as error:  # whatever went wrong, no caller may be left waiting
            logger.exception("the link to Redis failed")
            self._fail(HeadraceError(f"the link to Redis failed: {type(error).__name__}"), lambda call: True)

    def _take(self, item: Ticket | Replies | None) -> None:
        if isinstance(item, Ticket):
            if not item.cancelled:
                call = self._calls[item] = Resumable(item)
                self._unsent[call] = time.monotonic()
                self._next_tick = self._next_tick if self._caller and not self._refusal else 0.0
            elif item in self._calls:
                self._forget(self._calls[item])
        elif item and item.caller == self._caller:
            if isinstance(item.entries, redis.RedisError):
                raise item.entries
            for self._last_reply, fields in item.entries:
                self._read(fields)

    def _read(self, fields: dict[bytes, bytes]) -> None:
        if attempt := self._attempts.get(fields.get(b"attempt", b"").decode()):
            attempt.holder = fields[b"holder"]
        for event in msgspec.msgpack.decode(fields.get(b"events", b"\x90"), type=list[Event]):
            if attempt := self._attempts.get(event.request_id):
                call = attempt.call
                if is_last(event):
                    self._forget(call)
                call.deliver(msgspec.structs.replace(event, request_id=call.ticket.request.id))

    def _exchange(self, now: float) -> None:
        if now >= self._next_tick:
            self._next_tick = now + TICK_S
            self._check_limits(now)
            self._beat(now)
        self._flush_withdrawals()
        if self._caller and not self._refusal:
            for call in list(self._unsent):
                self._send(call)

    def _check_limits(self, now: float) -> None:
        """Time is kept here, as the clocks of other hosts may differ."""
        fail_overdue(self._calls.values(), self._forget)
        limit_s = self._settings.recovery_timeout
        error = self._refusal or EngineUnreachable("its engines keep being lost")
        self._fail(error, lambda call: now - self._unsent.get(call, now) > limit_s or call.is_hopeless(now, limit_s))

    def _beat(self, now: float) -> None:
        if not self._calls and 1000 * (now - self._last_beat) > LEASE_MS / 2:
            self._caller = None
        if not self._calls:
            return
        caller = self._caller or secrets.token_hex(8)
        self._scripts.run("caller_beat", caller, LEASE_MS, self._last_reply if self._caller else "")
        self._last_beat = now
        if not self._caller:
            self._caller, self._last_reply = caller, b"0"
            threading.Thread(target=self._listen, args=[caller], name="headrace-replies", daemon=True).start()
        registry = ConsumerRegistry.read(self._scripts)
        self._refusal = registry.refusal(self._settings.queue_name)
        for attempt in list(self._attempts.values()):
            if attempt.holder not in registry.consumers and (attempt.holder or self._refusal):
                self._take_back(attempt.call, now)
        if self._refusal:
            self._fail(self._refusal, lambda call: call in self._unsent and not call.is_accepted)

    def _send(self, call: Resumable) -> None:
        name = f"{self._caller}.{next(self._numbers)}"
        request = encode_live_request(msgspec.structs.replace(call.request(), id=name, timeout=None))
        limit = 0 if call.is_accepted else self._settings.max_waiting
        try:
            entry = self._scripts.run("live_submit", name, request, limit, int(call.ticket.request.is_background))
        except redis.exceptions.OutOfMemoryError as error:  # requests that are running need not suffer
            self._fail(explain(error), lambda other: other is call and not call.is_accepted)
            return
        if entry is None:
            self._forget(call)
            call.ticket.fail(too_many_waiting(limit))
        else:
            del self._unsent[call]
            self._attempts[name] = self._attempt_of[call] = Attempt(name, entry, call)

    def _listen(self, caller: str) -> None:
        key, last = f"{self._scripts.prefix}replies:{caller}", b"0"
        try:
            while self._caller == caller and os.getpid() == self._pid:
                for _, entries in self._scripts.client.xread({key: last}, block=BLOCK_MS):
                    last = entries[-1][0]
                    self._mail.put(Replies(caller, entries))
        except redis.RedisError as error:
            self._mail.put(Replies(caller, error))

    def _lose_redis(self, error: redis.RedisError) -> None:
        """Replies may be missing now, so every request starts a new attempt under a new name."""
        self._caller, now = None, time.monotonic()
        for attempt in list(self._attempts.values()):
            self._take_back(attempt.call, now)
        del self._withdrawn[: -self._settings.max_waiting]
        if str(error).startswith("EXPIRED"):
            self._next_tick = 0.0
        else:
            self._refusal = explain(error)
            self._fail(self._refusal, lambda call: not call.is_accepted)

    def _take_back(self, call: Resumable, now: float) -> None:
        self._withdraw(call)
        call.note_loss(now)
        self._unsent[call] = now

    def _withdraw(self, call: Resumable) -> None:
        if attempt := self._attempt_of.pop(call, None):
            self._withdrawn.append(self._attempts.pop(attempt.name))

    def _flush_withdrawals(self) -> None:
        if self._withdrawn and self._caller:
            withdrawn, self._withdrawn = self._withdrawn, []
            self._scripts.run("live_withdraw", *(part for gone in withdrawn for part in (gone.name, gone.entry)))

    def _forget(self, call: Resumable) -> None:
        self._withdraw(call)
        self._unsent.pop(call, None)
        del self._calls[call.ticket]

    def _fail(self, error: HeadraceError, chosen: Callable[[Resumable], bool]) -> None:
        fail_each(filter(chosen, self._calls.values()), self._forget, error)

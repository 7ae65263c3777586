"""Requests, the events that answer them, and an engine's status: plain data that any transport can carry."""

import secrets
import time
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from headrace.bridge.errors import ErrorRecord, InvalidRequest, RequestTooLarge

MAX_MESSAGES = 4096
MAX_NESTING = 64
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 512
MAX_REQUEST_BYTES = 64 << 20

Int32 = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
FinishReason = Literal["stop", "length"]


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How to choose tokens and when to end. `None` leaves the choice to the model's generation defaults."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # 0 and -1 both turn it off
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    stop: Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOP_STRINGS)] = ()
    stop_token_ids: Annotated[tuple[Int32, ...], Meta(max_length=256)] = ()
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    min_tokens: Int32 = 0
    ignore_eos: bool = False


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One answer to generate, from `messages` if there are any and from `prompt` otherwise."""

    id: str
    prompt: str | list[Int32] = ""
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    sampling: Sampling
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0  # lower goes first
    timeout: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    created: float
    is_background: bool = False  # it gives up its place to any request that is not
    # Set when an engine had accepted the request: what the caller has received, with the text of those tokens.
    generated: list[int] | None = None

    @classmethod
    def build(cls, /, *, prompt: object = "", messages: object = None, **options: object) -> Self:
        """Check a caller's arguments, and fix the seed here so that any engine gives the same answer."""
        own = {name: options.pop(name) for name in ("priority", "timeout") if options.get(name) is not None}
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(stop := given.get("stop"), str):
            given["stop"] = [stop] if stop else []
        given.setdefault("seed", secrets.randbits(63))
        fields = {"id": secrets.token_hex(12), "created": time.time(), "prompt": prompt, "messages": messages}
        try:
            sampling = msgspec.convert(given, Sampling)
            request = msgspec.convert(fields | own | {"sampling": sampling}, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest.from_validation(error) from None
        if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
            message = f"min_tokens: {sampling.min_tokens} is more than max_tokens, {sampling.max_tokens}"
            raise InvalidRequest(message, param="min_tokens")
        for name, value in (("prompt", request.prompt), ("messages", request.messages), ("stop", sampling.stop)):
            _check_portable(name, value)
        return request

    @property
    def deadline(self) -> float | None:
        return None if self.timeout is None else self.created + self.timeout


def is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list | tuple) else []
    for _ in range(MAX_NESTING):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [child for some in children for child in some if isinstance(child, dict | list | tuple)]
    return bool(level)


def _check_portable(name: str, value: object) -> None:
    """Lone surrogates, foreign objects and huge numbers must fail alike on every transport."""
    try:
        num_bytes = len(msgspec.msgpack.encode(value))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"{name}: not plain text and data ({error})", param=name) from None
    if name == "messages" and is_too_deep(value):  # after the encoder, which refuses a cycle
        raise InvalidRequest(f"{name}: nested more than {MAX_NESTING} levels deep", param=name)
    if num_bytes > MAX_REQUEST_BYTES:
        raise RequestTooLarge(f"{name}: {num_bytes} bytes is more than the limit of {MAX_REQUEST_BYTES}", param=name)


class Accepted(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The request is valid and queued. It comes once, before any `Output`."""

    request_id: str
    num_prompt_tokens: int


class Output(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """New tokens and the text that they release, which may be empty. A finish reason ends the request."""

    request_id: str
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0


class Failed(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Ends the request, before or after `Accepted`."""

    request_id: str
    error: ErrorRecord


Event = Accepted | Output | Failed


def is_last(event: Event) -> bool:
    return isinstance(event, Failed) or (isinstance(event, Output) and event.finish_reason is not None)


class WorkerStatus(msgspec.Struct, frozen=True):
    rank: int
    device: str
    pid: int
    host: str = "127.0.0.1"


EngineState = Literal["starting", "ready", "recovering", "failed", "draining"]


class EngineStatus(msgspec.Struct, frozen=True, kw_only=True):
    """One replica. The replicas of an engine share its process."""

    model: str
    replica: int = 0
    consumer: str | None = None  # its name in Redis
    state: EngineState
    pid: int
    detail: str = ""  # progress while starting, the cause after a fault
    error: ErrorRecord | None = None  # what new requests get in the state "failed"; its notes are not for HTTP
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    preemptions: int = 0
    restarts: int = 0
    deterministic: bool = True  # an answer does not depend on its batch
    warnings: tuple[str, ...] = ()
    workers: tuple[WorkerStatus, ...] = ()

    @property
    def is_serving(self) -> bool:
        """A recovering engine accepts requests and answers them after a pause."""
        return self.state in ("ready", "recovering")

"""A job as Redis stores it. docs/jobs.md describes the format for producers in other languages."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec

from headrace.bridge.errors import ErrorRecord, HeadraceError, InvalidRequest
from headrace.bridge.messages import Request
from headrace.bridge.results import Completion, FinishReason, Usage

VERSION = b"1"
# Not the request, which may be megabytes.
READ_FIELDS = (b"v", b"status", b"created_ms", b"text", b"tokens", b"prompt_tokens", b"finish_reason", b"error")

JobStatus = Literal["queued", "running", "completed", "cancelled", "dead"]


def encode_job_request(request: Request, is_seeded: bool) -> bytes:
    """The same call gives the same bytes, which an idempotency key relies on; so a drawn seed is left out."""
    _refuse_scheduling(request)
    fields = {"prompt": request.prompt} if request.messages is None else {"messages": request.messages}
    sampling = msgspec.structs.replace(request.sampling, seed=request.sampling.seed if is_seeded else None)
    try:
        return msgspec.json.encode(fields | msgspec.to_builtins(sampling))
    except TypeError as error:
        raise InvalidRequest(f"messages: they cannot be stored as JSON: {error}", param="messages") from None


def decode_job_request(stored: bytes, seed: int) -> Request:
    """`seed` is the one drawn for the job, in case the request has none."""
    try:
        fields = msgspec.json.decode(stored, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"request: not a JSON object: {error}", param="request") from None
    request = Request.build(**(fields if fields.get("seed") is not None else fields | {"seed": seed}))
    _refuse_scheduling(request)
    return request


def _refuse_scheduling(request: Request) -> None:
    for name in ("priority", "timeout"):
        if getattr(request, name):
            raise InvalidRequest(f"{name}: a job takes none; jobs run in order, for as long as they need", param=name)


@dataclass(frozen=True)
class JobRecord:
    id: str
    status: JobStatus
    created: float
    text: str
    token_ids: list[int]
    num_prompt_tokens: int
    finish_reason: FinishReason | None
    error: ErrorRecord | None

    @classmethod
    def parse(cls, job_id: str, fields: dict[bytes, bytes]) -> Self:
        if fields.get(b"v") != VERSION:
            raise HeadraceError(f"job {job_id} was stored by a later release of headrace; upgrade this one")
        reason, error = fields.get(b"finish_reason"), fields.get(b"error")
        return cls(
            id=job_id,
            status=msgspec.convert(fields[b"status"].decode(), JobStatus),
            created=int(fields[b"created_ms"]) / 1000,
            text=fields.get(b"text", b"").decode(),
            token_ids=[int(token) for token in fields.get(b"tokens", b"").split()],
            num_prompt_tokens=int(fields.get(b"prompt_tokens", 0)),
            finish_reason=msgspec.convert(reason.decode(), FinishReason) if reason else None,
            error=msgspec.json.decode(error, type=ErrorRecord) if error else None,
        )

    @property
    def is_over(self) -> bool:
        return self.status not in ("queued", "running")

    def completion(self) -> Completion | None:
        if self.finish_reason is None:
            return None
        usage = Usage(self.num_prompt_tokens, len(self.token_ids))
        return Completion(self.text, self.token_ids, self.finish_reason, usage)

"""What callers say to a shared engine. It answers a query with its status, and the rest with lists of events."""

import msgspec

from headrace.bridge.messages import Event, Request


class Submit(msgspec.Struct, frozen=True, tag="Submit"):
    request: Request


class Withdraw(msgspec.Struct, frozen=True, tag="Withdraw"):
    request_id: str


class StatusQuery(msgspec.Struct, frozen=True, tag="StatusQuery"):
    pass


class Resend(msgspec.Struct, frozen=True, tag="Resend", array_like=True):
    """The engine has dropped this request because its caller fell behind. Sent again, it goes on where it was."""

    request_id: str


CallerMessage = Submit | Withdraw | StatusQuery
EngineMessage = Event | Resend

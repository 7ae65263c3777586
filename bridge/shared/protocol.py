"""What callers say to a shared engine. It answers a query with its status, and the rest with lists of events."""

import msgspec

from headrace.bridge.messages import Request


class Submit(msgspec.Struct, frozen=True, tag="Submit"):
    request: Request


class Withdraw(msgspec.Struct, frozen=True, tag="Withdraw"):
    request_id: str


class StatusQuery(msgspec.Struct, frozen=True, tag="StatusQuery"):
    pass


CallerMessage = Submit | Withdraw | StatusQuery

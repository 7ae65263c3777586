"""Finds and lists records that may be in the Redis queue of any served model."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from flask import Response, request

from headrace.bridge.errors import InvalidRequest, NotFound
from headrace.gateway.http.responses import json_response


class _Holder(Protocol):
    def read(self, record_id: str, /) -> object: ...


class _Store(_Holder, Protocol):
    def ids(self) -> list[str]: ...


Holder = TypeVar("Holder", bound=_Holder)
Store = TypeVar("Store", bound=_Store)


def holder_of(stores: Sequence[Holder], record_id: str) -> Holder:
    """If none holds it, the last, whose `read` then says so."""
    for store in stores[:-1]:
        with contextlib.suppress(NotFound):
            store.read(record_id)
            return store
    return stores[-1]


def list_page(
    stores: Sequence[Store], describe: Callable[[Store, str], dict[str, Any] | None], default_limit: int, max_limit: int
) -> Response:
    """Follows the query's `limit`, `order` and `after`. `describe` gives `None` for a record to leave out."""
    limit = request.args.get("limit", 0, int) if "limit" in request.args else default_limit
    order, after = request.args.get("order", "desc"), request.args.get("after")
    if not 1 <= limit <= max_limit:
        raise InvalidRequest(f"limit: expected 1 to {max_limit}", param="limit")
    if order not in ("asc", "desc"):
        raise InvalidRequest("order: expected asc or desc", param="order")
    holders = {record_id: store for store in stores for record_id in store.ids()}

    def described() -> Iterator[dict[str, Any]]:
        for record_id in sorted(holders, reverse=order == "desc"):
            if not after or (record_id < after if order == "desc" else record_id > after):
                with contextlib.suppress(NotFound):
                    if description := describe(holders[record_id], record_id):
                        yield description

    found = list(itertools.islice(described(), limit + 1))
    data = found[:limit]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": len(found) > limit}
    return json_response(page)

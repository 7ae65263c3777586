"""A request that meets its transport's closing is answered, whichever comes first."""

import queue
from unittest import mock

import pytest

from headrace.bridge.inbox import Ticket
from headrace.bridge.messages import Request
from headrace.bridge.per_process import PerProcess
from headrace.bridge.redis.link import RedisLink
from headrace.bridge.settings import Settings


@pytest.mark.parametrize("ends_first", [True, False])
def test_a_redis_link_that_ends_during_a_submit_refuses_the_request_once(ends_first):
    link, events = RedisLink(Settings(), scripts=None), []

    def end():
        link.close()
        link._run()

    class Mail(queue.SimpleQueue):
        def put(self, item):
            is_ticket = isinstance(item, Ticket)
            if is_ticket and ends_first:
                end()
            super().put(item)
            if is_ticket and not ends_first:
                end()

    link._mail = Mail()
    link.submit(Ticket(Request.build(prompt="hi"), events.append))
    assert [event.error.code for event in events] == ["unavailable"]


def test_a_carrier_that_is_built_while_its_transport_closes_is_closed_too():
    carrier = mock.Mock()

    def build():
        carriers.close()
        return carrier

    carriers = PerProcess(build)
    carriers.submit(Request.build(prompt="hi"), print)
    assert [name for name, _, _ in carrier.method_calls] == ["start", "close", "submit"]

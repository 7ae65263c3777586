"""Which calls share a connection, against gunicorn and a real Redis. Without a consumer, jobs stay queued."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import select
import socket
import socketserver
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import AsyncClient, Client, Conflict, EngineUnreachable, RequestTimeout, Unavailable
from support.redis_server import RedisServer
from support.servers import gunicorn, wait_until


class Relay(socketserver.ThreadingTCPServer):
    """Stands before the server and counts connections. The next reply meets its `fate`: "lost" or "held"."""

    daemon_threads = True

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.accepted, self.open = [], set()
        self.fate = None
        self._server_port = server_port

    def finish_request(self, client, address):
        self.accepted.append(client)
        self.open.add(client)
        with socket.create_connection(("127.0.0.1", self._server_port)) as server, contextlib.suppress(OSError):
            self._pass_on(client, server)
        self.open.remove(client)

    def _pass_on(self, client, server):
        sources = [client, server]
        while data := (source := select.select(sources, [], [])[0][0]).recv(1 << 16):
            if source is client or not self.fate:
                (server if source is client else client).sendall(data)
                continue
            fate, self.fate = self.fate, None
            if fate == "lost":
                return
            sources.remove(server)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def server(redis):
    with gunicorn("headrace:create_app()", "-k", "gevent", "--keep-alive", 300, bridge=redis.url) as running:
        yield running


@pytest.fixture
def relay(server, redis, monkeypatch):
    redis.client.flushall()
    # However slow the machine, httpx drops no connection for its age.
    monkeypatch.setattr("httpcore._sync.http11.time", type("Stopped", (), {"monotonic": lambda: 0.0}))
    with Relay(server.port) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def llm(relay):
    with Client(relay.url, max_retries=0) as client:
        yield client


def num_jobs(redis):
    return sum(key.startswith("job:") for key in redis.keys())  # noqa: SIM118


def test_job_calls_that_do_not_wait_share_a_connection(llm, relay):
    job = llm.enqueue("one")
    assert (job.status, llm.job(job.id).cancel(), job.status) == ("queued", True, "cancelled")
    assert len(relay.accepted) == 1


def test_every_other_call_has_a_connection_of_its_own_and_ends_it(llm, relay):
    job = llm.enqueue("one")
    with pytest.raises(RequestTimeout):
        job.result(0)
    with pytest.raises(Conflict):
        job.retry()
    with pytest.raises(EngineUnreachable, match="no engine"):
        llm.generate("one")
    job.stream().close()
    wait_until(lambda: relay.open == {relay.accepted[0]})
    assert (job.status, len(relay.accepted)) == ("queued", 5)


def test_a_connection_that_the_server_closed_while_idle_fails_no_call(llm, relay):
    job = llm.enqueue("one")
    relay.accepted[0].shutdown(socket.SHUT_RDWR)
    assert job.status == "queued"


def test_a_connection_that_closes_after_the_job_was_stored_makes_no_second_job(llm, relay, redis):
    llm.enqueue("one")
    relay.fate = "lost"
    assert llm.enqueue("two").status == "queued"
    assert relay.fate is None and num_jobs(redis) == 2


def test_a_retry_whose_reply_is_lost_is_not_sent_again(llm, relay):
    job = llm.enqueue("one")
    relay.fate = "lost"
    with pytest.raises(EngineUnreachable, match="was lost"):
        job.retry()


def test_closing_the_client_ends_a_call_on_a_kept_connection(llm, relay):
    job = llm.enqueue("one")
    relay.fate = "held"
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(job.cancel)
        wait_until(lambda: relay.fate is None)
        llm.close()
        with pytest.raises(Unavailable, match="the client is closed"):
            call.result(30)
    wait_until(lambda: not relay.open)
    assert len(relay.accepted) == 1


def test_a_dropped_client_closes_its_connection(relay):
    with warnings.catch_warnings(record=True, action="always", category=ResourceWarning) as caught:
        Client(relay.url).enqueue("one")
        gc.collect()
    wait_until(lambda: not relay.open)
    assert not [warning for warning in caught if str(relay.server_address) in str(warning.message)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_ends_its_parents_connection(llm, relay):
    job = llm.enqueue("one")

    def use():
        status = job.status
        llm.close()
        os._exit(status != "queued")

    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join(60)
    assert (child.exitcode, len(relay.accepted)) == (0, 2)
    assert (job.status, len(relay.accepted)) == ("queued", 2)


def test_many_threads_each_get_their_own_job(llm, redis):
    def enqueue(number):
        return llm.enqueue("one", idempotency_key=str(number % 50)).id

    with ThreadPoolExecutor(16) as pool:
        ids = list(pool.map(enqueue, range(200)))
    assert ids == 4 * ids[:50] and len(set(ids)) == num_jobs(redis) == 50


def test_an_async_client_serves_one_loop_after_another(relay):
    job = asyncio.run(AsyncClient(relay.url, max_retries=0).enqueue("one"))
    assert asyncio.run(job.status()) == "queued"

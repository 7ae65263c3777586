"""Left alone, each request here would run for minutes, so an idle engine means that it was cancelled."""

import contextlib
import json
import resource
import socket
import ssl
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from headrace import Headrace
from headrace.gateway.calls.disconnects import CHECK_INTERVAL_S
from support.checkpoints import write_endless_llama
from support.servers import engines_in, flask_run, gunicorn, runtime_folder, wait_until

HOST_APP = Path(__file__).with_name("host_app.py")
ENDLESS = {"prompt": "Hello", "max_tokens": 100_000, "ignore_eos": True}
LONG_PREFILL = ENDLESS | {"prompt": "z" * 100_000}
CANCEL_TIMEOUT_S = 5
OUR_CALLS = ["/v1/completions", "/v1/completions?stream"]
HOST_CALLS = ["/generate", "/chat", "/joined", "/sse", "/generator", "/map", "/futures"]
SERVERS = {
    "gevent": lambda **options: gunicorn(HOST_APP, "-k", "gevent", "--preload", **options),
    "gthread": lambda **options: gunicorn(HOST_APP, "--threads", 8, **options),
    "development": lambda **options: flask_run(HOST_APP, **options),
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """One engine for all servers. It runs one request at a time, and four tokens a step."""
    model = write_endless_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 18)
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with runtime_folder() as folder:
        yield {"model": model, "runtime_dir": folder, "max_running": 1, "max_batch_tokens": 4, "prefix_cache": False}
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture(scope="module", params=SERVERS)
def server(request, settings):
    with SERVERS[request.param](**settings) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.log


def send(connection, call, body):
    path, _, stream = call.partition("?")
    data = json.dumps(body | ({"stream": True} if stream else {})).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    connection.sendall(f"{head}\r\n\r\n".encode() + data)


@contextlib.contextmanager
def calling(server, call, body):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        send(connection, call, body)
        yield connection


def expect_idle(server):
    server.wait_for_engine(CANCEL_TIMEOUT_S, running=0, waiting=0, kv_blocks_used=0)
    assert "Traceback" not in server.log


def matrix(quick_calls):
    calls = OUR_CALLS + HOST_CALLS
    return [pytest.param(call, marks=() if call in quick_calls else pytest.mark.full) for call in calls]


@pytest.mark.parametrize("call", OUR_CALLS + HOST_CALLS)
def test_leaving_while_tokens_flow(server, call):
    with calling(server, call, ENDLESS):
        wait_until(lambda: server.engine()["kv_blocks_used"] > 1)
    expect_idle(server)


@pytest.mark.parametrize("call", matrix(["/v1/completions?stream"]))
def test_leaving_in_prefill(server, call):
    with calling(server, call, LONG_PREFILL):
        server.wait_for_engine(running=1)
    expect_idle(server)


@pytest.mark.parametrize("call", matrix(["/v1/completions?stream", "/generator"]))
def test_leaving_the_queue(server, call):
    with calling(server, "/generate", ENDLESS):
        server.wait_for_engine(running=1)
        with calling(server, call, ENDLESS):
            wait_until(lambda: server.engine()["waiting"])
        server.wait_for_engine(CANCEL_TIMEOUT_S, running=1, waiting=0)
    expect_idle(server)


@pytest.mark.parametrize("call", OUR_CALLS)
def test_leaving_stops_all_three_choices(server, call):
    with calling(server, call, ENDLESS | {"n": 3}):
        server.wait_for_engine(running=1, waiting=2)
    expect_idle(server)


@pytest.mark.full
def test_hundreds_of_hang_ups_leave_nothing_behind(server):
    def memory_after(num_hang_ups):
        for _ in range(num_hang_ups):
            with calling(server, "/v1/completions?stream", ENDLESS | {"n": 3}) as connection:
                assert b" 200 " in connection.recv(100)
        expect_idle(server)
        processes = [*server.web_processes(), psutil.Process(server.engine()["pid"])]
        return sum(process.memory_info().rss for process in processes)

    warmed_up = memory_after(100)
    assert memory_after(300) - warmed_up < 8 << 20


def test_pipelined_bytes_neither_cancel_nor_hide_a_disconnect(server):
    with calling(server, "/generate", ENDLESS) as connection:
        server.wait_for_engine(running=1)
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n")
        time.sleep(2 * CHECK_INTERVAL_S)
        assert server.engine()["running"] == 1
    expect_idle(server)


def test_a_future_left_behind_survives_its_client_and_a_later_one(server):
    with calling(server, "/leave", ENDLESS):
        server.wait_for_engine(running=1, waiting=1)
    server.wait_for_engine(CANCEL_TIMEOUT_S, running=1, waiting=0)
    with calling(server, "/collect", {}) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert b" 499 " in connection.recv(100)
    assert server.http.post("/cancel").json() == {"was_open": True}
    expect_idle(server)


def test_a_done_callback_may_call_the_model(server):
    response = server.http.post("/callback", json=ENDLESS | {"max_tokens": 20})
    assert response.json()["usage"]["completion_tokens"] == 2


def test_a_wrongly_chunked_body(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n")
        assert b" 400 " in connection.recv(100)


def test_a_chunked_body_past_the_limit(server):
    response = server.http.post("/v1/completions", content=(b" " * (1 << 16) for _ in range(130)))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize("worker_class", ["gevent", pytest.param("gthread", marks=pytest.mark.full)])
def test_leaving_over_tls(settings, tmp_path, worker_class):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:test"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--keyfile", key, "--certfile", certificate]
    with Headrace(**settings) as llm, gunicorn(HOST_APP, "-k", worker_class, *tls, **settings) as server:
        llm.start()
        context = ssl.create_default_context(cafile=certificate)
        plain = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        with context.wrap_socket(plain, server_hostname="test") as connection:
            send(connection, "/generate", ENDLESS)
            wait_until(lambda: engines_in(server.runtime_dir)[0].running)
            time.sleep(2 * CHECK_INTERVAL_S)
            assert engines_in(server.runtime_dir)[0].running == 1
        wait_until(lambda: not engines_in(server.runtime_dir)[0].running, CANCEL_TIMEOUT_S)
        assert "Traceback" not in server.log


def test_a_sync_worker_is_warned_once(settings):
    with gunicorn(HOST_APP, **settings) as server:
        for call in ("/generate", "/v1/completions"):
            assert server.http.post(call, json=ENDLESS | {"max_tokens": 1}).status_code == 200
        assert server.log.count("30 s") == 1

"""Responses and Messages over real sockets, on answers that stay open, fail or reason."""

import json
import socket
import threading
from contextlib import contextmanager

import anthropic
import openai
import pytest
from werkzeug.serving import make_server

import headrace
from support.other_apis import random_answer, replaying_app
from support.servers import wait_until

MESSAGE = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


@contextmanager
def listening(app):
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield server.port
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def clients(app, prefix=""):
    with (
        listening(app) as port,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}{prefix}/v1", api_key="any", max_retries=0) as first,
        anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}{prefix}", api_key="any", max_retries=0) as second,
    ):
        yield first.responses, second.messages


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "body"), [("responses", {"input": "Hi"}), ("messages", MESSAGE)])
def test_a_hang_up_cancels(make_app, route, body, stream):
    client, _, transport = make_app(["Hel", ...])
    data = json.dumps(body | {"stream": stream})
    with listening(client.application) as port:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            head = f"POST /llm/v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall((head + data).encode())
            wait_until(lambda: transport.requests)
            assert not transport.cancelled
        wait_until(lambda: transport.cancelled)


def test_the_packages_raise_a_failure_in_mid_stream(make_app):
    client, _, _ = make_app(["Hel", headrace.GenerationFailed("it broke")])
    with clients(client.application, "/llm") as (responses, messages):
        with pytest.raises(openai.APIError, match="it broke"):
            list(responses.create(model="any", input="Hi", stream=True))
        with pytest.raises(anthropic.APIStatusError, match="it broke"):
            list(messages.create(**MESSAGE, stream=True))


def test_what_the_stream_helpers_gather_can_be_sent_back():
    app, transport = replaying_app()
    with clients(app) as (responses, messages):
        for seed in range(12):
            transport.steps, reasoning, text, calls = random_answer(seed)
            with responses.stream(model="any", input="Hi") as stream:
                output = stream.get_final_response().output
            responses.create(model="any", input=output)
            turn = transport.requests[-1].messages[0]
            with messages.stream(**MESSAGE) as stream:
                answer = {"role": "assistant", "content": stream.get_final_message().content}
            messages.create(**MESSAGE | {"messages": [answer, *MESSAGE["messages"]]})
            for each in (turn, transport.requests[-1].messages[0]):
                assert (each.get("reasoning_content", ""), each["content"]) == (reasoning, text)
                sent = [(call["id"], json.loads(call["function"]["arguments"])) for call in each.get("tool_calls", ())]
                assert sent == [(call_id, json.loads(arguments)) for call_id, _, arguments in calls]

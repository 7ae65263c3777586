"""The log line, the request id and CORS, with scripted answers."""

import json
import logging
import re

import pytest

from headrace import GenerationFailed, InvalidRequest, InvalidSettings, Overloaded, create_app
from headrace.testing import ScriptedTransport

SECRET = "my secret\nrequest_id=forged \u2028\x1b[2J"
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 9}
ORIGIN = {"Origin": "https://app.example"}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "headrace")
    return lambda: [record for record in caplog.records if record.name == "headrace.requests"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [("/v1/chat/completions", CHAT), ("/v1/messages", CHAT), ("/v1/responses", {"input": SECRET})],
)
def test_one_line_when_the_response_ends(make_app, lines, route, body, stream):
    client, _, transport = make_app(["a", "b", "c"], served_model_name="m")
    with client.post(f"/llm{route}", json=body | {"stream": stream}) as response:
        assert len(lines()) == (not stream) and response.data
    request_id = response.headers["X-Request-Id"]
    (line,) = lines()
    assert re.fullmatch(
        rf"request_id={request_id} method=POST route=/llm{route} status=200 duration_s=[\d.]+ model=m "
        r"prompt_tokens=\d+ completion_tokens=3 finish_reason=stop",
        line.getMessage(),
    )
    assert transport.requests[0].trace_id == request_id


@pytest.mark.parametrize(
    ("script", "stream", "expected"),
    [
        (Overloaded("full"), True, {"status": 429, "error": "overloaded"}),
        (InvalidRequest(SECRET), False, {"status": 400, "error": "invalid_request"}),
        (["a", GenerationFailed("lost")], True, {"status": 200, "error": "generation_failed", "cause": "lost"}),
        (["a", GenerationFailed("lost")], False, {"status": 500, "completion_tokens": 1, "cause": "lost"}),
    ],
)
def test_errors_are_logged_without_the_prompt(make_app, lines, script, stream, expected):
    client, _, _ = make_app(script, log_format="json")
    response = client.post("/llm/v1/chat/completions", json=CHAT | {"stream": stream}, buffered=True)
    (line,) = lines()
    fields = json.loads(line.getMessage())
    assert fields.items() >= (expected | {"request_id": response.headers["X-Request-Id"]}).items()
    assert "finish_reason" not in fields and "secret" not in line.getMessage()


def test_a_stream_that_is_left_is_logged_as_cancelled(make_app, lines):
    client, _, _ = make_app(["a", ...])
    client.post("/llm/v1/chat/completions", json=CHAT | {"stream": True}).close()
    assert [line.headrace["finish_reason"] for line in lines()] == ["cancelled"]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_users_text_stays_on_its_line(lines, log_format):
    client = create_app(transport=ScriptedTransport("ok"), log_prompts=True, log_format=log_format).test_client()
    client.post("/v1/completions", json={"prompt": SECRET})
    missing = client.get("/no%0Arequest_id=forged")
    assert [line.getMessage().isprintable() for line in lines()] == [True, True]
    assert json.dumps(SECRET) in lines()[0].getMessage()
    assert lines()[1].headrace["request_id"] == missing.headers["X-Request-Id"]


@pytest.mark.parametrize(("offer", "is_kept"), [("a-1.b:C_", True), ("a b", False), ("é", False), ("a" * 129, False)])
def test_only_a_short_plain_id_is_kept_and_it_is_no_key(make_app, offer, is_kept):
    client, _, transport = make_app("ok")
    for _ in range(2):
        response = client.post("/llm/v1/chat/completions", json=CHAT, headers={"X-Request-Id": offer})
        assert re.fullmatch(re.escape(offer) if is_kept else "[0-9a-f]{32}", response.headers["X-Request-Id"])
    assert len({offer, *(request.id for request in transport.requests)}) == 3


def test_probes_are_quiet_and_a_wrong_key_is_not(make_app, lines):
    client, _, _ = make_app(api_keys="k")
    for route in ("health", "metrics", "status"):
        assert client.get(f"/llm/{route}", headers={"x-api-key": "k"}).status_code == 200
    assert client.get("/llm/metrics").status_code == client.get("/llm/v1/models").status_code == 401
    assert [(line.headrace["route"], line.headrace["error"]) for line in lines()] == [
        ("/llm/metrics", "invalid_api_key"),
        ("/llm/v1/models", "invalid_api_key"),
    ]


def test_a_host_view_is_left_alone_but_its_calls_carry_the_id(make_app, lines):
    family = logging.getLogger("headrace")
    handlers = list(family.handlers)
    client, llm, transport = make_app("ok", cors_origins="*")
    client.application.add_url_rule("/ask", "ask", lambda: [llm.chat("hi").text, llm.request_id])
    response = client.get("/ask", headers=ORIGIN | {"X-Request-Id": "mine"})
    assert response.json == ["ok", "mine"] and transport.requests[0].trace_id == "mine"
    assert set(response.headers.keys()) == {"Content-Type", "Content-Length"}
    assert (lines(), family.handlers, llm.request_id) == ([], handlers, None)


def test_cors_covers_preflights_streams_and_errors():
    settings = {"api_keys": "k", "cors_origins": "http://localhost:5173, https://app.example"}
    client = create_app(transport=ScriptedTransport("ok"), **settings).test_client()
    wanted = "authorization,content-type,x-api-key,x-stainless-os"
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
    preflight = client.options("/v1/chat/completions", headers=ORIGIN | asks)
    assert preflight.status_code == 200 and preflight.headers["Access-Control-Allow-Headers"] == wanted
    assert "POST" in preflight.access_control_allow_methods
    responses = [
        client.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers=ORIGIN | {"x-api-key": "k"}),
        client.post("/v1/chat/completions", json=CHAT, headers=ORIGIN),
        client.get("/missing", headers=ORIGIN),
    ]
    assert [response.status_code for response in responses] == [200, 401, 404]
    for response in (preflight, *responses):
        assert response.headers.getlist("Access-Control-Allow-Origin") == [ORIGIN["Origin"]]
        assert "Origin" in response.vary and not response.access_control_allow_credentials
    assert all("X-Request-Id" in response.access_control_expose_headers for response in responses)
    assert all("X-Request-Created" in response.access_control_expose_headers for response in responses)


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [(None, None), ("*", "*"), ("https://app.example.org", None), ("http://app.example", None)],
)
def test_only_the_named_origins_are_allowed(make_app, origins, allowed):
    client, _, _ = make_app(cors_origins=origins)
    assert client.get("/llm/v1/models", headers=ORIGIN).access_control_allow_origin == allowed


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/", "https://*.example"])
def test_an_origin_that_could_never_match_is_refused(make_app, origin):
    with pytest.raises(InvalidSettings, match="cors_origins"):
        make_app(cors_origins=origin)

"""An answer names the model and the fingerprint of the last `Accepted` before its first token."""

import json
import threading

import pytest

from headrace.bridge.messages import Accepted, Output
from headrace.testing import ScriptedTransport
from support.openai_wire import both_ways, chunks_of
from support.other_apis import message_events, response_events

HI = [{"role": "user", "content": "Hi"}]
OPENAI = [("/llm/v1/chat/completions", {"messages": HI}), ("/llm/v1/completions", {"prompt": "Hi"})]


class TakenOver(ScriptedTransport):
    """One engine accepts each request and is lost. A little later, each of `engines` in turn answers one."""

    def __init__(self, *engines):
        super().__init__()
        self.engines = engines or [("fp_new_1", "owner/new")]

    def submit(self, request, deliver):
        engine = self.engines[len(self.requests) % len(self.engines)]
        self.requests.append(request)

        def answer():
            deliver(Accepted(request.id, 3, 0, *engine))
            for text, reason in (("a", None), ("b", None), ("c", "stop")):
                deliver(Output(request.id, [1], text, reason))

        deliver(Accepted(request.id, 3, 0, "fp_lost_1", "owner/lost"))
        threading.Timer(0.05, answer).start()
        return lambda: None


def source_of(body):
    return body.get("system_fingerprint"), body.get("model")


@pytest.mark.parametrize(("route", "body"), OPENAI)
@pytest.mark.parametrize("n", [1, 2])
def test_a_completion_has_the_fingerprint_whole_and_in_every_chunk(make_app, route, body, n):
    client, _, _ = make_app(transport=TakenOver())
    assert source_of(both_ways(client, route, body | {"n": n})) == ("fp_new_1", "owner/new")
    stream = client.post(route, json=body | {"n": n, "stream": True, "stream_options": {"include_usage": True}})
    assert {source_of(chunk) for chunk in chunks_of(stream.text)} == {("fp_new_1", "owner/new")}


def test_choices_by_different_engines_each_name_their_own(make_app):
    engines = [("fp_a_1", "owner/a"), ("fp_b_1", "owner/b")]
    client, _, _ = make_app(transport=TakenOver(*engines))
    whole = client.post("/llm/v1/completions", json={"prompt": "Hi", "n": 2}).json
    assert source_of(whole) == ("fp_a_1,fp_b_1", "owner/a,owner/b")
    assert [source_of(choice) for choice in whole["choices"]] == engines
    chunks = chunks_of(client.post("/llm/v1/completions", json={"prompt": "Hi", "n": 2, "stream": True}).text)
    assert {(chunk["choices"][0]["index"], source_of(chunk)) for chunk in chunks} == set(enumerate(engines))


@pytest.mark.parametrize(
    ("engines_name", "settings", "expected"),
    [("owner/new", {}, "owner/new"), ("owner/new", {"served_model_name": "mine"}, "mine"), ("", {}, "owner/own")],
)
def test_every_api_names_the_model_that_answered(make_app, engines_name, settings, expected):
    client, _, _ = make_app(transport=TakenOver(("fp_new_1", engines_name)), model="owner/own", **settings)
    others = [("/llm/v1/responses", {"input": "Hi"}), ("/llm/v1/messages", {"messages": HI, "max_tokens": 9})]
    named = [client.post(route, json=body).json for route, body in (*OPENAI, *others)]
    responses, messages = (client.post(route, json=body | {"stream": True}).text for route, body in others)
    named += [event["response"] for event in response_events(responses) if "response" in event]
    named.append(message_events(messages)[0]["message"])
    first_event = client.post("/llm/v1/generate", json={"prompt": "Hi"}).text.split("\n\n")[0]
    named.append(json.loads(first_event.removeprefix("data: ")))
    assert [each["model"] for each in named] == [expected] * 9


def test_an_engine_without_a_fingerprint_gives_none(make_app):
    client, _, _ = make_app("ok")
    assert "system_fingerprint" not in client.post("/llm/v1/completions", json={"prompt": "Hi"}).json

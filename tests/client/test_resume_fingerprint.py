"""A resume says under which weights its tokens were written."""

import asyncio
import contextlib
import itertools

import httpx
import pytest
from msgspec.structs import replace

from headrace import AsyncClient, Client
from headrace.bridge.errors import ModelChanged
from headrace.bridge.fingerprints import may_go_on, model_changed
from headrace.bridge.messages import Accepted
from headrace.client import retries

STEPS = [f"word {number} " for number in range(30)]


def breaking_off(app, environ, start_response):
    with contextlib.closing(app(environ, start_response)) as body:
        yield bytes(itertools.islice(itertools.chain.from_iterable(body), 500))


@pytest.fixture(params=["blocking", "async"])
def generate_under(request, serve, monkeypatch):
    """Each attempt meets the next of `fingerprints`, and the last one stays. Returns the call and its requests."""
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.001)

    def prepare(*fingerprints):
        def current():
            return fingerprints[min(len(transport.requests), len(fingerprints)) - 1]

        def answer(sent):
            return STEPS if may_go_on(sent.fingerprint, current()) else model_changed(sent.fingerprint, current())

        def stamp(event):
            return replace(event, fingerprint=current()) if isinstance(event, Accepted) else event

        url, transport = serve(answer, proxy=breaking_off)
        submit = transport.submit
        transport.submit = lambda sent, deliver: submit(sent, lambda event: deliver(stamp(event)))
        if request.param == "blocking":
            return lambda: Client(url).generate("Hi"), transport.requests
        return lambda: asyncio.run(AsyncClient(url).generate("Hi")), transport.requests

    return prepare


@pytest.mark.parametrize("fingerprints", [("fp_a_1", "fp_b_1"), ("fp_a_1", "", "fp_b_1"), ("", "fp_a_1", "fp_b_1")])
def test_other_weights_end_the_call_and_it_is_not_retried(generate_under, fingerprints):
    call, requests = generate_under(*fingerprints)
    with pytest.raises(ModelChanged):
        call()
    assert len(requests) == len(fingerprints)


def test_other_arithmetic_finishes_it(generate_under):
    call, requests = generate_under("fp_a_1", "fp_a_2")
    assert call().text == "".join(STEPS)
    assert [sent.fingerprint for sent in requests[:3]] == ["", "fp_a_1", "fp_a_1"]


@pytest.mark.parametrize("fingerprint", ["", "two words", "x" * 200])
def test_an_impossible_fingerprint_is_refused_by_name(serve, fingerprint):
    url, _ = serve("Paris")
    body, headers = {"prompt": "Hi", "generated": [5]}, {"X-System-Fingerprint": fingerprint}
    refused = httpx.post(f"{url}/v1/generate", json=body, headers=headers, trust_env=False)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "X-System-Fingerprint")

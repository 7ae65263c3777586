"""The extension and its routes on a real engine."""

import threading

import pytest
from flask import Flask

import headrace
from headrace import Headrace
from support.checkpoints import VOCAB_SIZE, write_tiny_llama
from support.servers import engines_in, runtime_folder, wait_until

MAX_WAITING = 512
LONG = {"max_tokens": 65_000, "ignore_eos": True}  # Only a cancel ends these in time.


@pytest.fixture(scope="module")
def folder():
    with runtime_folder() as folder:
        yield folder


@pytest.fixture(scope="module")
def app(tmp_path_factory, folder):
    model = write_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=65536)
    app = Flask(__name__)
    with Headrace(app, model=model, runtime_dir=folder, max_running=8, max_waiting=MAX_WAITING) as llm:
        app.register_blueprint(llm.blueprint)
        assert engines_in(folder) == []
        llm.start()
        yield app


@pytest.fixture
def llm(app):
    return app.extensions["headrace"]


@pytest.fixture
def engine(app, folder):
    """Gives the engine's status, and checks that the test leaves it idle."""

    def status():
        return engines_in(folder)[0]

    yield status
    wait_until(lambda: (now := status()).running == now.waiting == now.kv_blocks_used == 0, 5, "an idle engine")


def test_every_way_of_calling_gives_the_same_answer(llm, engine):
    options = {"max_tokens": 40, "seed": 3, "temperature": 1}
    whole = llm.generate("one two three", **options)
    chunks = list(llm.stream("one two three", **options))
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    assert llm.submit("one two three", **options).result() == next(llm.map(["one two three"], **options)) == whole
    assert (whole.finish_reason, whole.usage.completion_tokens) == ("length", 40)


def test_usage_counts_cached_prompt_tokens(llm, engine):
    first, second = (llm.generate(list(range(10, 310)), max_tokens=3).usage for _ in range(2))
    assert (first.prompt_tokens, first.cached_tokens) == (300, 0)
    assert 200 < second.cached_tokens < second.prompt_tokens == 300


def test_500_futures_need_no_threads_and_cancelling_reaches_the_engine(llm, engine):
    llm.generate("Hello", max_tokens=1)
    num_threads = threading.active_count()
    futures = [llm.submit(f"prompt {number}", **LONG) for number in range(500)]
    wait_until(lambda: (now := engine()).running + now.waiting == 500)
    assert threading.active_count() <= num_threads
    assert all(future.cancel() for future in futures)


def test_a_full_engine_refuses_a_request_but_makes_map_wait(app, llm, engine):
    prompts = [f"prompt {number}" for number in range(20)]
    expected = [llm.generate(prompt, max_tokens=4, temperature=0).text for prompt in prompts]
    streams = [llm.stream("Hello", **LONG) for _ in range(8)]
    wait_until(lambda: engine().running == 8)
    with pytest.raises(headrace.Overloaded):
        while True:
            streams.append(llm.stream("Hello", **LONG))
    refused = app.test_client().post("/v1/completions", json={"prompt": "Hello", "stream": True})
    assert refused.status_code == 429 and int(refused.headers["Retry-After"]) > 0
    threading.Timer(0.5, streams.clear).start()
    assert [answer.text for answer in llm.map(prompts, max_tokens=4, temperature=0)] == expected


def test_closing_a_stream_frees_its_blocks(llm, engine):
    streams = [llm.stream("Hello", **LONG) for _ in range(100)]
    next(streams[0])
    assert engine().kv_blocks_used > 0
    for stream in streams:
        stream.close()


def test_a_timeout_is_a_504(app, engine):
    response = app.test_client().post("/v1/completions", json={"prompt": "Hello", "timeout": 0.01} | LONG)
    assert (response.status_code, response.json["error"]["code"]) == (504, "timeout")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": ""}, ["prompt"]),
        ({"prompt": [""]}, ["prompt"]),
        ({"prompt": []}, ["prompt"]),
        ({"prompt": [VOCAB_SIZE]}, ["prompt", str(VOCAB_SIZE)]),
        ({"prompt": [5] * 70000}, ["prompt", "70000", "65536"]),
        ({"prompt": [5] * 100, "max_tokens": 65500}, ["max_tokens", "100", "65500", "65536"]),
        ({"prompt": "a", "stop_token_ids": [VOCAB_SIZE]}, ["stop_token_ids"]),
        ({"messages": [{"role": "user", "content": "z" * 70000}]}, ["messages", "65536"]),
        ({"messages": [{"content": "Hi"}]}, ["messages", "role"]),
        ({"messages": [{"role": "user", "content": 5}]}, ["messages", "content"]),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, ["messages"]),
    ],
)
def test_the_engines_refusals_are_400s(app, engine, body, words, stream):
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    response = app.test_client().post(route, json=body | {"stream": stream})
    assert response.status_code == 400
    assert all(word in response.json["error"]["message"] for word in words), response.json


def test_equivalent_spellings_give_the_same_answer(app, engine):
    def chat(content="Hi", history=(), **fields):
        messages = [*history, {"role": "user", "content": content}]
        body = {"messages": messages, "max_tokens": 60, "temperature": 0} | fields
        return app.test_client().post("/v1/chat/completions", json=body).json["choices"][0]["message"]["content"]

    greedy = chat()
    assert chat([{"type": "text", "text": "Hi"}]) == chat(temperature=1e-8) == greedy
    stop = greedy[20:24]
    assert chat(stop=stop) == chat(stop=[stop]) == greedy[: greedy.index(stop)]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    assert chat(history=turns) != greedy

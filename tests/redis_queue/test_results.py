"""Jobs and batches keep all of an answer. Also the clients' jobs."""

import asyncio
import contextlib
import io
import json
import shutil
import threading
from dataclasses import replace
from typing import Literal

import pydantic
import pytest
from werkzeug.serving import make_server

from headrace import AsyncClient, Client, Conflict, NotFound, PromptTooLong, RequestTimeout, create_app
from headrace.bridge.results import join_chunks
from support.servers import run_headrace, wait_until

MAX_WAITING = 5
ASK = [{"role": "user", "content": "Hello"}]
SCORED = {"seed": 7, "logprobs": True, "top_logprobs": 2}
WORDS = {"properties": {"words": {"type": "string", "minLength": 40, "maxLength": 50}}, "required": ["words"]}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object", **WORDS}}}]
CASES = {
    "reasoning": (ASK, {"chat_template_kwargs": {"think": True}, "max_tokens": 90, "ignore_eos": True, **SCORED}),
    "tools": (
        ASK,
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300, **SCORED},
    ),
    "echo": ("the river", {"echo": True, "max_tokens": 90, "ignore_eos": True, **SCORED}),
    "only echo": ("the river", {"echo": True, "max_tokens": 0, **SCORED}),
    "stop": ("one", {"response_format": {"type": "choice", "choices": ["one, two"]}, "stop": ", t", "seed": 7}),
}


class Verdict(pydantic.BaseModel):
    kind: Literal["river", "lake"]


@pytest.fixture(scope="module")
def tiny_model(tiny_model, tmp_path_factory):
    """One whose template can open a thought."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("thinker") / "model")
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    config["chat_template"] += "<think>{% if not think %}</think>{% endif %}"
    path.write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def app(cluster):
    cluster.engine_settings["max_waiting"] = MAX_WAITING
    cluster.have_consumers(1)
    return create_app(**cluster.settings)


@pytest.fixture
def url(app):
    """Behind a proxy that ends each of a job's streams a little later than the one before."""
    limits = iter(range(2, 1000))

    def proxy(environ, start_response):
        limit = next(limits) if environ["PATH_INFO"].endswith("/chunks") else 10**6
        with contextlib.closing(app(environ, start_response)) as body:
            yield from (data for _, data in zip(range(limit), body, strict=False))

    server = make_server("127.0.0.1", 0, proxy, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


def comparable(answer):
    """Calls are named for their request, and what is cached depends on what came before."""
    assert all(call.id for call in answer.tool_calls)
    calls = [replace(call, id="") for call in answer.tool_calls]
    return replace(answer, tool_calls=calls, usage=replace(answer.usage, cached_tokens=0))


def stored(cluster, job, field):
    return cluster.redis.client.hget(f"{cluster.prefix}job:{job.id}", field)


def test_a_job_has_all_of_the_live_answer(cluster, url):
    live = {name: cluster.llm.submit(prompt, **sampling).result() for name, (prompt, sampling) in CASES.items()}
    assert live["reasoning"].usage.reasoning_tokens == 90 and live["tools"].finish_reason == "tool_calls"
    assert (live["only echo"].text, live["only echo"].token_ids, live["stop"].stop_string) == ("the river", [], ", t")
    cluster.faults.set(step_s=0.005)
    for name, (prompt, sampling) in CASES.items():
        remote = Client(url).enqueue(prompt, **sampling)
        job, streamed = cluster.llm.job(remote.id), join_chunks(remote.stream())
        assert streamed == join_chunks(job.stream()) == job.result() == remote.result()
        assert comparable(streamed) == comparable(live[name])
        assert stored(cluster, job, "v") == (b"1" if name == "stop" else b"2")


def test_a_job_counts_its_cached_tokens(cluster, url):
    answers = [cluster.llm.enqueue([7] * 40, max_tokens=2, cache_salt="job").result(30) for _ in range(2)]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 32]


def test_batches_have_all_of_the_live_answer(cluster, app, tmp_path):
    http, endpoint = app.test_client(), "/v1/chat/completions"
    bodies = {name: {"messages": ASK, **CASES[name][1]} for name in ("reasoning", "tools", "stop")}
    lines = "\n".join(json.dumps({"custom_id": name, "url": endpoint, "body": body}) for name, body in bodies.items())
    file = http.post("/v1/files", data={"purpose": "batch", "file": (io.BytesIO(lines.encode()), "in.jsonl")}).json
    batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": endpoint}).json
    (tmp_path / "in").write_text(lines)
    run = run_headrace("batch", tmp_path / "in", "-o", tmp_path / "out", runtime_dir=cluster.folder, **cluster.settings)
    assert run.returncode == 0, run.stderr
    output_id = wait_until(lambda: http.get(f"/v1/batches/{batch['id']}").json["output_file_id"])

    def essence(body):
        for call in body["choices"][0]["message"].get("tool_calls") or ():
            assert call.pop("id")
        del body["usage"]["prompt_tokens_details"]
        return body["choices"], body["usage"]

    live = {name: essence(http.post(endpoint, data=json.dumps(body)).json) for name, body in bodies.items()}
    for output in (http.get(f"/v1/files/{output_id}/content").data, (tmp_path / "out").read_bytes()):
        results = map(json.loads, output.splitlines())
        assert {result["custom_id"]: essence(result["response"]["body"]) for result in results} == live
    assert cluster.redis.client.hget(f"{cluster.prefix}file:{output_id}", "v") == b"2"


def test_typed_results_of_jobs(cluster, url):
    for llm in (cluster.llm, Client(url)):
        job = llm.enqueue(ASK, response_format=Verdict)
        assert isinstance(parsed := job.result(30).parsed, Verdict)
        assert llm.job(job.id, response_format=Verdict).result().parsed == parsed
        assert llm.job(job.id).result().parsed is None


def test_the_clients_jobs(cluster, url):
    llm = Client(url)
    first, again = (llm.enqueue("one", idempotency_key="é\n", max_tokens=20, ignore_eos=True) for _ in range(2))
    assert first.id == again.id and first.result(30).usage.completion_tokens == 20
    assert (first.status, first.cancel()) == ("completed", False)
    with pytest.raises(NotFound, match="job_ttl"):
        llm.job("none")
    with pytest.raises(Conflict):
        first.retry()
    with pytest.raises(PromptTooLong):
        llm.enqueue([5] * 3000).result(30)

    async def run():
        llm = AsyncClient(url)
        found = await llm.job(first.id)
        assert join_chunks([chunk async for chunk in found.stream()]) == await found.result() == first.result()
        cluster.faults.set(step_s=0.05)
        job = await llm.enqueue("one", max_tokens=1500, ignore_eos=True)
        with pytest.raises(RequestTimeout):
            await job.result(0.05)
        assert await job.cancel() and await job.status() == "cancelled"
        for call in (job.result, job.retry):
            with pytest.raises(Conflict):
                await call()

    asyncio.run(run())


def test_a_live_answer_is_resumed_over_redis_within_the_limits(cluster, app):
    whole = cluster.llm.generate("one", max_tokens=9, ignore_eos=True, seed=1)
    body = {"prompt": "one", "max_tokens": 9, "ignore_eos": True, "seed": 1, "generated": whole.token_ids[:4]}
    events = app.test_client().post("/v1/generate", json=body).text.split("\n\n")
    chunks = [json.loads(event[6:]) for event in events if event.startswith("data: {")]
    assert [token for chunk in chunks for token in chunk["token_ids"]] == whole.token_ids[4:]
    assert chunks[-1]["usage"]["completion_tokens"] == 9
    cluster.faults.set(step_s=0.05)
    with contextlib.ExitStack() as streams:
        for _ in range(4 + MAX_WAITING):
            streams.enter_context(cluster.llm.stream([5], max_tokens=1500, ignore_eos=True))
        assert app.test_client().post("/v1/generate", json=body).status_code == 429


@pytest.mark.full
def test_all_of_an_answer_survives_its_consumer(cluster, app):
    cases = [CASES[name] for name in ("reasoning", "tools", "echo")]
    live = [comparable(cluster.llm.submit(prompt, **sampling).result()) for prompt, sampling in cases]
    cluster.faults.set(step_s=0.05)
    jobs = [cluster.llm.enqueue(prompt, **sampling) for prompt, sampling in cases]
    wait_until(lambda: b"arguments" in b"".join(cluster.redis.client.hvals(f"{cluster.prefix}job:{jobs[1].id}")))
    victim = cluster.busy_consumer()
    victim.kill()
    victim.wait()
    cluster.faults.set()
    cluster.have_consumers(1)
    assert [comparable(job.result(60)) for job in jobs] == live
    assert [stored(cluster, job, "delivery") for job in jobs] == [b"2"] * 3

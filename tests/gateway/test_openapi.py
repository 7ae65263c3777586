"""/openapi.json tells the truth, and requests generated from it meet no server error."""

import contextlib
import re
import subprocess
import sys

import jsonschema
import pytest

from support.checkpoints import write_tiny_llama
from support.redis_server import RedisServer, consumer
from support.servers import headrace_serve, runtime_folder, wait_until

HI = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "f", "description": None}}
# A 504 is what a request with a tiny `timeout` asks for, and has no other cause.
FUZZ_CONFIG = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "504"]\n'


def test_every_route_is_described_under_its_prefix(make_app):
    client, _, _ = make_app(bridge="redis://unused", api_keys="k")
    document = client.get("/llm/openapi.json", headers={"Authorization": "Bearer k"}).json
    (server,) = document["servers"]
    described = {(server["url"] + path, verb.upper()) for path, verbs in document["paths"].items() for verb in verbs}
    assert described == {
        (re.sub(r"/+<(?:\w+:)?(\w+)>", r"/{\1}", rule.rule), verb)
        for rule in client.application.url_map.iter_rules()
        for verb in rule.methods - {"HEAD", "OPTIONS"}
        if rule.endpoint != "static"
    }
    assert document["security"] == [{"apiKey": []}]
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)


def test_what_needs_redis_is_left_out_without_it(make_app):
    document = make_app()[0].get("/llm/openapi.json").json
    assert ("/v1/completions" in document["paths"], "/v1/jobs" in document["paths"]) == (True, False)


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        ("/v1/chat/completions", HI | {"stop": "END", "n": None, "stream_options": None, "user": 5}, True),
        ("/v1/chat/completions", HI | {"tools": [TOOL], "logit_bias": {"5": 1}, "best_of": 1}, True),
        ("/v1/chat/completions", HI | {"response_format": {"type": "json_object"}, "stop": ["a"]}, True),
        ("/v1/chat/completions", HI | {"logit_bias": {"word": 1}}, False),
        ("/v1/chat/completions", HI | {"best_of": 2}, False),
        ("/v1/chat/completions", HI | {"logprobs": 2}, False),
        ("/v1/chat/completions", HI | {"banana": 1}, False),
        ("/v1/chat/completions", {"messages": []}, False),
        ("/v1/completions", {"prompt": ["a", "b"], "logprobs": 2, "max_tokens": None}, True),
        ("/v1/completions", {"prompt": [[1], [2]], "logprobs": False}, True),
        ("/v1/completions", {"prompt": [-5]}, False),
        ("/v1/completions", {"prompt": None}, False),
        ("/tokenize", HI | {"model": None}, True),
        ("/detokenize", {"tokens": "a"}, False),
    ],
)
def test_the_document_and_the_route_agree(make_app, path, body, is_valid):
    client, _, _ = make_app("ok")
    document = client.get("/llm/openapi.json").json
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(body) == is_valid
    assert client.post(f"/llm{path}", json=body).status_code == (200 if is_valid else 400)


@pytest.mark.parametrize(
    ("has_redis", "flags"),
    [
        (False, "--phases fuzzing --max-examples 5"),
        pytest.param(True, "--phases coverage,fuzzing --max-examples 20", marks=pytest.mark.full),
    ],
)
def test_schemathesis_finds_no_server_error(tmp_path, has_redis, flags):
    model = write_tiny_llama(tmp_path / "model", max_position_embeddings=96)
    (tmp_path / "schemathesis.toml").write_text(FUZZ_CONFIG)
    with contextlib.ExitStack() as stack:
        settings = {}
        if has_redis:
            settings["bridge"] = stack.enter_context(RedisServer()).url
            stack.enter_context(consumer(model, settings["bridge"], stack.enter_context(runtime_folder())))
        server = stack.enter_context(headrace_serve(model, **settings))
        wait_until(lambda: server.http.get("/health").status_code == 200, 180, "/health")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *flags.split()]
        command += ["--checks", "not_a_server_error", "--seed", "1", "--suppress-health-check", "all", "--no-shrink"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(run.stdout, run.stderr)
        assert run.returncode == 0 and re.search(r"\d+ generated, \d+ passed", run.stdout)
        assert "Traceback" not in server.log
        assert server.engine()["restarts"] == 0

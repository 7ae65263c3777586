import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import compare
import load
import pytest
import servers


class StubCompletions(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        usage = {"completion_tokens": body["max_tokens"] - self.server.shortfall}
        self.send_response(200)
        self.end_headers()
        for chunk in (json.dumps({"choices": [{"text": "a"}]}), json.dumps({"choices": [], "usage": usage}), "[DONE]"):
            self.wfile.write(f"data: {chunk}\n\n".encode())

    def log_message(self, *arguments):
        pass


class Stub(ThreadingHTTPServer):
    request_queue_size = 64
    shortfall = 0


@pytest.fixture
def stub():
    with Stub(("127.0.0.1", 0), StubCompletions) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def result(workload, tokens_per_s, ttft_s):
    return load.Result(workload, tokens_per_s, ttft_s, seconds=1, tokens=1, tokens_asked=1)


def test_ratios_are_of_medians_and_above_one_when_headrace_is_faster():
    ours = [result("pool8", 90, 0.25), result("long", 1, 9), result("pool8", 300, 0.5), result("pool8", 100, 0.1)]
    theirs = [result("pool8", 30, 0.5), result("pool8", 50, 1.5)]
    row = compare.summarize("pool8", ours, theirs)
    assert row == compare.Row("pool8", 100, 40, 2.5, 0.25, 1.0, 4.0)

    comparison = compare.Comparison("a CPU", "a model", "llama.cpp", [1], 3.0, 60.0, [row])
    assert "|pool8|100.00|40.00|2.50x|0.250|1.000|4.00x|" in compare.as_markdown(comparison).replace(" ", "")
    assert json.loads(compare.as_json(comparison))["rows"][0]["speed_ratio"] == 2.5


def test_only_the_long_workload_on_llama_cpp_gets_a_unified_cache():
    workloads = ["single", "long", "pool8"]
    assert compare.group_by_flags("llama.cpp", workloads) == {(): ["single", "pool8"], ("-kvu",): ["long"]}
    assert compare.group_by_flags("vllm", workloads) == {(): workloads}


def test_the_seed_alone_decides_the_prompts(stub):
    def prompts(seed):
        stub.bodies.clear()
        measured = load.run(stub.server_port, "a model", "prefix", seed)
        assert measured.tokens == measured.tokens_asked == 32 * 32
        return {tuple(body["prompt"].split()) for body in stub.bodies}

    first = prompts(1)
    assert (len(first), {len(words) for words in first}, len({words[:1024] for words in first})) == (32, {1056}, 1)
    assert prompts(1) == first
    assert prompts(2).isdisjoint(first)


def test_a_server_that_ends_answers_early_is_not_measured(stub):
    stub.shortfall = 1
    with pytest.raises(SystemExit, match="381 tokens on single, not 384"):
        compare.measure("the stub", stub.server_port, "a model", ["single"], 0)


def test_a_server_runs_only_inside_its_block(tmp_path):
    (tmp_path / "health").touch()
    port = servers.free_port()
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "--directory", str(tmp_path), str(port)]
    with servers.running(command, port, {}) as server:
        assert servers.is_healthy(port)
        assert server.largest_web_rss_bytes() > 1e6
    assert not server.process.is_running()


def test_a_server_that_fails_to_start_shows_its_output():
    command = [sys.executable, "-c", "raise SystemExit('no such ' + 'model')"]
    with (
        pytest.raises(servers.ServerError, match="exited with 1:\nno such model"),
        servers.running(command, servers.free_port(), {}),
    ):
        pass

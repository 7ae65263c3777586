#!/usr/bin/env python3
"""Send a costly but legal request to `headrace serve`, and measure what it does to another caller and to memory.

Each input gets a new server, with a two-layer random Llama that has SmolLM2's tokenizer.
"""

import argparse
import http.client
import json
import random
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import load
import psutil
import servers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from usage import forget_peaks, peak_bytes

MAX_WAIT_S = 3.0
MAX_GROWTH_BYTES = 300_000_000
VOCAB_SIZE, CONTEXT = 49152, 8192
PAUSE_S = 0.2  # between the neighbour's requests
TIMEOUT_S = 1800
NUM_STALLED = 1000
STALL_LIMIT_S = 120
SERVED, REFUSED = ("200",), ("400", "413")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
NEIGHBOUR = {
    "prompt": "The river ran through the old mill, and the miller told us",
    "max_tokens": 4,
    "ignore_eos": True,
}


class Input(NamedTuple):
    send: Callable[[int], str]  # to that port; returns the status
    statuses: tuple[str, ...]  # that are right
    flags: tuple[str, ...] = ()


class Result(NamedTuple):
    status: str
    seconds: float
    worst_wait_s: float  # infinite if one of the neighbour's requests failed
    restarts: int
    web_growth_bytes: int
    engine_growth_bytes: int

    def meets_goals(self, statuses: tuple[str, ...]) -> bool:
        growth = max(self.web_growth_bytes, self.engine_growth_bytes)
        is_harmless = self.worst_wait_s < MAX_WAIT_S and not self.restarts and growth < MAX_GROWTH_BYTES
        return is_harmless and self.status in statuses


def post(path: str, body: object, port: int) -> str:
    """A stream that ends with an error event has the status "error"."""
    payload = json.dumps(body, separators=(",", ":"))
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        try:
            connection.request("POST", path, payload, {"Content-Type": "application/json"})
            response, tail = connection.getresponse(), b""
            while piece := response.read(1 << 20):
                tail = (tail + piece)[-1000:]
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__
    return "error" if response.status == 200 and b'data: {"error"' in tail else str(response.status)


def stall(port: int) -> str:
    """Headers, and then no body. The status is that of the last connection, once the server has ended them all."""
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n"
    deadline, reply = time.monotonic() + STALL_LIMIT_S, b""
    with ExitStack() as stack:
        try:
            connect = partial(socket.create_connection, ("127.0.0.1", port), STALL_LIMIT_S)
            connections = [stack.enter_context(connect()) for _ in range(NUM_STALLED)]
            for connection in connections:
                connection.sendall(head.encode())
            for connection in connections:
                connection.settimeout(max(0.1, deadline - time.monotonic()))
                reply = connection.recv(4096)
        except OSError as error:
            return "held" if isinstance(error, TimeoutError) else type(error).__name__
    return reply.split()[1].decode() if reply else "closed"


def token_prompts(count: int, length: int) -> list[list[int]]:
    draw = random.Random(0)
    return [[draw.randrange(100, VOCAB_SIZE) for _ in range(length)] for _ in range(count)]


def wide_format() -> dict[str, Any]:
    """Three required objects of 1,700 optional integers each."""
    fields = {f"key{index}": {"type": "integer"} for index in range(1700)}
    part = {"type": "object", "properties": fields, "additionalProperties": False}
    schema = {"type": "object", "properties": dict.fromkeys("abc", part), "required": list("abc")}
    return {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}


def inputs() -> dict[str, Input]:
    def case(path: str, statuses: tuple[str, ...], flags: tuple[str, ...] = (), /, **body: object) -> Input:
        return Input(partial(post, path, body), statuses, flags)

    def said(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": text}]

    word, either = "a" * 8_000_000, SERVED + REFUSED  # an answer may be over the limit on its size
    scored_chat = {"messages": said("Hi"), "n": 80, "max_tokens": 1000, "logprobs": True, "top_logprobs": 20}
    echo = {"prompt": token_prompts(128, 2000), "echo": True, "max_tokens": 1}
    few_tokens = ("--max-waiting-tokens", "20000")
    return {
        "choices": case(COMPLETIONS, SERVED, prompt="Hi", n=256, max_tokens=300, ignore_eos=True),
        "schema": case(CHAT, SERVED, messages=said("Hi"), n=200, max_tokens=150, response_format=wide_format()),
        "logprobs": case(CHAT, either, **scored_chat, ignore_eos=True),
        "logprobs-stream": case(CHAT, either, **scored_chat, ignore_eos=True, stream=True),
        "echo": case(COMPLETIONS, either, **echo, logprobs=20),
        "echo-stream": case(COMPLETIONS, either, **echo, logprobs=20, stream=True),
        "detokenize": case("/detokenize", REFUSED, tokens=[9] * 4_000_000),
        "word": case(COMPLETIONS, REFUSED, prompt=word),
        "word-chat": case(CHAT, REFUSED, messages=said(word)),
        "word-tokenize": case("/tokenize", REFUSED, prompt=word),
        "prompts": case(COMPLETIONS, SERVED, few_tokens, prompt=token_prompts(10, 3000), max_tokens=4),
        "no-body": Input(stall, ("408", "closed")),
    }


def engine_status(port: int) -> dict[str, Any]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", "/status")
        status: dict[str, Any] = json.load(connection.getresponse())["engines"][0]
        return status


def neighbour_wait_s(port: int) -> float:
    began = time.monotonic()
    return time.monotonic() - began if post(COMPLETIONS, NEIGHBOUR, port) == "200" else float("inf")


def measure(server: servers.Server, send: Callable[[int], str]) -> Result:
    neighbour_wait_s(server.port)  # a first request loads code
    before = engine_status(server.port)
    engine = psutil.Process(before["pid"])
    web = set(server.processes()) - {engine, *engine.children(recursive=True)}
    forget_peaks([engine, *web])
    sizes = {process: peak_bytes(process) for process in (engine, *web)}

    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: (send(server.port), time.monotonic() - began))
        waits = [neighbour_wait_s(server.port)]
        while not sending.done():
            time.sleep(PAUSE_S)
            waits.append(neighbour_wait_s(server.port))

    growth = {process: peak_bytes(process) - size for process, size in sizes.items() if process.is_running()}
    num_lost = len(sizes) - len(growth)  # web workers count too
    restarts = num_lost + engine_status(server.port)["restarts"] - before["restarts"]
    web_growth = max(growth.get(process, 0) for process in web)
    return Result(*sending.result(), max(waits), restarts, web_growth, growth.get(engine, 0))


@contextmanager
def tiny_model() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        sizes = f"vocab_size={VOCAB_SIZE}, max_position_embeddings={CONTEXT}"
        script = f"import sys; from support.checkpoints import write_tiny_llama; write_tiny_llama(sys.argv[1], {sizes})"
        subprocess.run([sys.executable, "-c", script, folder], cwd=Path(__file__).parents[1] / "tests", check=True)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            cached = try_to_load_from_cache(load.MODEL, name)
            shutil.copyfile(
                cached if isinstance(cached, str) else hf_hub_download(load.MODEL, name), Path(folder, name)
            )
        yield folder


def main() -> None:
    cases = inputs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    names = parser.parse_args().only
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print(f"goals: a wait under {MAX_WAIT_S:g} s, no restart, and growth under {MAX_GROWTH_BYTES / 1e6:g} MB")
    print("input            status  took s  worst wait s  restarts  web MB  engine MB")
    num_misses = 0
    with tiny_model() as model:
        for name in names:
            with servers.headrace(model, cases[name].flags) as server:
                result = measure(server, cases[name].send)
            is_met = result.meets_goals(cases[name].statuses)
            num_misses += not is_met
            print(
                f"{name:16} {result.status:>6} {result.seconds:7.1f} {result.worst_wait_s:13.2f} {result.restarts:9} "
                f"{result.web_growth_bytes / 1e6:7.0f} {result.engine_growth_bytes / 1e6:10.0f}",
                "" if is_met else " MISS",
                flush=True,
            )
    raise SystemExit(num_misses > 0)


if __name__ == "__main__":
    main()

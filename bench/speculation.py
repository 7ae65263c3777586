#!/usr/bin/env python3
"""Speculation against speculative_tokens=0 on natural prompts: two real servers, driven in turn.

Prints one JSON line for each workload, with the median ratio of the runs. Times include the prompts' prefill.
Fails if an answer differs, or a ratio misses its target.
"""

import argparse
import http.client
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import servers
from load import MODEL
from natural_prompts import CHAT, QUOTING


class Workload(NamedTuple):
    clients: int
    prompts: list[str]
    max_tokens: int
    temperature: float
    target: float


WORKLOADS = {
    "quoting": Workload(1, QUOTING, 160, 0.0, 1.8),
    "chat1": Workload(1, CHAT[:4], 96, 0.0, 0.97),
    "sampled1": Workload(1, CHAT[4:8], 96, 0.8, 0.97),
    "chat8": Workload(8, CHAT[8:24], 96, 0.0, 0.97),
    "chat32": Workload(32, CHAT, 96, 0.0, 0.97),
}

Answer = tuple[str, int]  # its text, and the number of its tokens


def ask(port: int, prompt: str, load: Workload) -> Answer:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "model": "any",
        "max_tokens": load.max_tokens,
        "temperature": load.temperature,
        "seed": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": str(time.monotonic_ns()),  # or later runs would skip their prefill
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"HTTP {response.status}: {response.read()[:300]!r}")
        chunks = [json.loads(line[6:]) for line in response.read().splitlines() if line.startswith(b"data: {")]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return text, chunks[-1]["usage"]["completion_tokens"]


def drive(port: int, prompts: list[str], load: Workload) -> tuple[float, list[Answer]]:
    began = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        answers = list(pool.map(lambda prompt: ask(port, prompt, load), prompts))
    return time.perf_counter() - began, answers


def compare(name: str, plain: int, speculative: int, num_runs: int) -> bool:
    """A single stream changes servers at every prompt, so that both meet the same noise."""
    load = WORKLOADS[name]
    turns = [[prompt] for prompt in load.prompts] if load.clients == 1 else [load.prompts]
    seconds = {port: [0.0] * num_runs for port in (plain, speculative)}
    answers: dict[int, list[Answer]] = {plain: [], speculative: []}
    for run in range(num_runs):
        for turn, prompts in enumerate(turns):
            for port in (plain, speculative) if (run + turn) % 2 else (speculative, plain):
                taken, given = drive(port, prompts, load)
                seconds[port][run] += taken
                answers[port] += given
    ratios = [before / after for before, after in zip(seconds[plain], seconds[speculative], strict=True)]
    ratio, is_equal = statistics.median(ratios), answers[plain] == answers[speculative]
    num_tokens = sum(count for _, count in answers[plain]) / num_runs
    result = {
        "workload": name,
        "plain_tokens_per_s": round(num_tokens / statistics.median(seconds[plain]), 1),
        "speculative_tokens_per_s": round(num_tokens / statistics.median(seconds[speculative]), 1),
        "ratio": round(ratio, 3),
        "ratios": [round(each, 3) for each in ratios],
        "target": load.target,
        "answers_equal": is_equal,
    }
    print(json.dumps(result), flush=True)
    return is_equal and ratio >= load.target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft-model")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    with (
        servers.headrace(args.model, ["--speculative-tokens", "0"]) as plain,
        servers.headrace(args.model, ["--draft-model", args.draft_model] if args.draft_model else []) as speculative,
    ):
        for server in (plain, speculative):
            ask(server.port, "Hello", WORKLOADS["chat1"]._replace(max_tokens=8))
        holds = [compare(name, plain.port, speculative.port, args.runs) for name in args.workloads or WORKLOADS]
    return int(not all(holds))


if __name__ == "__main__":
    sys.exit(main())

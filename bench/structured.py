#!/usr/bin/env python3
"""Measure pool8 under a JSON schema, as a share of its unconstrained tokens/s on the same server.

usage: structured.py [--model NAME] [--rounds N]

The schema cannot be completed within the workload's tokens, so both sides generate the same number. Speculation is
off, as for every figure on random words. The sides take turns, and the figure is the median of the rounds' ratios.
"""

import argparse
import http.client
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import servers
from load import MODEL, WORDS, WORKLOADS

LOAD = WORKLOADS["pool8"]
TARGET = 0.9
FIELDS = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}, "role": {"enum": ["owner", "guest"]}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": LOAD.new_tokens}
SIDES: dict[str, dict[str, Any]] = {
    "plain": {},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}},
}


def complete(port: int, body: dict[str, Any]) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        events = [line for line in connection.getresponse() if line.strip()]
    usage = json.loads(events[-2].removeprefix(b"data: ")).get("usage") if len(events) > 1 else None
    if not usage or usage["completion_tokens"] != body["max_tokens"]:
        raise SystemExit(f"an answer did not reach its length: {events[-2:]!r}")


def tokens_per_s(port: int, model: str, side: str, seed: int, num_requests: int = LOAD.requests) -> float:
    words = random.Random(f"{side}/{seed}")
    body = SIDES[side] | {"model": model, "max_tokens": LOAD.new_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [body | {"prompt": " ".join(words.choices(WORDS, k=LOAD.own_words))} for _ in range(num_requests)]
    began = time.perf_counter()
    with ThreadPoolExecutor(LOAD.clients) as pool:
        list(pool.map(lambda each: complete(port, each), bodies))
    return num_requests * LOAD.new_tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    ratios = []
    with servers.headrace(args.model, servers.NO_SPECULATION) as server:
        tokens_per_s(server.port, args.model, "schema", seed=-1, num_requests=1)
        for seed in range(args.rounds):
            order = sorted(SIDES, reverse=seed % 2 == 1)
            speeds = {side: tokens_per_s(server.port, args.model, side, seed) for side in order}
            ratios.append(speeds["schema"] / speeds["plain"])
            print(json.dumps({f"{side}_tokens_per_s": round(speeds[side], 1) for side in SIDES}), flush=True)
    print(json.dumps({"ratio": round(statistics.median(ratios), 3), "target": TARGET}))


if __name__ == "__main__":
    main()

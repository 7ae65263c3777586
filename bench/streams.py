#!/usr/bin/env python3
"""Open many streams at once on a default server that may have only 1,024 files open, and time /health meanwhile."""

import argparse
import asyncio
import json
import random
import resource
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import load
import servers
from streaming import FAILURES, engine_status, model_or_tiny, stream

OPEN_FILES = 1024
HEALTH_LIMIT_S = 0.25
PROMPT_WORDS = 8


def time_health(port: int, is_over: threading.Event) -> list[float]:
    """On a thread, so that it does not queue behind the streams' event loop."""
    seconds = []
    while not is_over.wait(0.05):
        began = time.monotonic()
        is_healthy = servers.is_healthy(port)
        seconds.append(time.monotonic() - began if is_healthy else float("inf"))
    return seconds


async def run(port: int, num_streams: int, new_tokens: int) -> tuple[list[str], int]:
    """Returns the failures, and the most requests that the engine held at once."""
    draw, failures, most_open = random.Random(0), [], 0

    async def client(seed: int) -> None:
        try:
            async for _ in stream(port, " ".join(draw.choices(load.WORDS, k=PROMPT_WORDS)), new_tokens, seed):
                pass
        except FAILURES as error:
            failures.append(repr(error))

    clients = asyncio.gather(*map(client, range(num_streams)))
    while not clients.done():
        status = await engine_status(port)
        most_open = max(most_open, status["running"] + status["waiting"])
        await asyncio.sleep(0.5)
    return failures, most_open


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load.MODEL, help='a name, a folder or "tiny"')
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=16)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))  # as `ulimit -n` does: the hard limit too
    with (
        model_or_tiny(args.model) as model,
        servers.headrace(model) as server,
        ThreadPoolExecutor(1) as prober,
    ):
        is_over = threading.Event()
        probing = prober.submit(time_health, server.port, is_over)
        time.sleep(0.5)
        try:
            failures, most_open = asyncio.run(run(server.port, args.streams, args.tokens))
        finally:
            is_over.set()
        health_s = probing.result()
    report = {
        "failed": len(failures),
        "first_failures": failures[:3],
        "most_open_at_once": most_open,
        "health_checks": len(health_s),
        "health_median_ms": round(1000 * statistics.median(health_s), 1),
        "health_worst_ms": round(1000 * max(health_s), 1),
    }
    print(json.dumps(report))
    raise SystemExit(bool(failures) or max(health_s) > HEALTH_LIMIT_S)


if __name__ == "__main__":
    main()

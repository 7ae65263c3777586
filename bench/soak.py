#!/usr/bin/env python3
"""Send many requests to a tiny model, dropping a tenth midway; speed, memory and open files must stay level."""

import argparse
import asyncio
import json
import random
import statistics
import time
from contextlib import aclosing
from typing import NamedTuple

import psutil
import servers
from streaming import FAILURES, all_processes, engine_status, model_or_tiny, stream

PROMPT_TOKENS, NEW_TOKENS = 24, 12
# The prefix cache may grow to fill the pool. This one fills in the first tenth, so later growth is a leak.
KV_CACHE_BYTES = 8 << 20
TOLERANCE = 0.05


class Tenth(NamedTuple):
    requests_per_s: float
    resident_mb: float
    open_files: float


async def send(port: int, draw: random.Random) -> None:
    prompt, is_dropped = [draw.randrange(3, 300) for _ in range(PROMPT_TOKENS)], draw.random() < 0.1
    async with aclosing(stream(port, prompt, 500 if is_dropped else NEW_TOKENS, draw.getrandbits(32))) as pieces:
        async for _ in pieces:
            if is_dropped:
                break


async def run_tenth(
    port: int, processes: list[psutil.Process], count: int, concurrency: int, draw: random.Random, errors: list[str]
) -> Tenth:
    remaining = iter(range(count))

    async def client() -> None:
        for _ in remaining:
            try:
                await send(port, draw)
            except FAILURES as error:
                errors.append(repr(error))

    began = time.monotonic()
    await asyncio.gather(*(client() for _ in range(concurrency)))
    speed = count / (time.monotonic() - began)
    await asyncio.sleep(1)  # for the last dropped streams to be noticed
    resident = sum(process.memory_info().rss for process in processes)
    return Tenth(round(speed, 1), round(resident / 1e6, 1), sum(process.num_fds() for process in processes))


async def run(server: servers.Server, num_requests: int, concurrency: int) -> bool:
    processes, draw = await all_processes(server.process, server.port), random.Random(concurrency)
    errors: list[str] = []
    tenths = [await run_tenth(server.port, processes, num_requests // 10, concurrency, draw, errors) for _ in range(10)]
    drift = {name: last / second - 1 for name, second, last in zip(Tenth._fields, tenths[1], tenths[-1], strict=True)}
    status = await engine_status(server.port)
    report = {
        "concurrency": concurrency,
        "errors": len(errors),
        "first_errors": errors[:3],
        "restarts": status["restarts"],
        "kv_blocks_used": status["kv_blocks_used"],
        "median_requests_per_s": statistics.median(tenth.requests_per_s for tenth in tenths),
        "last_tenth_against_second": {name: f"{change:+.1%}" for name, change in drift.items()},
        "tenths": dict(zip(Tenth._fields, zip(*tenths, strict=True), strict=True)),
    }
    print(json.dumps(report), flush=True)
    is_level = all(abs(change) <= TOLERANCE for change in drift.values())
    return is_level and not (errors or status["restarts"] or status["kv_blocks_used"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000, help="at each concurrency")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[2, 64])
    args = parser.parse_args()
    passed = []
    with model_or_tiny("tiny") as model:
        for concurrency in args.concurrency:
            with servers.headrace(model, ["--kv-cache-bytes", str(KV_CACHE_BYTES)]) as server:
                passed.append(asyncio.run(run(server, args.requests, concurrency)))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()

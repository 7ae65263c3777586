#!/usr/bin/env python3
"""Run jobs while consumers, Redis and their connections fail; each must end with the undisturbed answer."""

import argparse
import contextlib
import json
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import redis
from redis_setup import Restartable, consumers, redis_server
from streaming import model_or_tiny

from headrace import Completion, Headrace, HeadraceError, Unavailable

Result = TypeVar("Result")

FAULTS = ("kill consumer", "freeze consumer", "kill redis", "drop connections")
DROP_EVERY_S = 0.05
LEASE_S = 2
FLAGS = ("--engine-timeout", str(LEASE_S), "--threads", "1", "--kv-cache-bytes", str(64 << 20))
RESULT_TIMEOUT_S = 300


def prompt_of(number: int) -> str:
    return f"job {number}: the river"


def until_accepted(call: Callable[[], Result]) -> Result:
    for _ in range(10 * RESULT_TIMEOUT_S):
        try:
            return call()
        except Unavailable:
            time.sleep(0.1)
    return call()


def run_jobs(llm: Headrace, count: int, num_tokens: int) -> list[Completion | HeadraceError]:
    enqueue = partial(llm.enqueue, max_tokens=num_tokens, ignore_eos=True)
    jobs = [until_accepted(partial(enqueue, prompt_of(n), seed=n, idempotency_key=str(n))) for n in range(count)]
    results: list[Completion | HeadraceError] = []
    for job in jobs:
        try:
            results.append(job.result(RESULT_TIMEOUT_S))
        except HeadraceError as error:
            results.append(error)
    return results


def drop_connections(url: str, seconds: float, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds
    with redis.Redis.from_url(url) as client:
        while time.monotonic() < deadline and not is_done():
            with contextlib.suppress(redis.ConnectionError):  # Redis may still be starting
                client.client_kill_filter(_type="normal")
            time.sleep(DROP_EVERY_S)


def disturb(fault: str, server: Restartable, consumer: Restartable) -> None:
    if fault == "freeze consumer":
        consumer.process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_S + 1)  # so that it wakes up late
        consumer.process.send_signal(signal.SIGCONT)
    else:
        victim = server if fault == "kill redis" else consumer
        victim.kill()
        victim.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=32, help="of each job")
    parser.add_argument("--consumers", type=int, default=3)
    parser.add_argument("--only", choices=FAULTS)
    parser.add_argument("--drop-seconds", type=float, default=3, help="how long connections are dropped at a time")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    faults: Counter[str] = Counter()
    with model_or_tiny("tiny") as model:
        with Headrace(model=model, bridge="thread", max_waiting=args.jobs) as plain:
            submit = partial(plain.submit, max_tokens=args.tokens, ignore_eos=True)
            expected = [future.result() for future in [submit(prompt_of(n), seed=n) for n in range(args.jobs)]]
        with (
            redis_server("always") as (server, url),
            consumers(args.consumers, model, url, FLAGS) as team,
            Headrace(model=model, bridge=url) as llm,
            ThreadPoolExecutor(1) as pool,
        ):
            until_accepted(llm.start)
            began, running = time.monotonic(), pool.submit(run_jobs, llm, args.jobs, args.tokens)
            kinds = [args.only] if args.only else FAULTS
            while not running.done():
                fault = kinds[faults.total() % len(kinds)]
                faults[fault] += 1
                if fault == "drop connections":
                    drop_connections(url, args.drop_seconds, running.done)
                else:
                    disturb(fault, server, draw.choice(team))
                wait([running], draw.uniform(0.5, 3))
            results, seconds = running.result(), time.monotonic() - began
    errors = [repr(result) for result in results if isinstance(result, HeadraceError)]
    num_changed = sum(
        (result.text, result.token_ids) != (wanted.text, wanted.token_ids)
        for result, wanted in zip(results, expected, strict=True)
        if isinstance(result, Completion)
    )
    report = {"jobs": len(results), "failed": len(errors), "changed": num_changed, "first_errors": errors[:3]}
    print(json.dumps(report | {"faults": faults, "seconds": round(seconds)}))
    raise SystemExit(bool(errors or num_changed))


if __name__ == "__main__":
    main()

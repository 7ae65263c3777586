#!/usr/bin/env python3
"""The time to plan and commit a step, without a model, at 100 and 1,000 running and waiting requests.

Fails if it grows faster than the running requests, or with the waiting ones.
"""

import json
import random
import statistics
import sys
import time
from itertools import count, product

from headrace.engine.protocol import Sampled, SamplingParams
from headrace.engine.scheduler.kv_cache_manager import KvCacheManager
from headrace.engine.scheduler.scheduler import Scheduler
from headrace.engine.scheduler.sequence import Sequence
from headrace.engine.scheduler.speculation.policy import GPU_STEP_ROWS, Speculator

SIZES = (100, 1000)
PROMPT_TOKENS = 64
MOST_NEW_TOKENS = 400
VOCABULARY = 1000
BUDGET = 4096
WARM_UP_STEPS = 50
STEPS = 300
TOLERANCE = 1.5  # for noise, and for the processor's caches


class Crowd:
    """Each request that ends is replaced, so that steps also admit and evict."""

    def __init__(self, num_running: int, num_waiting: int) -> None:
        self._scheduler = Scheduler(KvCacheManager(1 << 20, 16), num_running, speculator=Speculator(15, GPU_STEP_ROWS))
        self._draw, self._arrivals = random.Random(0), count()
        self._size = num_running + num_waiting

    def step_s(self) -> float:
        scheduler, draw = self._scheduler, self._draw
        while len(scheduler.running) + len(scheduler.waiting) < self._size:
            prompt, params = self._tokens(PROMPT_TOKENS), SamplingParams(seed=0, num_prompt_tokens=PROMPT_TOKENS)
            max_len = PROMPT_TOKENS + draw.randint(1, MOST_NEW_TOKENS)
            scheduler.add(Sequence(prompt, params, max_len=max_len, arrival=next(self._arrivals)))
        began = time.thread_time()
        if (plan := scheduler.plan(BUDGET)) is None:
            raise RuntimeError("nothing was planned")
        planning_s = time.thread_time() - began
        sampled = Sampled(self._tokens(plan.num_samples))
        began = time.thread_time()
        for sequence, _, _ in scheduler.commit(plan, sampled):
            if len(sequence.token_ids) == sequence.max_len:
                scheduler.remove(sequence)
        return planning_s + time.thread_time() - began

    def _tokens(self, length: int) -> list[int]:
        return self._draw.choices(range(VOCABULARY), k=length)


def main() -> int:
    crowds = {sizes: Crowd(*sizes) for sizes in product(SIZES, SIZES)}
    rounds = [{sizes: crowd.step_s() for sizes, crowd in crowds.items()} for _ in range(WARM_UP_STEPS + STEPS)]
    step_s = {sizes: statistics.fmean(each[sizes] for each in rounds[WARM_UP_STEPS:]) for sizes in crowds}
    for (running, waiting), seconds in step_s.items():
        print(json.dumps({"running": running, "waiting": waiting, "step_ms": round(1000 * seconds, 3)}))
    few, many = SIZES
    with_running = max(step_s[many, waiting] / step_s[few, waiting] for waiting in SIZES)
    with_waiting = max(step_s[running, many] / step_s[running, few] for running in SIZES)
    print(json.dumps({"growth_with_running": round(with_running, 2), "growth_with_waiting": round(with_waiting, 2)}))
    return int(with_running > TOLERANCE * many / few or with_waiting > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

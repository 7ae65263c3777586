#!/usr/bin/env python3
"""Kill and freeze the worker and the engine at random under streaming clients; no answer may fail or change."""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field

import load
import servers
from streaming import FAILURES, engine_status, model_or_tiny, stream

FAULTS = {
    "kill worker": signal.SIGKILL,
    "freeze worker": signal.SIGSTOP,
    "kill engine": signal.SIGKILL,
    "freeze engine": signal.SIGSTOP,
}
PROMPT_WORDS, NEW_TOKENS = 24, 48
SETTLE_S = 0.5  # tokens that were on their way at the fault arrive within this
RECOVERY_LIMIT_S = 120


@dataclass
class Chaos:
    port: int
    prompts: list[str]
    expected: list[str] = field(default_factory=list)
    arrivals: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))  # by client
    num_requests: int = 0
    failed: list[str] = field(default_factory=list)
    num_changed: int = 0
    is_over: bool = False

    async def answer(self, index: int, client: int) -> str:
        pieces = []
        async for piece in stream(self.port, self.prompts[index], NEW_TOKENS, seed=index):
            pieces.append(piece)
            self.arrivals[client].append(time.monotonic())
        return "".join(pieces)

    async def client(self, number: int) -> None:
        draw = random.Random(number)
        while not self.is_over:
            index = draw.randrange(len(self.prompts))
            self.num_requests += 1
            try:
                answer = await self.answer(index, number)
                self.num_changed += answer != self.expected[index]
            except FAILURES as error:
                self.failed.append(repr(error))
                await asyncio.sleep(1)

    async def inject(self, fault: str) -> float:
        """Returns the time of the fault, once a new worker's tokens are flowing."""
        before = await engine_status(self.port)
        os.kill(before["pid"] if "engine" in fault else before["workers"][0]["pid"], FAULTS[fault])
        injected = time.monotonic()
        async with asyncio.timeout(RECOVERY_LIMIT_S):
            while max(times[-1] for times in self.arrivals.values()) < injected + SETTLE_S:
                await asyncio.sleep(0.05)
        return injected

    def pauses_after(self, injected: float) -> list[float]:
        """For each client, the seconds from a fault to its next token."""
        later = ([at for at in times if at > injected + SETTLE_S] for times in self.arrivals.values())
        return [times[0] - injected for times in later if times]


async def run(port: int, num_clients: int, faults: list[str], seed: int) -> bool:
    draw = random.Random(seed)
    chaos = Chaos(port, [" ".join(draw.choices(load.WORDS, k=PROMPT_WORDS)) for _ in range(2 * num_clients)])
    chaos.expected = await asyncio.gather(*(chaos.answer(n, n % num_clients) for n in range(len(chaos.prompts))))
    clients = [asyncio.create_task(chaos.client(number)) for number in range(num_clients)]
    injected = defaultdict(list)
    for fault in faults:
        await asyncio.sleep(draw.uniform(0.5, 4))
        injected[fault].append(await chaos.inject(fault))
    chaos.is_over = True
    await asyncio.gather(*clients)

    report: dict[str, object] = {"requests": chaos.num_requests, "failed": chaos.failed, "changed": chaos.num_changed}
    for fault, times in sorted(injected.items()):
        pauses = [chaos.pauses_after(at) for at in times]
        report[fault] = {
            "count": len(times),
            "first_token_median_s": round(statistics.median(map(min, pauses)), 2),
            "first_token_worst_s": round(max(map(min, pauses)), 2),
            "stream_pause_median_s": round(statistics.median(pause for some in pauses for pause in some), 2),
        }
    print(json.dumps(report, indent=2))
    return not chaos.failed and not chaos.num_changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load.MODEL, help='a name, a folder or "tiny"')
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=FAULTS, help="one kind of fault")
    args = parser.parse_args()
    faults = random.Random(args.seed).choices([args.only] if args.only else list(FAULTS), k=args.faults)
    with model_or_tiny(args.model) as model, servers.headrace(model) as server:
        raise SystemExit(not asyncio.run(run(server.port, args.clients, faults, args.seed)))


if __name__ == "__main__":
    main()

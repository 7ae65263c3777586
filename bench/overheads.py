#!/usr/bin/env python3
"""Measure what serving costs besides the model, each figure against its target. Keep the machine otherwise idle.

memory     peak PSS of all processes on pool32 less the KV blocks touched, and the worker's memory for the model, which
           a second copy of the weights would take past twice their size
idle       an idle server's CPU use
prefill    other streams' p99 gap while a 4,096-token prompt is in prefill
gateway    tokens/s lost against an engine driven through its inbox; the HTTP client's own work counts as lost
neighbour  tokens/s beside a busy loop on one core, as a share of those without it
"""

import argparse
import asyncio
import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import direct
import load
import servers
import usage
from streaming import engine_status, model_or_tiny, stream

BLOCK_TOKENS = 16
KV_ITEM_BYTES = 4  # float32 on the CPU
IDLE_SETTLE_S, IDLE_S = 1, 10
OTHER_STREAMS, OTHER_STREAM_TOKENS = 8, 2048


class Figure(NamedTuple):
    name: str
    value: float
    target: float
    form: str
    detail: str
    is_floor: bool = False

    @property
    def holds(self) -> bool:
        return self.value >= self.target if self.is_floor else self.value < self.target

    def __str__(self) -> str:
        target = f"{'at least' if self.is_floor else 'under'} {self.form.format(self.target)}"
        verdict = "holds" if self.holds else "MISSED"
        return f"{self.name}: {self.form.format(self.value)}; target {target}; {verdict} ({self.detail})"


class Setup(NamedTuple):
    model: str
    server: servers.Server
    rounds: int
    seeds: Iterator[int]  # none is used twice, or the prefix cache would answer

    def run(self, workload: str, seed: int) -> load.Result:
        return load.run(self.server.port, self.model, workload, seed)


def memory(setup: Setup) -> Iterator[Figure]:
    """On a fresh server, with no other to share its libraries' pages."""
    server, described, shape = setup.server, direct.describe(setup.model), load.WORKLOADS["pool32"]
    held_bytes = _held_bytes(server)
    usage.forget_peaks(server.processes())
    setup.run("pool32", next(setup.seeds))
    peak_bytes = usage.peak_pss_bytes(server.processes())
    # Only full blocks, which the prefix cache keeps: a few more were touched, so the figure errs high.
    num_blocks = shape.requests * ((shape.own_words + shape.new_tokens - 1) // BLOCK_TOKENS)
    num_blocks = min(num_blocks, asyncio.run(engine_status(server.port))["kv_blocks_total"])
    spec = described.decoder
    kv_bytes = num_blocks * BLOCK_TOKENS * 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim * KV_ITEM_BYTES
    detail = f"peak PSS {peak_bytes / 1e6:.0f} MB, of which {num_blocks} KV blocks are {kv_bytes / 1e6:.0f} MB"
    yield Figure("memory on pool32 beyond KV", (peak_bytes - kv_bytes) / 1e9, 1.2, "{:.2f} GB", detail)

    with model_or_tiny("tiny") as tiny, servers.headrace(tiny, servers.NO_SPECULATION) as bare:
        asyncio.run(_first_arrival(bare.port, "Warm up the"))
        extra_bytes = held_bytes - _held_bytes(bare)
    file_bytes = sum(path.stat().st_size for path in Path(described.folder).glob("*.safetensors"))
    # Buffers and a first huge page of each layer's KV count too, so one copy reads as somewhat over 1.
    detail = f"{extra_bytes / 1e6:.0f} MB more than with a tiny model, for files of {file_bytes / 1e6:.0f} MB"
    yield Figure("memory for the model, over its files' size", extra_bytes / file_bytes, 2, "{:.2f}x", detail)


def _held_bytes(server: servers.Server) -> int:
    """Resident in the worker, mapped files included. Unlike PSS, it ignores what other servers map."""
    return sum(process.memory_info().rss for process in server.processes() if usage.role_of(process) == "worker")


def idle(setup: Setup) -> Iterator[Figure]:
    time.sleep(IDLE_SETTLE_S)
    processes = setup.server.processes()
    before = usage.cpu_ns_by_role(processes)
    time.sleep(IDLE_S)
    shares = {role: used_ns / 1e9 / IDLE_S for role, used_ns in (usage.cpu_ns_by_role(processes) - before).items()}
    detail = ", ".join(f"{role} {share:.2%}" for role, share in shares.items())
    yield Figure("an idle server's use of a core", sum(shares.values()), 0.01, "{:.2%}", f"over {IDLE_S} s: {detail}")


def prefill(setup: Setup) -> Iterator[Figure]:
    began, ended, streams = asyncio.run(_prefill_among_streams(setup.server.port, next(setup.seeds)))
    gaps = gaps_within(streams, began, ended)
    detail = (
        f"{len(gaps)} gaps of {len(streams)} streams in {ended - began:.1f} s; the longest {max(gaps) * 1e3:.0f} ms"
    )
    yield Figure("p99 gap during a long prefill", load.p99(gaps) * 1e3, 500, "{:.0f} ms", detail)


def gaps_within(streams: list[list[float]], began: float, ended: float) -> list[float]:
    """A gap that reaches into the window counts whole, so that a stream which stalls throughout is seen."""
    pairs = (pair for arrivals in streams for pair in itertools.pairwise(arrivals))
    return [end - start for start, end in pairs if end > began and start < ended]


async def _prefill_among_streams(port: int, seed: int) -> tuple[float, float, list[list[float]]]:
    streams: list[list[float]] = [[] for _ in range(OTHER_STREAMS)]
    all_flowing, prefilled = asyncio.Event(), asyncio.Event()

    async def follow(prompt: str, arrivals: list[float]) -> None:
        async with aclosing(stream(port, prompt, OTHER_STREAM_TOKENS, seed)) as pieces:
            async for _ in pieces:
                arrivals.append(time.perf_counter())
                if prefilled.is_set():
                    return
                if all(streams):
                    all_flowing.set()
        raise RuntimeError("a stream ended before the prefill did")

    async with asyncio.TaskGroup() as group:
        for prompt, arrivals in zip(load.prompts_of("pool8", seed), streams, strict=False):
            group.create_task(follow(prompt, arrivals))
        await all_flowing.wait()
        began, ended = time.perf_counter(), await _first_arrival(port, load.prompts_of("long", seed)[0])
        prefilled.set()
    return began, ended, streams


async def _first_arrival(port: int, prompt: str) -> float:
    return min([time.perf_counter() async for _ in stream(port, prompt, 1, seed=0)])


def gateway(setup: Setup) -> Iterator[Figure]:
    with direct.engine(setup.model) as transport:
        for workload in ("single", "pool8", "pool32"):
            share, detail = _alternate(setup, partial(setup.run, workload), partial(direct.run, transport, workload))
            yield Figure(f"gateway and bridge on {workload}", 1 - share, 0.05, "{:.1%}", detail)


def neighbour(setup: Setup) -> Iterator[Figure]:
    """Gently means that it loses no more than the neighbour's core."""
    cores = os.sched_getaffinity(0)

    def crowded(workload: str, _: int) -> load.Result:
        with _busy_loop(max(cores)):
            return setup.run(workload, next(setup.seeds))

    for workload in ("single", "pool8"):
        share, detail = _alternate(setup, partial(crowded, workload), partial(setup.run, workload))
        yield Figure(f"{workload} beside a neighbour", share, 1 - 1 / len(cores), "{:.0%}", detail, is_floor=True)


@contextmanager
def _busy_loop(core: int) -> Iterator[None]:
    script = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            if child.stdout:
                child.stdout.readline()
            yield
        finally:
            child.kill()


def _alternate(
    setup: Setup, tried: Callable[[int], load.Result], base: Callable[[int], load.Result]
) -> tuple[float, str]:
    """The median of the rounds' ratios. The sides take turns to go first, so that a drift favours neither."""
    pairs = []
    for index, seed in enumerate(itertools.islice(setup.seeds, setup.rounds)):
        speeds = {side: side(seed).tokens_per_s for side in ((base, tried) if index % 2 else (tried, base))}
        pairs.append((speeds[tried], speeds[base]))
    detail = "tokens/s with/without: " + ", ".join(f"{ours:.0f}/{plain:.0f}" for ours, plain in pairs)
    return statistics.median(ours / plain for ours, plain in pairs), detail


def main() -> None:
    checks = {check.__name__: check for check in (memory, idle, prefill, gateway, neighbour)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all")
    parser.add_argument("--model", default=load.MODEL)
    parser.add_argument("--rounds", type=int, default=4, help="for gateway and neighbour")
    args = parser.parse_args()
    if unknown := [name for name in args.checks if name not in checks]:
        parser.error(f"unknown check {unknown[0]!r}; choose from {', '.join(checks)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the server is stopped
    all_hold = True
    with servers.headrace(args.model, servers.NO_SPECULATION) as server:
        load.warm_up(server.port, args.model)
        setup = Setup(args.model, server, args.rounds, itertools.count())
        for name, check in checks.items():
            for figure in check(setup) if name in (args.checks or checks) else ():
                print(figure, flush=True)
                all_hold &= figure.holds
    sys.exit(not all_hold)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Run headrace and a peer in turn on the same workloads, and print the ratios.

Every run starts each server anew, and gives both the same fresh prompts. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import platform
import re
import secrets
import signal
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import load
import servers


class Row(NamedTuple):
    """Medians over the runs. Either ratio is above 1 where headrace is the faster."""

    workload: str
    tokens_per_s: float
    peer_tokens_per_s: float
    speed_ratio: float
    ttft_s: float
    peer_ttft_s: float
    ttft_ratio: float


class Comparison(NamedTuple):
    cpu: str
    model: str
    peer: str
    seeds: list[int]
    warm_start_s: float
    web_worker_rss_mb: float
    rows: list[Row]


def compare(model: str, peer: str, workloads: Sequence[str], seeds: list[int]) -> Comparison:
    _say("starting headrace once, to fill its caches")
    with servers.headrace(model) as server:
        load.warm_up(server.port, model)

    ours: list[load.Result] = []
    theirs: list[load.Result] = []
    starts_s, rss_bytes = [], []
    for seed in seeds:
        with servers.headrace(model) as server:
            ours += measure("headrace", server.port, model, workloads, seed)
            starts_s.append(server.start_s)
            rss_bytes.append(server.largest_web_rss_bytes())
        for flags, group in group_by_flags(peer, workloads).items():
            _say(f"starting {peer}; its first start installs it, which can take 20 minutes")
            with servers.peer(peer, model, flags) as server:
                theirs += measure(peer, server.port, model, group, seed)
    rows = [summarize(workload, ours, theirs) for workload in workloads]
    return Comparison(cpu_name(), model, peer, seeds, statistics.median(starts_s), max(rss_bytes) / 1e6, rows)


def group_by_flags(peer: str, workloads: Sequence[str]) -> dict[tuple[str, ...], list[str]]:
    """llama.cpp divides its KV cache between slots, and a long prompt fits only when it is one pool."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for workload in workloads:
        flags = ("-kvu",) if (peer, workload) == ("llama.cpp", "long") else ()
        groups.setdefault(flags, []).append(workload)
    return groups


def measure(server_name: str, port: int, model: str, workloads: Sequence[str], seed: int) -> list[load.Result]:
    load.warm_up(port, model)
    results = []
    for workload in workloads:
        result = load.run(port, model, workload, seed)
        if result.tokens != result.tokens_asked:
            raise SystemExit(f"{server_name} made {result.tokens} tokens on {workload}, not {result.tokens_asked}")
        _say(f"{server_name}, {workload}, seed {seed}: {result.tokens_per_s} tokens/s")
        results.append(result)
    return results


def summarize(workload: str, ours: Sequence[load.Result], theirs: Sequence[load.Result]) -> Row:
    def medians(results: Sequence[load.Result]) -> tuple[float, float]:
        runs = [result for result in results if result.workload == workload]
        return statistics.median(run.tokens_per_s for run in runs), statistics.median(run.ttft_median_s for run in runs)

    (speed, ttft_s), (peer_speed, peer_ttft_s) = medians(ours), medians(theirs)
    return Row(workload, speed, peer_speed, speed / peer_speed, ttft_s, peer_ttft_s, peer_ttft_s / ttft_s)


def as_markdown(comparison: Comparison) -> str:
    peer = comparison.peer
    table = [["workload", "headrace tokens/s", peer, "ratio", "headrace first token, s", peer, "ratio"]]
    for row in comparison.rows:
        speeds = [f"{row.tokens_per_s:.2f}", f"{row.peer_tokens_per_s:.2f}", f"{row.speed_ratio:.2f}x"]
        table.append([row.workload, *speeds, f"{row.ttft_s:.3f}", f"{row.peer_ttft_s:.3f}", f"{row.ttft_ratio:.2f}x"])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(
        [
            f"{comparison.model} on {comparison.cpu}; medians over seeds {comparison.seeds}.",
            "A ratio above 1 means that headrace is faster.",
            "",
            *(f"| {' | '.join(map(str.rjust, cells, widths))} |" for cells in table),
            "",
            f"Warm start: {comparison.warm_start_s:.1f} s. Largest web worker: {comparison.web_worker_rss_mb:.0f} MB.",
        ]
    )


def as_json(comparison: Comparison) -> str:
    return json.dumps(comparison._asdict() | {"rows": [row._asdict() for row in comparison.rows]}, indent=2)


def cpu_name() -> str:
    named = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(load.WORKLOADS)} (default: all)")
    parser.add_argument("--peer", choices=servers.PEERS, default="llama.cpp")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", default=load.MODEL, help="a SmolLM2 checkpoint's hub name")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the first run (default: fresh)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in load.WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(load.WORKLOADS)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    # A workload named twice would be answered from the prefix cache.
    workloads = list(dict.fromkeys(args.workloads or load.WORKLOADS))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the running server is stopped
    try:
        comparison = compare(args.model, args.peer, workloads, list(range(args.seed, args.seed + args.runs)))
    except servers.ServerError as error:
        raise SystemExit(str(error)) from None
    print(as_json(comparison) if args.json else as_markdown(comparison))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Run pool32 over the shared transport and over Redis in turn, and print the ratio."""

import argparse
import json
import secrets
import statistics

import load
import servers
from compare import measure
from redis_setup import consumers, redis_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    speeds: dict[str, list[float]] = {"shared": [], "redis": []}
    with (
        servers.headrace(load.MODEL) as shared,
        redis_server("everysec") as (_, url),
        consumers(1, load.MODEL, url),
        servers.headrace(load.MODEL, ["--bridge", url]) as behind_redis,
    ):
        for seed in (secrets.randbelow(10**6) for _ in range(args.runs)):
            for name, server in (("shared", shared), ("redis", behind_redis)):
                speeds[name] += (run.tokens_per_s for run in measure(name, server.port, load.MODEL, ["pool32"], seed))
    ratio = statistics.median(speeds["redis"]) / statistics.median(speeds["shared"])
    print(json.dumps({"tokens_per_s": speeds, "ratio_of_medians": round(ratio, 3)}))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""A warm start, and the pause in a stream whose worker is killed, with and without the cache of packed weights."""

import argparse
import os
import signal
import statistics
import tempfile
import time
from typing import Any

from headrace import Headrace
from headrace.bridge.connect import open_transport
from headrace.bridge.settings import Settings
from headrace.engine.cache_folder import cache_folder

PROMPT = "The river ran through the old mill, and"
NUM_TOKENS = 24


def measure(settings: dict[str, Any], *, kills: bool = True) -> tuple[float, float]:
    """Seconds from no engine to the first token, and the longest gap in the stream after that."""
    with tempfile.TemporaryDirectory() as runtime_dir:
        began = time.monotonic()
        transport = open_transport(Settings.load(settings | {"bridge": "thread", "runtime_dir": runtime_dir}))
        with Headrace(transport=transport) as llm:
            stream = llm.stream(PROMPT, max_tokens=NUM_TOKENS, temperature=0, ignore_eos=True)
            next(stream)
            last = time.monotonic()
            start_s, pause_s = last - began, 0.0
            if kills:
                os.kill(transport.status()[0].workers[0].pid, signal.SIGKILL)
            for _ in stream:
                pause_s, last = max(pause_s, time.monotonic() - last), time.monotonic()
            if transport.status()[0].restarts != kills:
                raise SystemExit("the stream ended before the kill took effect")
            while not kills and (cache_folder() / "weights" / "draft").exists():
                time.sleep(0.1)
    return start_s, pause_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    cached = {"model": arguments.model, "quantization": arguments.quantization, "device": "cpu"}
    variants = {"checkpoint": cached | {"weight_cache_bytes": 0}, "cached weights": cached}
    measure(cached, kills=False)  # fills every cache
    runs = [[measure(settings) for settings in variants.values()] for _ in range(arguments.runs)]
    print(f"{arguments.model}, {arguments.quantization or 'unquantised'}: medians of {arguments.runs} alternating runs")
    for index, name in enumerate(variants):
        start_s, pause_s = (statistics.median(run[index][part] for run in runs) for part in (0, 1))
        print(f"{name:15} start to first token {start_s:.2f} s, pause after SIGKILL {pause_s:.2f} s")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""A warm start, and the pause in a stream whose worker is killed, with and without the cache of packed weights.

With --cold it times first starts instead, with empty caches, against a checkout of another release. The model is
downloaded beforehand, so the network plays no part.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from direct import describe
from huggingface_hub import constants

from headrace import Headrace
from headrace.bridge.connect import open_transport
from headrace.bridge.settings import Settings
from headrace.engine.cache_folder import cache_folder

PROMPT = "The river ran through the old mill, and"
NUM_TOKENS = 24
# It uses only public names, so that any release can run it. The monotonic clock is the same in every process.
FIRST_TOKEN = f"""
import sys, time
from headrace import Headrace
model, quantization, runtime_dir = sys.argv[1:]
settings = dict(model=model, quantization=quantization or None, runtime_dir=runtime_dir)
with Headrace(device="cpu", bridge="thread", **settings) as llm:
    next(llm.stream({PROMPT!r}, max_tokens=1, temperature=0))
    print(time.monotonic())
"""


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


def time_start(checkout: Path, model: str, quantization: str | None, caches: str) -> float:
    """Seconds from a new interpreter to the first token."""
    paths = {"PYTHONPATH": str(checkout / "src"), "XDG_CACHE_HOME": caches, "HF_HOME": constants.HF_HOME}
    command = [sys.executable, "-P", "-c", FIRST_TOKEN, model, quantization or "", caches]
    began = time.monotonic()
    result = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{checkout} did not start:\n{result.stderr}")
    return float(result.stdout) - began


def compare_first_starts(other: Path, model: str, quantization: str | None, runs: int) -> None:
    if not (other / "src" / "headrace").is_dir():  # or the installed package would run in its place
        raise SystemExit(f"{other} is not a checkout of headrace")
    describe(model)  # downloads it
    times: dict[Path, list[tuple[float, float]]] = {Path(__file__).resolve().parents[1]: [], other.resolve(): []}
    for _ in range(runs):
        for checkout, pairs in times.items():
            with tempfile.TemporaryDirectory() as caches:
                first_s = time_start(checkout, model, quantization, caches)
                pairs.append((first_s, time_start(checkout, model, quantization, caches)))
    print(f"{model}, {quantization or 'unquantised'}: medians of {runs} alternating runs, to the first token")
    firsts = []
    for checkout, pairs in times.items():
        first_s, second_s = (statistics.median(each) for each in zip(*pairs, strict=True))
        print(f"{checkout}: first start {first_s:.2f} s, second start {second_s:.2f} s")
        firsts.append(first_s)
    print(f"This checkout's first start takes {firsts[0] / firsts[-1]:.2f} times as long as the other's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cold", type=Path, metavar="CHECKOUT", help="compare first starts with this checkout's")
    arguments = parser.parse_args()
    if arguments.cold:
        compare_first_starts(arguments.cold, arguments.model, arguments.quantization, arguments.runs)
        return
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

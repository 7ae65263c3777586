#!/usr/bin/env python3
"""Run a small and a large batch through the HTTP API, and compare their times and the gateway's peak memory."""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

import openai
import servers
from redis_setup import consumers, redis_server
from streaming import model_or_tiny

POLL_S = 0.1
WARM_UP_LINES = 300


def run_batch(client: openai.OpenAI, num_lines: int) -> float:
    """Seconds from the upload's start to the download's end."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as source:
        for number in range(num_lines):
            body = {"model": "tiny", "prompt": f"line {number:06}: the river", "max_tokens": 1 + number % 2}
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(line), file=source)
        source.flush()
        began = time.monotonic()
        file = client.files.create(file=Path(source.name), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    while batch.status == "in_progress":
        time.sleep(POLL_S)
        batch = client.batches.retrieve(batch.id)
    output = client.files.content(batch.output_file_id).content if batch.output_file_id else b""
    elapsed_s = time.monotonic() - began
    if sorted(int(json.loads(line)["custom_id"]) for line in output.splitlines()) != list(range(num_lines)):
        raise SystemExit(f"not every line was answered exactly once: {batch}")
    return elapsed_s


def peak_worker_mib(server: servers.Server) -> float:
    (worker,) = server.process.children()
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())
    return round(int(kib) / 1024, 1)


def measure(model: str, url: str, num_lines: int) -> dict[str, float]:
    """With a gateway of its own, so that the peak is this batch's."""
    with (
        servers.headrace(model, ["--bridge", url]) as server,
        openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0) as client,
    ):
        run_batch(client, min(num_lines, WARM_UP_LINES))
        seconds = run_batch(client, num_lines)
        return {"lines": num_lines, "seconds": round(seconds, 2), "gateway_peak_mib": peak_worker_mib(server)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--lines", type=int, nargs=2, default=(5000, 50000), metavar=("SMALL", "LARGE"))
    args = parser.parse_args()
    with model_or_tiny(args.model) as model, redis_server("everysec") as (_, url), consumers(1, model, url):
        small, large = (measure(model, url, num_lines) for num_lines in args.lines)
    ratios = {
        "time_ratio": round(large["seconds"] / small["seconds"], 2),
        "memory_ratio": round(large["gateway_peak_mib"] / small["gateway_peak_mib"], 3),
    }
    print(json.dumps({"small": small, "large": large} | ratios))


if __name__ == "__main__":
    main()

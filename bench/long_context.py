#!/usr/bin/env python3
"""Peak memory beyond weights and KV, over all of a server's processes, for a long prompt and for a tenth of it."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import servers
from streaming import all_processes, stream
from usage import forget_peaks, peak_bytes, role_of

TARGET_RATIO = 1.2
NEW_TOKENS = 8
YARN_FACTOR = 4
HEAD_DIM = 16
SHAPE = {"num_hidden_layers": 1, "hidden_size": HEAD_DIM, "num_attention_heads": 1, "num_key_value_heads": 1}
KV_BYTES_PER_TOKEN = 2 * HEAD_DIM * 4  # float32 on the CPU, whose pool takes memory only as it fills
MIB = 1 << 20


def write_model(folder: str, context: int) -> None:
    script = (
        "import json, sys; from support.checkpoints import write_tiny_qwen2; "
        "write_tiny_qwen2(sys.argv[1], **json.loads(sys.argv[2]))"
    )
    config = json.dumps(SHAPE | {"max_position_embeddings": context})
    subprocess.run([sys.executable, "-c", script, folder, config], cwd=Path(__file__).parents[1] / "tests", check=True)


async def answer(port: int, num_tokens: int) -> None:
    """The prompt is text, of one token a word, so that tokenising is measured too."""
    async for _ in stream(port, " the" * (num_tokens - NEW_TOKENS), NEW_TOKENS, seed=0):
        pass


async def peaks_by_role(server: servers.Server, length: int) -> dict[str, int]:
    await answer(server.port, 2 * NEW_TOKENS)
    processes = await all_processes(server.process, server.port)
    forget_peaks(processes)  # or the peak of the start could hide the prompt's
    await answer(server.port, length)
    peaks = dict.fromkeys(("web", "engine", "worker"), 0)
    for process in processes:
        peaks[role_of(process)] += peak_bytes(process)
    return peaks


def measure(folder: str, length: int, overrides: object) -> int:
    """A fresh server whose context is just this long, so that what grows with `max_model_len` counts as well."""
    flags = ["--device", "cpu", "--max-model-len", str(length), "--config-overrides", json.dumps(overrides)]
    with servers.headrace(folder, flags) as server:
        began = time.monotonic()
        peaks = asyncio.run(peaks_by_role(server, length))
        elapsed_s = time.monotonic() - began
    peaks["worker"] -= length * KV_BYTES_PER_TOKEN + Path(folder, "model.safetensors").stat().st_size
    parts = ", ".join(f"{role} {size / MIB:.0f}" for role, size in peaks.items())
    print(f"{length} tokens in {elapsed_s:.1f} s: {sum(peaks.values()) / MIB:.0f} MiB beyond weights and KV ({parts})")
    return sum(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131_072, help="the long prompt with its answer")
    length = parser.parse_args().tokens
    stored_context = -(-length // YARN_FACTOR)
    yarn = {"type": "yarn", "factor": YARN_FACTOR, "original_max_position_embeddings": stored_context}
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, stored_context)
        short, long = (measure(folder, each, {"rope_scaling": yarn}) for each in (length // 10, length))
    print(f"ratio {long / short:.3f} (target: at most {TARGET_RATIO})")
    sys.exit(long / short > TARGET_RATIO)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Perplexity on prose from Python's language reference.

With --quantization, --kv-cache-dtype or --dtype, of the model under those settings against the same one under none.
With --gguf, of a GGUF file of the model against llama.cpp's on that file, by llama.cpp's method: the second half of
every 512 tokens is scored.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import servers
from tokenizers import Tokenizer

from headrace import Headrace
from headrace.bridge.settings import Settings
from headrace.bridge.thread import ThreadTransport
from headrace.engine.checkpoints.inspection import inspect_folder
from headrace.kernels.cpu.multipliers import EMULATION_VARIABLE

MOST_LOSS_BY_ROUNDING = 1.02
MOST_GAP_TO_PEER = 1.01
MODE_SETTINGS = ("quantization", "kv_cache_dtype", "dtype")
PASSAGE_CHARS = 4000
CHUNK_TOKENS = 512
TOPICS = (
    *("execmodel", "objects", "types", "customization", "comparisons"),
    *("calls", "assignment", "function", "try", "import"),
)


def passages() -> list[str]:
    """The start of each topic, without the hard line breaks and the indentation."""
    paragraphs = (topics[name].split("\n\n") for name in TOPICS)
    return ["\n\n".join(" ".join(each.split()) for each in some)[:PASSAGE_CHARS] for some in paragraphs]


@contextmanager
def engine(model: str, **mode: str) -> Iterator[Headrace]:
    with tempfile.TemporaryDirectory() as runtime_dir:
        transport = ThreadTransport(Settings.load({"model": model, "runtime_dir": runtime_dir, **mode}))
        with closing(transport), Headrace(transport=transport) as llm:
            llm.generate("Wait for the worker", max_tokens=1)
            if "dtype" in mode and (status := transport.status()[0]).workers[0].dtype != mode["dtype"]:
                sys.exit(f"{' '.join(status.warnings)} See --emulate.")
            yield llm


def score(llm: Headrace, prompt: str | list[int]) -> list[float]:
    """Of every token but the first."""
    answer = llm.generate(prompt, max_tokens=0, echo=True, logprobs=True)
    return [each.logprob for each in answer.logprobs if each.logprob is not None]


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-sum(logprobs) / len(logprobs))


def against_exact(model: str, mode: dict[str, str], texts: list[str]) -> bool:
    def scores(settings: dict[str, str]) -> list[float]:
        with engine(model, **settings) as llm:
            return [logprob for text in texts for logprob in score(llm, text)]

    rounded, plain = scores(mode), scores({})
    before, after = perplexity(plain), perplexity(rounded)
    moved = sum(abs(one - other) for one, other in zip(plain, rounded, strict=True)) / len(plain)
    named = ", ".join(f"{name}={value}" for name, value in mode.items())
    print(f"{len(plain)} tokens: perplexity {before:.3f} exact, {after:.3f} with {named}")
    print(f"a token's log-probability moves by {moved:.4f} on average")
    print(f"ratio {after / before:.5f} (target for 8 bits or more: at most {MOST_LOSS_BY_ROUNDING})")
    return mode.get("quantization") == "int4" or after / before <= MOST_LOSS_BY_ROUNDING


def against_llama_cpp(model: str, kind: str, text: str) -> bool:
    """For a model whose tokenizer adds no BOS, which llama.cpp would put at the start of every chunk."""
    file = Path(servers.gguf_file(model, kind))
    token_ids = Tokenizer.from_str(inspect_folder(file).tokenizer.definition).encode(text).ids
    with engine(str(file)) as llm:
        starts = range(0, len(token_ids) - CHUNK_TOKENS + 1, CHUNK_TOKENS)
        chunks = [score(llm, token_ids[start : start + CHUNK_TOKENS])[CHUNK_TOKENS // 2 :] for start in starts]
    ours = perplexity([logprob for chunk in chunks for logprob in chunk])
    command = [str(file.parent / "build/bin/llama-perplexity"), "-m", str(file), "-c", str(CHUNK_TOKENS), "--no-escape"]
    output = subprocess.check_output([*command, "-p", text], stderr=subprocess.STDOUT, text=True)
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[-1])
    print(f"{sum(map(len, chunks))} tokens of {file.name}: perplexity {ours:.3f}, and {theirs:.3f} in llama.cpp")
    print(f"ratio {ours / theirs:.4f} (target: at most {MOST_GAP_TO_PEER})")
    return ours / theirs <= MOST_GAP_TO_PEER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=len(TOPICS), choices=range(1, len(TOPICS) + 1))
    parser.add_argument("--quantization", choices=["int8", "w8a8", "int4"], help="int8 if nothing else is asked for")
    parser.add_argument("--kv-cache-dtype", choices=["float16", "bfloat16"])
    parser.add_argument("--dtype", choices=["bfloat16"])
    parser.add_argument("--emulate", choices=["amx", "avx512"], help="for --dtype, on a CPU without these instructions")
    parser.add_argument("--gguf", metavar="KIND", help="such as Q4_K_M")
    arguments = parser.parse_args()
    mode = {name: value for name in MODE_SETTINGS if (value := getattr(arguments, name))}
    if mode and arguments.gguf:
        parser.error("--gguf scores a file as it is")
    if arguments.emulate:
        if not arguments.dtype:
            parser.error("--emulate needs --dtype")
        os.environ[EMULATION_VARIABLE] = arguments.emulate
    texts = passages()[: arguments.passages]
    if arguments.gguf:
        sys.exit(not against_llama_cpp(arguments.model, arguments.gguf, "\n\n".join(texts)))
    sys.exit(not against_exact(arguments.model, mode or {"quantization": "int8"}, texts))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Perplexity on prose from Python's language reference.

With --quantization, of the model rounded at load against the same one unquantised. With --gguf, of a GGUF file of the
model against llama.cpp's on that file, by llama.cpp's method: the second half of every 512 tokens is scored.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import servers
from tokenizers import Tokenizer

from headrace import Headrace
from headrace.engine.checkpoints.inspection import inspect_folder

MOST_LOSS_BY_ROUNDING = 1.02
MOST_GAP_TO_PEER = 1.01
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
def engine(model: str, quantization: str | None = None) -> Iterator[Headrace]:
    with (
        tempfile.TemporaryDirectory() as runtime_dir,
        Headrace(model=model, quantization=quantization, bridge="thread", runtime_dir=runtime_dir) as llm,
    ):
        yield llm


def score(llm: Headrace, prompt: str | list[int]) -> list[float]:
    """Of every token but the first."""
    answer = llm.generate(prompt, max_tokens=0, echo=True, logprobs=True)
    return [each.logprob for each in answer.logprobs if each.logprob is not None]


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-sum(logprobs) / len(logprobs))


def against_unquantised(model: str, quantization: str, texts: list[str]) -> bool:
    def scores(kind: str | None) -> list[float]:
        with engine(model, kind) as llm:
            return [logprob for text in texts for logprob in score(llm, text)]

    plain, rounded = scores(None), scores(quantization)
    before, after = perplexity(plain), perplexity(rounded)
    moved = sum(abs(one - other) for one, other in zip(plain, rounded, strict=True)) / len(plain)
    print(f"{len(plain)} tokens: perplexity {before:.3f} unquantised, {after:.3f} in {quantization}")
    print(f"a token's log-probability moves by {moved:.4f} on average")
    print(f"ratio {after / before:.4f} (target for 8 bits: at most {MOST_LOSS_BY_ROUNDING})")
    return quantization == "int4" or after / before <= MOST_LOSS_BY_ROUNDING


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
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--quantization", default="int8", choices=["int8", "w8a8", "int4"])
    what.add_argument("--gguf", metavar="KIND", help="such as Q4_K_M")
    arguments = parser.parse_args()
    texts = passages()[: arguments.passages]
    if arguments.gguf:
        sys.exit(not against_llama_cpp(arguments.model, arguments.gguf, "\n\n".join(texts)))
    sys.exit(not against_unquantised(arguments.model, arguments.quantization, texts))


if __name__ == "__main__":
    main()

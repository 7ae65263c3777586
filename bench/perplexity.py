#!/usr/bin/env python3
"""Perplexity with quantization="int8" against the same model unquantised, on prose from Python's language reference."""

import argparse
import math
import sys
import tempfile
from pydoc_data.topics import topics

from headrace import Headrace

TARGET_RATIO = 1.02
PASSAGE_CHARS = 4000
TOPICS = (
    *("execmodel", "objects", "types", "customization", "comparisons"),
    *("calls", "assignment", "function", "try", "import"),
)


def passages() -> list[str]:
    """The start of each topic, without the hard line breaks and the indentation."""
    paragraphs = (topics[name].split("\n\n") for name in TOPICS)
    return ["\n\n".join(" ".join(each.split()) for each in some)[:PASSAGE_CHARS] for some in paragraphs]


def score(model: str, quantization: str | None, texts: list[str]) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as runtime_dir,
        Headrace(model=model, quantization=quantization, bridge="thread", runtime_dir=runtime_dir) as llm,
    ):
        answers = [llm.generate(text, max_tokens=0, echo=True, logprobs=True) for text in texts]
    return [each.logprob for answer in answers for each in answer.logprobs if each.logprob is not None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=len(TOPICS), choices=range(1, len(TOPICS) + 1))
    arguments = parser.parse_args()
    plain, int8 = (score(arguments.model, kind, passages()[: arguments.passages]) for kind in (None, "int8"))
    before, after = (math.exp(-sum(logprobs) / len(logprobs)) for logprobs in (plain, int8))
    moved = sum(abs(one - other) for one, other in zip(plain, int8, strict=True)) / len(plain)
    print(f"{len(plain)} tokens: perplexity {before:.3f} unquantised, {after:.3f} in int8")
    print(f"a token's log-probability moves by {moved:.4f} on average")
    print(f"ratio {after / before:.4f} (target: at most {TARGET_RATIO})")
    sys.exit(after / before > TARGET_RATIO)


if __name__ == "__main__":
    main()

"""The checks of sampling and scoring.

Rounding may move a draw that falls near the edge of a token's share. So five tokens hold all the probability,
and each case draws well inside a share, at a point where ignoring its setting would give another token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.interface import MAX_TOP, Count, Kernels, SamplingBatch, Scores
from headrace.kernels.selftest.shapes import Shapes
from headrace.kernels.selftest.trial import USUAL_STRIDE, Disagreement, Trial

SHARES = (0.10, 0.30, 0.05, 0.20, 0.35)  # in the order of the tokens' ids
BEST = len(SHARES) - 1
NARROW_VOCABULARY = 4096
UNWRITTEN = -2
LOGPROB_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Case:
    """One row. Each int or float is its value in the field of `SamplingBatch` with that name."""

    name: str
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    history: tuple[int, ...] = ()  # indices into SHARES; the first is the prompt
    has_mask: int = 0  # the mask forbids the best token
    biases: tuple[float, ...] = ()  # in the order of SHARES
    num_top: int = -1
    targets: int = -1


CASES = (
    Case("a greedy choice"),
    Case("a plain draw", temperature=1, uniform=0.425),
    Case("a temperature", temperature=0.5, uniform=0.6),
    Case("top_k", temperature=1, top_k=2, uniform=0.05),
    Case("top_p", temperature=1, top_p=0.8, uniform=0.425),
    Case("min_p", temperature=1, min_p=0.7, uniform=0.55),
    Case("a repetition penalty", repetition_penalty=2, history=(BEST,)),
    Case("a presence penalty", presence_penalty=1, history=(1, BEST)),
    Case("a frequency penalty", frequency_penalty=0.1, history=(1, BEST, BEST)),
    Case("a mask", has_mask=1, num_top=0),
    Case("a bias", biases=(0, -1, 0, 1), num_top=1),
    Case("a bias and a penalty", biases=(0, 0, 0, 0, 2.2), repetition_penalty=2, history=(BEST,)),
    Case("a NaN"),
)


def check_sample(trial: Trial, shapes: Shapes) -> None:
    vocabulary, ids = _vocabulary(trial, shapes)

    def run(kernels: Kernels[Any, Any], cases: Sequence[Case], logits: Tensor) -> Tensor:
        out = trial.ints([UNWRITTEN] * (len(cases) + 1))
        kept = trial.blank(len(logits), vocabulary, torch.float32)
        kernels.sample(_batch(trial, cases, ids), trial.buffer_of(logits), out, kept)
        for row, case in enumerate(cases):
            if case.num_top >= 0 and not torch.equal(kept[row], logits[row]):
                raise Disagreement(f"it did not keep the logits for {case.name}")
        if int(out[-1]) != UNWRITTEN:
            raise Disagreement("it wrote past the live rows")
        return out[:-1]

    logits = trial.noise(len(CASES), vocabulary, dtype=torch.float32) - 30
    logits[:, ids] = torch.tensor(SHARES, device=logits.device).log() + 4
    logits[-1, vocabulary // 3] = math.nan
    ours, theirs = (run(kernels, CASES, logits).tolist() for kernels in (trial.kernels, trial.reference))
    for case, our_token, their_token in zip(CASES, ours, theirs, strict=True):
        if our_token != their_token:
            raise Disagreement(f"it chose token {our_token}, not {their_token}, for {case.name}")

    # Among nearly equal logits the shares are narrow, and a changed sum is likeliest to change the token.
    draws = [replace(Case("a flat draw", temperature=1, uniform=0.7), top_p=top_p) for top_p in (0.9, 1.0)]
    flat = trial.noise(len(draws), vocabulary, dtype=torch.float32) / 4
    alone = [run(trial.kernels, [draw], flat[row : row + 1]) for row, draw in enumerate(draws)]
    trial.expect_same(torch.cat(alone), run(trial.kernels, draws, flat), "a draw among nearly equal logits")


def check_score(trial: Trial, shapes: Shapes) -> None:
    vocabulary, ids = _vocabulary(trial, shapes)
    most = min(MAX_TOP, vocabulary)
    cases = [
        Case("a chosen token", num_top=most),
        Case("a target", num_top=0, targets=ids[BEST]),
        Case("a tie", num_top=len(ids) - 1),
        Case("a row that asks for nothing"),
        Case("a NaN", num_top=1),
    ]
    logits = 3 * trial.noise(len(cases), vocabulary, dtype=torch.float32)
    logits[2, ids] = 20.0
    logits[-1, vocabulary // 3] = math.nan

    def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=logits.device)

    def run(kernels: Kernels[Any, Any], first: int, end: int) -> tuple[Tensor, Tensor]:
        """The tokens and their log-probabilities, each with a spare row."""
        tokens, out = trial.ints([ids[1]] * (end - first + 1)), Scores.allocate(end - first + 1, zeros)
        kernels.score(_batch(trial, cases[first:end], ids), trial.buffer_of(logits[first:end]), tokens, out)
        return torch.cat([tokens[:, None], out.top_ids], 1), torch.cat([out.logprobs[:, None], out.top_logprobs], 1)

    our_ids, ours = run(trial.kernels, 0, len(cases))
    their_ids, theirs = run(trial.reference, 0, len(cases))
    for row, name in enumerate([*(case.name for case in cases), "a row that is not live"]):
        if not torch.equal(our_ids[row], their_ids[row]):
            raise Disagreement(f"it scored the wrong tokens for {name}")
        error = float((ours[row] - theirs[row]).abs().max()) / LOGPROB_TOLERANCE
        if not error <= 1:
            raise Disagreement(f"it is off by {error:.3g} times the tolerance for {name}")
        trial.error = max(trial.error, error)
    trial.expect_same(run(trial.kernels, 1, 2)[1][0], ours[1], "a target's log-probability")


def _vocabulary(trial: Trial, shapes: Shapes) -> tuple[int, list[int]]:
    """Its size, and a token for each share, from its first to its last."""
    vocabulary = max(shapes.vocab_size, len(SHARES))
    if not trial.is_full_size:
        vocabulary = min(vocabulary, NARROW_VOCABULARY + vocabulary % NARROW_VOCABULARY)
    return vocabulary, [index * (vocabulary - 1) // BEST for index in range(len(SHARES))]


def _batch(trial: Trial, cases: Sequence[Case], ids: list[int]) -> SamplingBatch:
    """The last of `ids` is the last of the vocabulary."""
    dtypes: dict[Any, torch.dtype] = {float: torch.float32, int: torch.int32}

    def column(name: str, dtype: torch.dtype) -> Tensor:
        return torch.tensor([getattr(case, name) for case in cases], dtype=dtype, device=trial.kernels.device)

    histories = [(*case.history, *[0] * (USUAL_STRIDE - len(case.history))) for case in cases]
    biases = [(*case.biases, *[0] * (USUAL_STRIDE - len(case.biases))) for case in cases]
    masks = torch.full((len(cases), ids[BEST] // 32 + 1), -1, dtype=torch.int32, device=trial.kernels.device)
    masks[:, -1] = (1 << ids[BEST] % 32) - 1
    return SamplingBatch(
        rows=Count(len(cases)),
        **{field.name: column(field.name, dtypes[field.type]) for field in fields(Case) if field.type in dtypes},
        history=trial.ints([[ids[index] for index in history] for history in histories]),
        history_lens=trial.ints([len(case.history) for case in cases]),
        prompt_lens=trial.ints([min(1, len(case.history)) for case in cases]),
        masks=masks,
        bias_ids=trial.ints([[*ids, *[0] * (USUAL_STRIDE - len(ids))]] * len(cases)),
        biases=torch.tensor(biases, dtype=torch.float32, device=trial.kernels.device),
        bias_lens=trial.ints([len(case.biases) for case in cases]),
    )

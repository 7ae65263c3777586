"""Log-probabilities on the device, one program a row, so that a row's company cannot matter.

Each lane holds the best of its own column of the row. When that one is listed, only that column is read again.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.loops import steps
from headrace.kernels.interface import MAX_TOP, SamplingBatch, Scores

_LANES = 4096
_LEAST_WIDTH = 1024


@triton.jit
def _best_of_lanes(
    row: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's largest logit, and the first token that has it. A lane without a token has VOCABULARY."""
    bests = tl.full((LANES,), -math.inf, tl.float32)
    best_ids = tl.minimum(tl.arange(0, LANES), VOCABULARY)
    nans = tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        x = tl.load(row + ids, ids < VOCABULARY, other=-math.inf)
        bests, best_ids = tl.where(x > bests, x, bests), tl.where(x > bests, ids, best_ids)
        nans = tl.where(x != x, 1, nans)
    return bests, best_ids, tl.max(nans, 0)


@triton.jit
def _log_total(row: tl.tensor, largest: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((LANES,), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        sums += tl.exp(tl.load(row + ids, ids < VOCABULARY, other=-math.inf) - largest)
    return tl.log(tl.sum(sums, 0))


@triton.jit
def _first_best(logits: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(logits, 0)
    return best, tl.min(tl.where(logits == best, ids, VOCABULARY), 0)


@triton.jit
def _next_in_lane(
    row: tl.tensor,
    logit: tl.tensor,
    token: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    ids = token % LANES + LANES * tl.arange(0, DEPTH)
    x = tl.load(row + ids, ids < VOCABULARY, other=-math.inf)
    later = (ids < VOCABULARY) & ((x < logit) | ((x == logit) & (ids > token)))
    best, first = _first_best(tl.where(later, x, -math.inf), tl.where(later, ids, VOCABULARY), VOCABULARY)
    return best, first


@triton.jit
def score_rows(
    logits: tl.tensor,
    num_top: tl.tensor,
    targets: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    """DEPTH is a power of two that holds a lane's column."""
    index = tl.program_id(0).to(tl.int64)
    count = tl.load(num_top + index)
    if count >= 0:
        row, target = logits + index * VOCABULARY, tl.load(targets + index)
        token = tl.where(target >= 0, target, tl.load(tokens + index))
        bests, best_ids, has_nan = _best_of_lanes(row, VOCABULARY, LANES)
        largest = tl.max(bests, 0)
        is_defined = (has_nan == 0) & (tl.abs(largest) < math.inf) & (token >= 0) & (token < VOCABULARY)
        tl.debug_barrier()  # every thread has read the token
        tl.store(tokens + index, tl.where(is_defined, token, -1))
        if is_defined:
            log_total = _log_total(row, largest, VOCABULARY, LANES)
            tl.store(logprobs + index, tl.load(row + token) - largest - log_total)
            for place in steps(0, count, 1):
                logit, listed = _first_best(bests, best_ids, VOCABULARY)
                tl.store(top_ids + index * TOP + place, listed)
                tl.store(top_logprobs + index * TOP + place, logit - largest - log_total)
                next_logit, next_id = _next_in_lane(row, logit, listed, VOCABULARY, LANES, DEPTH)
                bests = tl.where(best_ids == listed, next_logit, bests)
                best_ids = tl.where(best_ids == listed, next_id, best_ids)


def score(sampling: SamplingBatch, logits: Tensor, tokens: Tensor, out: Scores) -> None:
    rows, vocabulary = sampling.rows.value, logits.shape[1]
    if rows == 0:
        return
    lanes = min(_LANES, max(_LEAST_WIDTH, triton.next_power_of_2(vocabulary)))
    score_rows[(rows,)](
        logits,
        sampling.num_top,
        sampling.targets,
        tokens,
        out.logprobs,
        out.top_ids,
        out.top_logprobs,
        VOCABULARY=vocabulary,
        LANES=lanes,
        DEPTH=triton.next_power_of_2(triton.cdiv(vocabulary, lanes)),
        TOP=MAX_TOP,
        num_warps=16,
    )

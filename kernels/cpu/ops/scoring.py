"""Log-probabilities from rows of logits, one task a row."""

import math
from typing import NamedTuple

from headrace.kernels.cpu.codegen.jit import inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs
from headrace.kernels.cpu.codegen.vector import LOG2_E, any_between, exp2, lane_sum, load_up_to
from headrace.kernels.cpu.ops.sampling import largest_logit
from headrace.kernels.cpu.target import LANES
from headrace.kernels.interface import MAX_TOP


class ScoreOp(NamedTuple):
    rows: Longs
    num_top: Ints
    targets: Ints
    logits: Floats
    tokens: Ints
    logprobs: Floats
    top_ids: Ints
    top_logprobs: Floats
    vocabulary: int


@inline
def _find_top(logits: Floats, size: int, count: int, ids: Ints) -> None:
    """An insertion sort, which few tokens enter once `ids` is full."""
    found, least = 0, -math.inf
    for start in range(0, size, LANES):
        if not any_between(load_up_to(logits + start, size - start, -math.inf), least, math.inf):
            continue
        for token in range(start, min(start + LANES, size)):
            if found < count or logits[token] > least:
                found = min(found + 1, count)
                place = found - 1
                while place > 0 and logits[ids[place - 1]] < logits[token]:
                    ids[place] = ids[place - 1]
                    place -= 1
                ids[place] = token
                if found == count:
                    least = logits[ids[count - 1]]


@native
def run_score(op: ScoreOp, row: int, scratch: Floats) -> None:
    count, size, logits = op.num_top[row], op.vocabulary, op.logits + row * op.vocabulary
    if count < 0:
        return
    token = op.targets[row] if op.targets[row] >= 0 else op.tokens[row]
    largest = largest_logit(logits, size)
    if not (0 <= token < size and math.isfinite(largest)):
        op.tokens[row] = -1
        return
    total = 0.0
    for i in range(0, size, LANES):
        total += lane_sum(exp2((load_up_to(logits + i, size - i, -math.inf) - largest) * LOG2_E))
    log_total = math.log(total)
    op.tokens[row] = token
    op.logprobs[row] = logits[token] - largest - log_total
    if count:
        ids = op.top_ids + row * MAX_TOP
        _find_top(logits, size, count, ids)
        for place in range(count):
            op.top_logprobs[row * MAX_TOP + place] = logits[ids[place]] - largest - log_total

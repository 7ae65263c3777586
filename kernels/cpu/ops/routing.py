"""Choosing each token's experts from its router's logits."""

import math
from typing import NamedTuple

from headrace.kernels.cpu.codegen.jit import inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs, is_set
from headrace.kernels.cpu.codegen.vector import (
    LOG2_E,
    broadcast,
    exp2,
    lane_max,
    lane_sum,
    load_up_to,
    maximum,
    sigmoid,
    store_up_to,
)
from headrace.kernels.cpu.ops.rowwise import task_rows
from headrace.kernels.cpu.target import LANES


class Route(NamedTuple):
    rows: Longs
    logits: Floats
    gains: Floats
    bias: Floats
    experts: Ints
    shares: Floats
    num_experts: int
    per_token: int
    is_softmax: int
    normalises: int
    num_groups: int
    top_groups: int


def scratch_bytes(num_experts: int) -> int:
    """For each expert a score and a rank, and for each group a rank."""
    return 4 * 3 * num_experts


@inline
def _score(op: Route, logits: Floats, scores: Floats) -> float:
    """Write the scores, and return what they have yet to be divided by."""
    peaks, total = broadcast(-math.inf), broadcast(0.0)
    for i in range(0, op.num_experts, LANES):
        peaks = maximum(load_up_to(logits + i, op.num_experts - i, -math.inf), peaks)
    peak = lane_max(peaks)
    for i in range(0, op.num_experts, LANES):
        values = load_up_to(logits + i, op.num_experts - i, -math.inf)
        values = exp2((values - peak) * LOG2_E) if op.is_softmax else sigmoid(values)
        store_up_to(scores + i, op.num_experts - i, values)
        total += values
    return lane_sum(total) if op.is_softmax else 1.0


@inline
def _rank(value: float) -> float:
    """NaN comes first, so that it reaches the output, and is left free to mark what has been taken."""
    return math.inf if math.isnan(value) else value


@native
def _take_best(ranks: Floats, count: int) -> int:
    """The first of the largest that are not yet taken, of which there must be one."""
    best = 0
    while math.isnan(ranks[best]):
        best += 1
    highest = ranks[best]
    for index in range(best + 1, count):
        if ranks[index] > highest:
            best, highest = index, ranks[index]
    ranks[best] = math.nan
    return best


@inline
def _drop_groups(op: Route, ranks: Floats, group_ranks: Floats) -> None:
    size = op.num_experts // op.num_groups
    for group in range(op.num_groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        group_ranks[group] = _rank(best + second)
    for _ in range(op.top_groups):
        _take_best(group_ranks, op.num_groups)
    for group in range(op.num_groups):
        if not math.isnan(group_ranks[group]):
            for expert in range(group * size, (group + 1) * size):
                ranks[expert] = -math.inf


@native
def run_route(op: Route, task: int, scores: Floats) -> None:
    ranks = scores + op.num_experts
    for row in task_rows(op.rows, task):
        logits = op.logits + row * op.num_experts
        divisor = _score(op, logits, scores)
        for expert in range(op.num_experts):
            value = logits[expert] if op.is_softmax else scores[expert]
            ranks[expert] = _rank(value + op.bias[expert] if is_set(op.bias) else value)
        if op.top_groups < op.num_groups:
            _drop_groups(op, ranks, ranks + op.num_experts)
        experts, shares, total = op.experts + row * op.per_token, op.shares + row * op.per_token, 1e-20
        for place in range(op.per_token):
            experts[place] = _take_best(ranks, op.num_experts)
            shares[place] = scores[experts[place]] / divisor
            total += shares[place]
        for place in range(op.per_token):
            shares[place] = shares[place] / (total if op.normalises else 1.0) * op.gains[experts[place]]

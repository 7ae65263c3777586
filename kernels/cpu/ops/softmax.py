"""The running softmax of one query row, which takes in a span of scores at a time."""

import math

from numpy import float32

from headrace.kernels.cpu.codegen.jit import ceil_div, inline
from headrace.kernels.cpu.codegen.pointers import Floats
from headrace.kernels.cpu.codegen.vector import (
    LOG2_E,
    broadcast,
    exp2,
    fma,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    load_up_to,
    maximum,
    sigmoid,
    store,
    store_up_to,
)
from headrace.kernels.cpu.target import LANES, PANEL

# A row's running state: the largest score so far (in every lane), the sum of the weights (by lane), and
# the weighted sum of the values.
_PEAK, _TOTAL, MIX = 0, LANES, 2 * LANES


@inline
def state_floats(head_dim: int) -> int:
    return MIX + ceil_div(head_dim, 2 * PANEL) * 2 * PANEL


@inline
def _hide(scores: Floats, start: int, end: int, seen_start: int, seen_end: int) -> None:
    """Of the vectors from start to end, set what lies outside the seen range to minus infinity."""
    for i in range(start, min(seen_start, end), LANES):
        store(scores + i, keep_lanes(load(scores + i), -1 << min(seen_start - i, LANES), -math.inf))
    for i in range(max(seen_end // LANES * LANES, start), end, LANES):
        store(scores + i, keep_lanes(load(scores + i), (1 << max(seen_end - i, 0)) - 1, -math.inf))


@inline
def raise_peak(
    scores: Floats, start: int, end: int, position: int, window: int, soft_cap: float, state: Floats, head_dim: int
) -> None:
    """Cap and mask the scores of the row at `position`, and rescale its state if they exceed its peak."""
    if soft_cap:
        for i in range(start, end, LANES):
            tanh = fma(sigmoid(load(scores + i)), 2.0, -1.0)
            store(scores + i, tanh * (soft_cap * LOG2_E))
    _hide(scores, start, end, position + 1 - window, position + 1)
    left = right = load(state + _PEAK)
    for i in range(start, end, PANEL):
        left, right = maximum(load(scores + i), left), maximum(load(scores + i + LANES), right)
    highest = lane_max(maximum(left, right))
    if highest > state[_PEAK]:
        peak = broadcast(highest)
        shrink = exp2(load(state + _PEAK) - peak)
        store(state + _PEAK, peak)
        for i in range(_TOTAL, state_floats(head_dim), LANES):
            store(state + i, load(state + i) * shrink)


@inline
def weigh(scores: Floats, start: int, end: int, state: Floats) -> None:
    """After `raise_peak`, turn the scores into weights."""
    peak, total = load(state + _PEAK), load(state + _TOTAL)
    for i in range(start, end, PANEL):
        left, right = exp2(load(scores + i) - peak), exp2(load(scores + i + LANES) - peak)
        store(scores + i, left)
        store(scores + i + LANES, right)
        total += left + right
    store(state + _TOTAL, total)


@inline
def begin_row(query: Floats, head_dim: int, scale: float, soft_cap: float, scaled: Floats, state: Floats) -> None:
    """Scale the query so that a score is the exponent of 2, or under a soft cap the sigmoid's argument."""
    factor = float32(scale * (2 / soft_cap if soft_cap else LOG2_E))
    for i in range(0, head_dim, LANES):
        store(scaled + i, load_up_to(query + i, head_dim - i, 0.0) * factor)
    store(state + _PEAK, broadcast(-1e38))  # finite, so that a span with nothing to see gives zeros and not NaN
    for i in range(_TOTAL, state_floats(head_dim), LANES):
        store(state + i, broadcast(0.0))


@inline
def begin_with_sink(state: Floats, sink: float) -> None:
    """A sink is a score with no value, so a row that has seen only that has it as its peak, and a total of 1."""
    store(state + _PEAK, maximum(load(state + _PEAK), sink * LOG2_E))
    state[_TOTAL] = 1.0


@inline
def finish_row(state: Floats, head_dim: int, out: Floats) -> None:
    scale = 1.0 / broadcast(lane_sum(load(state + _TOTAL)))
    for i in range(0, head_dim, LANES):
        # Adding zero turns -0 into 0, as a neighbour's hidden positions would have.
        store_up_to(out + i, head_dim - i, fma(load(state + MIX + i), scale, 0.0))

"""What a tile of query rows does with one span of cached positions: score it, weigh it, and mix in its values."""

import math
from typing import NamedTuple

from numpy import float32

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.formats import widen_float32
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs
from headrace.kernels.cpu.codegen.tile import PAGE_WORDS, define_tile
from headrace.kernels.cpu.codegen.vector import (
    LOG2_E,
    broadcast,
    exp2,
    fma,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    sigmoid,
    store,
    store_up_to,
)
from headrace.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from headrace.kernels.interface import BLOCK_SIZE

SPAN = 256  # positions; their keys and values stay in L2 while a task's tiles pass over them
SCORES_STRIDE = SPAN + 16  # keeps the rows in different cache sets
SPAN_BLOCKS = SPAN // BLOCK_SIZE
_WIDE_ROWS = TILE_ROWS // 2  # so few take two panels at once, for enough independent sums to hide an FMA's latency

# Scoring prefetches the span's values, and mixing the keys that come next, so memory is never idle.
_keys_tile, _wide_keys_tile = (
    define_tile(rows, lambda builder, step: [emit.load(builder, step)], prefetches_near=False)
    for rows in (TILE_ROWS, _WIDE_ROWS)
)
_values_tile = define_tile(TILE_ROWS, widen_float32, prefetches_near=False)


class Context(NamedTuple):
    """One sequence's blocks of one KV head."""

    cache: Floats
    table: Ints
    block_stride: int
    head_dim: int


class Scratch(NamedTuple):
    scores: Floats  # [TILE_ROWS, SCORES_STRIDE]
    pages: Longs
    states: Floats
    queries: Floats  # [head_dim, rows]
    rows: int


# A row's running state: the largest score so far (in every lane), the sum of the weights (by lane), and
# the weighted sum of the values.
_PEAK, _TOTAL, _MIX = 0, LANES, 2 * LANES
PAGES = TILE_ROWS * SCORES_STRIDE
STATES = PAGES + 2 * PAGE_WORDS * SPAN_BLOCKS


@inline
def state_floats(head_dim: int) -> int:
    return _MIX + ceil_div(head_dim, 2 * PANEL) * 2 * PANEL


@inline
def _keys(context: Context, position: int) -> Floats:
    block: int = context.table[position // BLOCK_SIZE]
    return context.cache + block * context.block_stride


@inline
def _tile_width(rows: int) -> int:
    return 2 * PANEL if rows <= _WIDE_ROWS else PANEL


@inline
def _key_vector(context: Context, position: int, start: int, end: int) -> Floats:
    """Where the keys of LANES positions begin. Outside start to end, those of some block that exists."""
    return _keys(context, max(start, min(position, end - 1))) + position % BLOCK_SIZE


@native
def score(context: Context, scratch: Scratch, row: int, rows: int, start: int, end: int, scores: Floats) -> None:
    """scores[row, position] for the whole panels that cover start to end. Past those two they may be anything."""
    shape, x, apart = (
        (0, rows, context.head_dim),
        (scratch.queries + row, 1, scratch.rows),
        BLOCK_SIZE * context.head_dim,
    )
    step = _tile_width(rows)
    for position in range(start // step * step, end, step):
        a, b = _key_vector(context, position, start, end), _key_vector(context, position + LANES, start, end)
        c, d = (
            _key_vector(context, position + PANEL, start, end),
            _key_vector(context, position + 3 * LANES, start, end),
        )
        ahead = (BLOCK_SIZE, a + apart, b + apart, c + apart, d + apart)
        sums = (scores + position, SCORES_STRIDE, False)
        if rows <= _WIDE_ROWS:
            _wide_keys_tile(shape, x, (BLOCK_SIZE, a, b, c, d), ahead, sums)
        else:
            _keys_tile(shape, x, (BLOCK_SIZE, a, b), ahead, sums)


@native
def mix(
    context: Context,
    scratch: Scratch,
    row: int,
    rows: int,
    start: int,
    end: int,
    weights: Floats,
    following: Ints,
    last: int,
) -> None:
    """Add weights[row, position] * values[position], from start to end exactly: a slot past it may hold NaN.

    Meanwhile prefetch the keys of the blocks following[0] to following[last].
    """
    head_dim, state_size, count = context.head_dim, state_floats(context.head_dim), 0
    for block in range(start // BLOCK_SIZE, ceil_div(end, BLOCK_SIZE)):
        page, skipped = scratch.pages + count * PAGE_WORDS, max(start - block * BLOCK_SIZE, 0)
        page[0] = min(end - block * BLOCK_SIZE, BLOCK_SIZE) - skipped
        page[1] = context.table[block] * context.block_stride + (BLOCK_SIZE + skipped) * head_dim
        page[2] = following[min(count, last)] * context.block_stride
        count += 1
    for column in range(0, head_dim, _tile_width(rows)):
        columns = (head_dim, context.cache + column, context.cache + column + PANEL)
        sums = (scratch.states + row * state_size + _MIX + column, state_size, True)
        _values_tile((0, rows, count, scratch.pages), (weights + start, SCORES_STRIDE, 1), columns, columns, sums)


@inline
def _hide(scores: Floats, start: int, end: int, seen_start: int, seen_end: int) -> None:
    """Of the vectors from start to end, set what lies outside the seen range to minus infinity."""
    for i in range(start, min(seen_start, end), LANES):
        store(scores + i, keep_lanes(load(scores + i), -1 << min(seen_start - i, LANES), -math.inf))
    for i in range(max(seen_end // LANES * LANES, start), end, LANES):
        store(scores + i, keep_lanes(load(scores + i), (1 << max(seen_end - i, 0)) - 1, -math.inf))


@native
def weigh(
    scores: Floats, start: int, end: int, position: int, window: int, soft_cap: float, state: Floats, head_dim: int
) -> None:
    """Turn the scores of the row at `position` into weights, and rescale its state if they raise its peak."""
    if soft_cap:
        for i in range(start, end, LANES):
            tanh = fma(sigmoid(load(scores + i)), 2.0, -1.0)
            store(scores + i, tanh * (soft_cap * LOG2_E))
    _hide(scores, start, end, position + 1 - window, position + 1)
    left = right = load(state + _PEAK)
    for i in range(start, end, PANEL):
        left, right = maximum(load(scores + i), left), maximum(load(scores + i + LANES), right)
    highest = lane_max(maximum(left, right))
    peak = broadcast(highest)
    if highest > state[_PEAK]:
        shrink = exp2(load(state + _PEAK) - peak)
        store(state + _PEAK, peak)
        for i in range(_TOTAL, state_floats(head_dim), LANES):
            store(state + i, load(state + i) * shrink)
    total = load(state + _TOTAL)
    for i in range(start, end, PANEL):
        left, right = exp2(load(scores + i) - peak), exp2(load(scores + i + LANES) - peak)
        store(scores + i, left)
        store(scores + i + LANES, right)
        total += left + right
    store(state + _TOTAL, total)


@inline
def begin_row(query: Floats, head_dim: int, scale: float, soft_cap: float, row: int, scratch: Scratch) -> None:
    """Scale the query so that a score is the exponent of 2, or under a soft cap the sigmoid's argument."""
    factor = float32(scale * (2 / soft_cap if soft_cap else LOG2_E))
    state = scratch.states + row * state_floats(head_dim)
    for i in range(head_dim):
        scratch.queries[i * scratch.rows + row] = query[i] * factor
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
        store_up_to(out + i, head_dim - i, fma(load(state + _MIX + i), scale, 0.0))

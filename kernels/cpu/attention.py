"""Paged causal attention with a running softmax.

A task takes one KV head and a few consecutive queries of one sequence. Each query has a row for every head
that shares the KV head, and tiles of rows fold the context in, one span at a time. Spans are anchored at
position 0, and a position that a row may not see weighs exactly 0. So a row's arithmetic is the same
whichever rows share its tile: in prefill, in decode and in any chunking.
"""

import math
from typing import NamedTuple

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.formats import widen_float32
from headrace.kernels.cpu.jit import ceil_div, inline, native
from headrace.kernels.cpu.pointers import Floats, Ints, Longs
from headrace.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from headrace.kernels.cpu.tile import define_tile
from headrace.kernels.cpu.vector import (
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
from headrace.kernels.interface import BLOCK_SIZE

_SPAN = 256  # positions; their keys and values stay in L2 while a task's tiles pass over them
_TASK_ROWS = 48
_SCORES_STRIDE = _SPAN + 16  # keeps the rows in different cache sets
_AHEAD = 2 * BLOCK_SIZE  # positions between the prefetch and the reads

_panel_tile = define_tile(TILE_ROWS, widen_float32)
_two_block_tile = define_tile(TILE_ROWS, lambda builder, step: [emit.load(builder, step)])


class Attend(NamedTuple):
    sequences: Longs
    query_starts: Ints
    context_lens: Ints
    block_tables: Ints
    qkv: Floats
    cache: Floats
    out: Floats
    table_width: int
    group: int  # query heads for each KV head
    num_kv_heads: int
    head_dim: int
    window: int
    scale: float
    soft_cap: float  # 0: none


class _Context(NamedTuple):
    """One sequence's blocks of one KV head."""

    cache: Floats
    table: Ints
    block_stride: int
    head_dim: int


# A row's running state: the largest score so far (in every lane), the sum of the weights (by lane), and
# the weighted sum of the values.
_PEAK, _TOTAL, _MIX = 0, LANES, 2 * LANES


@inline
def _state_size(head_dim: int) -> int:
    return _MIX + ceil_div(head_dim, PANEL) * PANEL


def scratch_bytes(group: int, head_dim: int) -> int:
    return 4 * (TILE_ROWS * _SCORES_STRIDE + (max(_TASK_ROWS, group) + TILE_ROWS) * (_state_size(head_dim) + head_dim))


@inline
def _task_queries(op: Attend) -> int:
    return max(1, _TASK_ROWS // op.group)


@inline
def _first_task(op: Attend, sequence: int) -> int:
    """Leaves each sequence enough tasks, and at most one idle, without a sum over the sequences before it."""
    start: int = op.query_starts[sequence]
    return start // _task_queries(op) + sequence


@inline
def count_attend(op: Attend) -> int:
    return op.num_kv_heads * _first_task(op, op.sequences[0]) if op.sequences[0] else 0


@inline
def _find_sequence(op: Attend, task: int) -> int:
    low, high = 0, op.sequences[0]
    while high - low > 1:
        middle = (low + high) // 2
        if _first_task(op, middle) <= task:
            low = middle
        else:
            high = middle
    return low


@inline
def _keys(context: _Context, position: int) -> Floats:
    block: int = context.table[position // BLOCK_SIZE]
    return context.cache + block * context.block_stride


@inline
def _values(context: _Context, position: int) -> Floats:
    return _keys(context, position) + BLOCK_SIZE * context.head_dim


@inline
def _upcoming(context: _Context, position: int, start: int, end: int) -> Floats:
    """The block to prefetch while scoring: keys until they run out, then the values that are read next."""
    if position < end:
        return _keys(context, position)
    return _values(context, min(start + position - ceil_div(end, BLOCK_SIZE) * BLOCK_SIZE + BLOCK_SIZE, end) - 1)


@native
def _score(context: _Context, queries: Floats, rows: int, start: int, end: int, scores: Floats) -> None:
    """scores[row, position] for the whole panels that cover start to end. Past those two they may be anything."""
    shape, x = (0, rows, context.head_dim), (queries, 1, TILE_ROWS)
    first = start // BLOCK_SIZE * BLOCK_SIZE
    for position in range(start // PANEL * PANEL, end, PANEL):
        sums = (scores + position, _SCORES_STRIDE, False)
        ahead = _upcoming(context, max(position, first) + _AHEAD, first, end)
        if PANEL > BLOCK_SIZE:
            left, right = _keys(context, max(position, start)), _keys(context, min(position + LANES, end - 1))
            further = _upcoming(context, position + _AHEAD + LANES, first, end)
            _two_block_tile(shape, x, (BLOCK_SIZE, left, right), (BLOCK_SIZE, ahead, further), sums)
        else:
            keys = _keys(context, position) + position % BLOCK_SIZE
            _panel_tile(shape, x, (BLOCK_SIZE, keys), (BLOCK_SIZE, ahead), sums)


@native
def _mix(context: _Context, weights: Floats, rows: int, start: int, end: int, limit: int, states: Floats) -> None:
    """Add weights[row, position] * values[position], from start to end exactly: a slot past it may hold NaN."""
    head_dim, state_size = context.head_dim, _state_size(context.head_dim)
    for block_start in range(start // BLOCK_SIZE * BLOCK_SIZE, end, BLOCK_SIZE):
        position = max(block_start, start)
        shape = (0, rows, min(block_start + BLOCK_SIZE, end) - position)
        values = _values(context, position) + (position - block_start) * head_dim
        if block_start + _AHEAD < end:
            ahead = _values(context, block_start + _AHEAD)
        else:
            ahead = _keys(context, min(block_start + _AHEAD, limit - 1))
        for column in range(0, head_dim, PANEL):
            _panel_tile(
                shape,
                (weights + position, _SCORES_STRIDE, 1),
                (head_dim, values + column),
                (PANEL, ahead + column * BLOCK_SIZE),
                (states + _MIX + column, state_size, True),
            )


@inline
def _hide(scores: Floats, start: int, end: int, seen_start: int, seen_end: int) -> None:
    """Of the vectors from start to end, set what lies outside the seen range to minus infinity."""
    for i in range(start, min(seen_start, end), LANES):
        store(scores + i, keep_lanes(load(scores + i), -1 << min(seen_start - i, LANES), -math.inf))
    for i in range(max(seen_end // LANES * LANES, start), end, LANES):
        store(scores + i, keep_lanes(load(scores + i), (1 << max(seen_end - i, 0)) - 1, -math.inf))


@native
def _weigh(op: Attend, scores: Floats, start: int, end: int, position: int, state: Floats) -> None:
    """Turn the scores of the row at `position` into weights, and rescale its state if they raise its peak."""
    if op.soft_cap:
        for i in range(start, end, LANES):
            tanh = fma(sigmoid(load(scores + i)), 2.0, -1.0)
            store(scores + i, tanh * (op.soft_cap * LOG2_E))
    _hide(scores, start, end, position + 1 - op.window, position + 1)
    left = right = load(state + _PEAK)
    for i in range(start, end, PANEL):
        left, right = maximum(load(scores + i), left), maximum(load(scores + i + LANES), right)
    highest = lane_max(maximum(left, right))
    peak = broadcast(highest)
    if highest > state[_PEAK]:
        shrink = exp2(load(state + _PEAK) - peak)
        store(state + _PEAK, peak)
        for i in range(_TOTAL, _state_size(op.head_dim), LANES):
            store(state + i, load(state + i) * shrink)
    total = load(state + _TOTAL)
    for i in range(start, end, PANEL):
        left, right = exp2(load(scores + i) - peak), exp2(load(scores + i + LANES) - peak)
        store(scores + i, left)
        store(scores + i + LANES, right)
        total += left + right
    store(state + _TOTAL, total)


@inline
def _begin_row(op: Attend, query: Floats, row: int, queries: Floats, state: Floats) -> None:
    """Scale the query so that a score is the exponent of 2, or under a soft cap the sigmoid's argument."""
    scale = op.scale * (2 / op.soft_cap if op.soft_cap else LOG2_E)
    column = queries + row // TILE_ROWS * TILE_ROWS * op.head_dim + row % TILE_ROWS
    for i in range(op.head_dim):
        column[i * TILE_ROWS] = query[i] * scale
    store(state + _PEAK, broadcast(-1e38))  # finite, so that a span with nothing to see gives zeros and not NaN
    for i in range(_TOTAL, _state_size(op.head_dim), LANES):
        store(state + i, broadcast(0.0))


@inline
def _finish_row(state: Floats, head_dim: int, out: Floats) -> None:
    scale = 1.0 / broadcast(lane_sum(load(state + _TOTAL)))
    for i in range(0, head_dim, LANES):
        # Adding zero turns -0 into 0, as a neighbour's hidden positions would have.
        store_up_to(out + i, head_dim - i, fma(load(state + _MIX + i), scale, 0.0))


@native
def run_attend(op: Attend, task: int, scores: Floats) -> None:
    # Ordered by head, so that a thread finds a prefix that sequences share still in its cache.
    kv_head, task = divmod(task, _first_task(op, op.sequences[0]))
    sequence = _find_sequence(op, task)
    first_token = op.query_starts[sequence] + (task - _first_task(op, sequence)) * _task_queries(op)
    tokens_left = op.query_starts[sequence + 1] - first_token
    if tokens_left <= 0:
        return
    num_queries = min(tokens_left, _task_queries(op))
    first_position = op.context_lens[sequence] - tokens_left
    limit = first_position + num_queries
    group, head_dim, rows = op.group, op.head_dim, num_queries * op.group
    head_stride, state_size = 2 * BLOCK_SIZE * head_dim, _state_size(head_dim)
    table = op.block_tables + sequence * op.table_width
    context = _Context(op.cache + kv_head * head_stride, table, op.num_kv_heads * head_stride, head_dim)
    states = scores + TILE_ROWS * _SCORES_STRIDE
    queries = states + rows * state_size

    for row in range(rows):
        head = (first_token + row // group) * (group + 2) * op.num_kv_heads + kv_head * group + row % group
        _begin_row(op, op.qkv + head * head_dim, row, queries, states + row * state_size)
    for span in range(max(0, first_position + 1 - op.window) // _SPAN * _SPAN, limit, _SPAN):
        by_position = scores + -span
        for tile in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - tile)
            start = max(span, first_position + tile // group + 1 - op.window)
            end = min(span + _SPAN, first_position + (tile + height - 1) // group + 1)
            if start >= end:
                continue
            _score(context, queries + tile * head_dim, height, start, end, by_position)
            panels_start, panels_end = start // PANEL * PANEL, ceil_div(end, PANEL) * PANEL
            for row in range(tile, tile + height):
                position, state = first_position + row // group, states + row * state_size
                _weigh(op, by_position + (row - tile) * _SCORES_STRIDE, panels_start, panels_end, position, state)
            _mix(context, by_position, height, start, end, limit, states + tile * state_size)
    for row in range(rows):
        head = ((first_token + row // group) * op.num_kv_heads + kv_head) * group + row % group
        _finish_row(states + row * state_size, head_dim, op.out + head * head_dim)

"""Paged causal attention with a running softmax.

A task takes one KV head and a few consecutive queries of one sequence. Each query has a row for every head
that shares the KV head, and tiles of rows fold the context in, one span at a time. Spans are anchored at
position 0, and a position that a row may not see weighs exactly 0. So a row's arithmetic is the same
whichever rows share its tile: in prefill, in decode and in any chunking. That also lets neighbours in decode
form a cohort, which folds in the spans of a prefix that they share together, and so reads them once.
"""

import math
from typing import NamedTuple

from numpy import float32

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.formats import widen_float32
from headrace.kernels.cpu.jit import ceil_div, inline, native
from headrace.kernels.cpu.pointers import Floats, Ints, Longs, as_longs
from headrace.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from headrace.kernels.cpu.tile import PAGE_WORDS, define_tile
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
_SPAN_BLOCKS = _SPAN // BLOCK_SIZE
_COHORT_ROWS = 12
_WIDE_ROWS = TILE_ROWS // 2  # so few take two panels at once, for enough independent sums to hide an FMA's latency

# Scoring prefetches the span's values, and mixing the keys that come next, so memory is never idle.
_keys_tile, _wide_keys_tile = (
    define_tile(rows, lambda builder, step: [emit.load(builder, step)], prefetches_near=False)
    for rows in (TILE_ROWS, _WIDE_ROWS)
)
_values_tile = define_tile(TILE_ROWS, widen_float32, prefetches_near=False)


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


class _Range(NamedTuple):
    start: int
    stop: int


class _Scratch(NamedTuple):
    scores: Floats  # [TILE_ROWS, _SCORES_STRIDE]
    pages: Longs
    states: Floats
    queries: Floats  # [head_dim, rows]
    rows: int


# A row's running state: the largest score so far (in every lane), the sum of the weights (by lane), and
# the weighted sum of the values.
_PEAK, _TOTAL, _MIX = 0, LANES, 2 * LANES
_PAGES = TILE_ROWS * _SCORES_STRIDE
_STATES = _PAGES + 2 * PAGE_WORDS * _SPAN_BLOCKS


@inline
def _state_size(head_dim: int) -> int:
    return _MIX + ceil_div(head_dim, 2 * PANEL) * 2 * PANEL


def scratch_bytes(group: int, head_dim: int) -> int:
    return 4 * (_STATES + max(_TASK_ROWS, group) * (_state_size(head_dim) + head_dim))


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
def _tile_width(rows: int) -> int:
    return 2 * PANEL if rows <= _WIDE_ROWS else PANEL


@inline
def _key_vector(context: _Context, position: int, start: int, end: int) -> Floats:
    """Where the keys of LANES positions begin. Outside start to end, those of some block that exists."""
    return _keys(context, max(start, min(position, end - 1))) + position % BLOCK_SIZE


@native
def _score(context: _Context, scratch: _Scratch, row: int, rows: int, start: int, end: int, scores: Floats) -> None:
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
        sums = (scores + position, _SCORES_STRIDE, False)
        if rows <= _WIDE_ROWS:
            _wide_keys_tile(shape, x, (BLOCK_SIZE, a, b, c, d), ahead, sums)
        else:
            _keys_tile(shape, x, (BLOCK_SIZE, a, b), ahead, sums)


@native
def _mix(
    context: _Context,
    scratch: _Scratch,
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
    head_dim, state_size, count = context.head_dim, _state_size(context.head_dim), 0
    for block in range(start // BLOCK_SIZE, ceil_div(end, BLOCK_SIZE)):
        page, skipped = scratch.pages + count * PAGE_WORDS, max(start - block * BLOCK_SIZE, 0)
        page[0] = min(end - block * BLOCK_SIZE, BLOCK_SIZE) - skipped
        page[1] = context.table[block] * context.block_stride + (BLOCK_SIZE + skipped) * head_dim
        page[2] = following[min(count, last)] * context.block_stride
        count += 1
    for column in range(0, head_dim, _tile_width(rows)):
        columns = (head_dim, context.cache + column, context.cache + column + PANEL)
        sums = (scratch.states + row * state_size + _MIX + column, state_size, True)
        _values_tile((0, rows, count, scratch.pages), (weights + start, _SCORES_STRIDE, 1), columns, columns, sums)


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
def _begin_row(op: Attend, query: Floats, row: int, scratch: _Scratch) -> None:
    """Scale the query so that a score is the exponent of 2, or under a soft cap the sigmoid's argument."""
    scale = float32(op.scale * (2 / op.soft_cap if op.soft_cap else LOG2_E))
    state = scratch.states + row * _state_size(op.head_dim)
    for i in range(op.head_dim):
        scratch.queries[i * scratch.rows + row] = query[i] * scale
    store(state + _PEAK, broadcast(-1e38))  # finite, so that a span with nothing to see gives zeros and not NaN
    for i in range(_TOTAL, _state_size(op.head_dim), LANES):
        store(state + i, broadcast(0.0))


@inline
def _finish_row(state: Floats, head_dim: int, out: Floats) -> None:
    scale = 1.0 / broadcast(lane_sum(load(state + _TOTAL)))
    for i in range(0, head_dim, LANES):
        # Adding zero turns -0 into 0, as a neighbour's hidden positions would have.
        store_up_to(out + i, head_dim - i, fma(load(state + _MIX + i), scale, 0.0))


@inline
def _table(op: Attend, sequence: int) -> Ints:
    return op.block_tables + sequence * op.table_width


@native
def _shared_positions(op: Attend, sequence: int, most: int) -> int:
    """In whole spans, how much it shares with the sequence before it, if they may be in one cohort."""
    if sequence % max(_COHORT_ROWS // op.group, 1) == 0 or sequence >= op.sequences[0]:
        return 0
    lengths = op.context_lens + sequence
    if op.query_starts[sequence + 1] - op.query_starts[sequence - 1] != 2 or max(lengths[-1], lengths[0]) > op.window:
        return 0
    own, other = _table(op, sequence), _table(op, sequence - 1)
    block, limit = 0, min(most, lengths[-1], lengths[0]) // BLOCK_SIZE
    while block < limit and own[block] == other[block]:
        block += 1
    return block // _SPAN_BLOCKS * _SPAN


@inline
def _cohort(op: Attend, first: int) -> tuple[int, int]:
    """How many sequences it has, and how many positions they all share."""
    members, shared = 1, op.table_width * BLOCK_SIZE
    while True:
        common = _shared_positions(op, first + members, shared)
        if common == 0:
            return members, shared
        members += 1
        shared = common


@native
def _fold(
    op: Attend, scratch: _Scratch, cache: Floats, sequence: int, rows: _Range, position: int, advance: int, seen: _Range
) -> None:
    """Fold the spans of `seen` into the rows. Their first query is at `position`, and each is `advance` further."""
    context = _Context(cache, _table(op, sequence), op.num_kv_heads * 2 * BLOCK_SIZE * op.head_dim, op.head_dim)
    for span in range(max(seen.start, position + 1 - op.window) // _SPAN * _SPAN, seen.stop, _SPAN):
        scores = scratch.scores + -span
        following, left = context.table + (span + _SPAN) // BLOCK_SIZE, seen.stop - span - _SPAN
        if left <= 0:
            successor = min(sequence + 1, op.sequences[0] - 1)
            following, left = _table(op, successor), max(op.context_lens[successor], 1)
        for tile in range(rows.start, rows.stop, TILE_ROWS):
            height, skipped = min(TILE_ROWS, rows.stop - tile), tile - rows.start
            start = max(span, position + skipped // op.group * advance + 1 - op.window)
            end = min(span + _SPAN, position + (skipped + height - 1) // op.group * advance + 1)
            if start >= end:
                continue
            _score(context, scratch, tile, height, start, end, scores)
            panels_start, panels_end = start // PANEL * PANEL, ceil_div(end, PANEL) * PANEL
            for row in range(height):
                own, state = (
                    (skipped + row) // op.group * advance,
                    scratch.states + (tile + row) * _state_size(op.head_dim),
                )
                _weigh(op, scores + row * _SCORES_STRIDE, panels_start, panels_end, position + own, state)
            _mix(context, scratch, tile, height, start, end, scores, following, (left - 1) // BLOCK_SIZE)


@native
def run_attend(op: Attend, task: int, memory: Floats) -> None:
    # Ordered by head, so that a thread finds a prefix that sequences share still in its cache.
    kv_head, task = divmod(task, _first_task(op, op.sequences[0]))
    sequence = _find_sequence(op, task)
    first_token = op.query_starts[sequence] + (task - _first_task(op, sequence)) * _task_queries(op)
    tokens_left = op.query_starts[sequence + 1] - first_token
    if tokens_left <= 0 or _shared_positions(op, sequence, _SPAN):  # then its cohort's first takes it
        return
    members, shared = _cohort(op, sequence)
    num_queries = max(members, min(tokens_left, _task_queries(op)))
    group, head_dim, rows, state_size = op.group, op.head_dim, num_queries * op.group, _state_size(op.head_dim)
    cache, states = op.cache + kv_head * 2 * BLOCK_SIZE * head_dim, memory + _STATES
    scratch = _Scratch(memory, as_longs(memory + _PAGES), states, states + rows * state_size, rows)

    for row in range(rows):
        head = (first_token + row // group) * (group + 2) * op.num_kv_heads + kv_head * group + row % group
        _begin_row(op, op.qkv + head * head_dim, row, scratch)
    if members == 1:
        position = op.context_lens[sequence] - tokens_left
        _fold(op, scratch, cache, sequence, _Range(0, rows), position, 1, _Range(0, position + num_queries))
    else:
        _fold(op, scratch, cache, sequence, _Range(0, rows), shared - 1, 0, _Range(0, shared))
        for member in range(members):
            own, length = _Range(member * group, (member + 1) * group), op.context_lens[sequence + member] + 0
            _fold(op, scratch, cache, sequence + member, own, length - 1, 0, _Range(shared, length))
    for row in range(rows):
        head = ((first_token + row // group) * op.num_kv_heads + kv_head) * group + row % group
        _finish_row(states + row * state_size, head_dim, op.out + head * head_dim)

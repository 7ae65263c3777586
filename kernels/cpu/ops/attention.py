"""Paged causal attention with a running softmax.

A task takes one KV head and a few consecutive queries of one sequence. Each query has a row for every head
that shares the KV head, and tiles of rows fold the context in, one span at a time. Spans are anchored at
position 0, and a position that a row may not see weighs exactly 0. So a row's arithmetic is the same
whichever rows share its tile: in prefill, in decode and in any chunking. That also lets neighbours in decode
form a cohort, which folds in the spans of a prefix that they share together, and so reads them once.
"""

from typing import NamedTuple

from headrace.kernels.cpu.codegen.cached import Cached
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs, as_longs, is_set
from headrace.kernels.cpu.ops import softmax
from headrace.kernels.cpu.ops import span as products
from headrace.kernels.cpu.ops.softmax import state_floats
from headrace.kernels.cpu.ops.span import (
    MOST_HEAD_DIM,
    PAGES,
    QUERY_STRIDE,
    SCORES_STRIDE,
    SPAN,
    SPAN_BLOCKS,
    STATES,
    Context,
    QueryTile,
    Scratch,
)
from headrace.kernels.cpu.target import PANEL, TILE_ROWS
from headrace.kernels.interface import BLOCK_SIZE

# More rows in a task read a span from memory less often, and fewer let the threads finish together.
_LEAST_TASK_ROWS, _MOST_TASK_ROWS = 12, 96
_TASKS_PER_THREAD = 8
_COHORTS_PER_THREAD = 3


class Attend(NamedTuple):
    sequences: Longs
    query_starts: Ints
    context_lens: Ints
    block_tables: Ints
    qkv: Floats
    cache: Cached
    sinks: Floats
    out: Floats
    table_width: int
    group: int  # query heads for each KV head
    num_kv_heads: int
    head_dim: int
    window: int
    threads: int
    scale: float
    soft_cap: float  # 0: none


class _Range(NamedTuple):
    start: int
    stop: int


def scratch_bytes(group: int, head_dim: int) -> int:
    if head_dim > MOST_HEAD_DIM:
        raise ValueError(f"a head may have at most {MOST_HEAD_DIM} dimensions, not {head_dim}")
    return 4 * (STATES + max(_MOST_TASK_ROWS, group) * (state_floats(head_dim) + QUERY_STRIDE))


@native
def _queries_for(op: Attend, tokens: int, tasks_per_thread: int) -> int:
    """How many of so many tokens a task takes, in whole tiles where the group allows it."""
    rows = tokens * op.group * op.num_kv_heads // (op.threads * tasks_per_thread)
    return max(1, min(ceil_div(max(rows, 1), _LEAST_TASK_ROWS) * _LEAST_TASK_ROWS, _MOST_TASK_ROWS) // op.group)


@inline
def _task_queries(op: Attend) -> int:
    return _queries_for(op, op.query_starts[op.sequences[0]], _TASKS_PER_THREAD)


@inline
def _first_task(op: Attend, sequence: int, task_queries: int) -> int:
    """Leaves each sequence enough tasks, and at most one idle, without a sum over the sequences before it."""
    start: int = op.query_starts[sequence]
    return start // task_queries + sequence


@inline
def count_attend(op: Attend) -> int:
    return op.num_kv_heads * _first_task(op, op.sequences[0], _task_queries(op)) if op.sequences[0] else 0


@inline
def _find_sequence(op: Attend, task: int, task_queries: int) -> int:
    low, high = 0, op.sequences[0]
    while high - low > 1:
        middle = (low + high) // 2
        if _first_task(op, middle, task_queries) <= task:
            low = middle
        else:
            high = middle
    return low


@inline
def _table(op: Attend, sequence: int) -> Ints:
    return op.block_tables + sequence * op.table_width


@native
def _shared_positions(op: Attend, sequence: int, most: int) -> int:
    """In whole spans, how much it shares with the sequence before it, if they may be in one cohort."""
    if sequence >= op.sequences[0] or sequence % _queries_for(op, op.sequences[0], _COHORTS_PER_THREAD) == 0:
        return 0
    lengths = op.context_lens + sequence
    if op.query_starts[sequence + 1] - op.query_starts[sequence - 1] != 2 or max(lengths[-1], lengths[0]) > op.window:
        return 0
    own, other = _table(op, sequence), _table(op, sequence - 1)
    block, limit = 0, min(most, lengths[-1], lengths[0]) // BLOCK_SIZE
    while block < limit and own[block] == other[block]:
        block += 1
    return block // SPAN_BLOCKS * SPAN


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
def _weigh(
    op: Attend, scratch: Scratch, tile: QueryTile, scores: Floats, skipped: int, position: int, advance: int
) -> None:
    """In two passes over the rows, so that no row's weights wait for its peak."""
    start, end, state_size = tile.start // PANEL * PANEL, ceil_div(tile.end, PANEL) * PANEL, state_floats(op.head_dim)
    states = scratch.states + tile.row * state_size
    for row in range(tile.rows):
        own, line = position + (skipped + row) // op.group * advance, scores + row * SCORES_STRIDE
        softmax.raise_peak(line, start, end, own, op.window, op.soft_cap, states + row * state_size, op.head_dim)
    for row in range(tile.rows):
        softmax.weigh(scores + row * SCORES_STRIDE, start, end, states + row * state_size)


@native
def _fold(
    op: Attend, scratch: Scratch, cache: Cached, sequence: int, rows: _Range, position: int, advance: int, seen: _Range
) -> None:
    """Fold the spans of `seen` into the rows. Their first query is at `position`, and each is `advance` further."""
    context = Context(cache, _table(op, sequence), op.num_kv_heads * 2 * BLOCK_SIZE * op.head_dim, op.head_dim)
    for span in range(max(seen.start, position + 1 - op.window) // SPAN * SPAN, seen.stop, SPAN):
        scores = scratch.scores + -span
        # What is read next: the following span, or else most likely the next sequence's first.
        following, left = context.table + (span + SPAN) // BLOCK_SIZE, seen.stop - span - SPAN
        if left <= 0:
            successor = min(sequence + 1, op.sequences[0] - 1)
            following, left = _table(op, successor), max(op.context_lens[successor], 1)
        for row in range(rows.start, rows.stop, TILE_ROWS):
            height, skipped = min(TILE_ROWS, rows.stop - row), row - rows.start
            start = max(span, position + skipped // op.group * advance + 1 - op.window)
            end = min(span + SPAN, position + (skipped + height - 1) // op.group * advance + 1)
            if start >= end:
                continue
            tile = QueryTile(row, height, start, end)
            if skipped and height == TILE_ROWS:
                products.score_later(context, scratch, tile, scores)
                _weigh(op, scratch, tile, scores, skipped, position, advance)
                products.mix_later(context, scratch, tile, scores)
            else:
                products.score(context, scratch, tile, scores)
                _weigh(op, scratch, tile, scores, skipped, position, advance)
                products.mix(context, scratch, tile, scores, following, (left - 1) // BLOCK_SIZE)


@native
def run_attend(op: Attend, task: int, memory: Floats) -> None:
    # Ordered by head, so that a thread finds a prefix that sequences share still in its cache.
    task_queries = _task_queries(op)
    kv_head, task = divmod(task, _first_task(op, op.sequences[0], task_queries))
    sequence = _find_sequence(op, task, task_queries)
    first_token = op.query_starts[sequence] + (task - _first_task(op, sequence, task_queries)) * task_queries
    tokens_left = op.query_starts[sequence + 1] - first_token
    if tokens_left <= 0 or _shared_positions(op, sequence, SPAN):  # then its cohort's first takes it
        return
    members, shared = _cohort(op, sequence)
    num_queries = max(members, min(tokens_left, task_queries))
    group, head_dim, rows, state_size = op.group, op.head_dim, num_queries * op.group, state_floats(op.head_dim)
    cache, states = op.cache + kv_head * 2 * BLOCK_SIZE * head_dim, memory + STATES
    scratch = Scratch(memory, as_longs(memory + PAGES), states, states + rows * state_size)

    for row in range(rows):
        head = (first_token + row // group) * (group + 2) * op.num_kv_heads + kv_head * group + row % group
        scaled, state = scratch.queries + row * QUERY_STRIDE, states + row * state_size
        softmax.begin_row(op.qkv + head * head_dim, head_dim, op.scale, op.soft_cap, scaled, state)
        if is_set(op.sinks):
            softmax.begin_with_sink(state, op.sinks[kv_head * group + row % group])
    if members == 1:
        position = op.context_lens[sequence] - tokens_left
        _fold(op, scratch, cache, sequence, _Range(0, rows), position, 1, _Range(0, position + num_queries))
    else:
        _fold(op, scratch, cache, sequence, _Range(0, rows), shared - 1, 0, _Range(0, shared))
        for member in range(members):
            own, length = _Range(member * group, (member + 1) * group), op.context_lens[sequence + member]
            _fold(op, scratch, cache, sequence + member, own, length - 1, 0, _Range(shared, length))
    for row in range(rows):
        head = ((first_token + row // group) * op.num_kv_heads + kv_head) * group + row % group
        softmax.finish_row(states + row * state_size, head_dim, op.out + head * head_dim)

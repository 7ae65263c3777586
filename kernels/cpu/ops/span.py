"""The two products of a tile of query rows with one span of cached positions: its scores, and its mix of the values.

The first tile to pass over a span waits for memory. Its scoring prefetches the span's values, and its mixing the keys
that come next, so memory is never idle. Later tiles find the span in L2, and are bound by arithmetic.
"""

from typing import NamedTuple

from headrace.kernels.cpu.codegen.cached import Cached
from headrace.kernels.cpu.codegen.emit import I64
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs
from headrace.kernels.cpu.codegen.tile import PAGE_WORDS, Widen, define_tile
from headrace.kernels.cpu.ops.softmax import MIX, state_floats
from headrace.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from headrace.kernels.interface import BLOCK_SIZE

SPAN = 256  # positions; their keys and values stay in L2 while a task's tiles pass over them
SPAN_BLOCKS = SPAN // BLOCK_SIZE
MOST_HEAD_DIM = 1024
# Constant strides spare a tile a register for each row, and the 16 keeps the rows in different cache sets.
SCORES_STRIDE, QUERY_STRIDE = SPAN + 16, MOST_HEAD_DIM + 16
_WIDE_ROWS = TILE_ROWS // 2  # so few take two panels at once, for enough independent sums to hide an FMA's latency


def _load_keys(kind: type[Cached]) -> Widen:
    return lambda builder, step: [kind.load(builder, step)]


def _load_values(kind: type[Cached]) -> Widen:
    return lambda builder, step: [kind.load(builder, builder.gep(step, [I64(lane)])) for lane in (0, LANES)]


_wide_keys_tile = define_tile(range(1, _WIDE_ROWS + 1), _load_keys, prefetches_near=False)
_keys_tile = define_tile(range(_WIDE_ROWS + 1, TILE_ROWS + 1), _load_keys, prefetches_near=False)
_values_tile = define_tile(range(1, TILE_ROWS + 1), _load_values, prefetches_near=False)
_later_keys_tile = define_tile(range(TILE_ROWS, TILE_ROWS + 1), _load_keys, unroll=4)
_later_values_tile = define_tile(range(TILE_ROWS, TILE_ROWS + 1), _load_values, unroll=4)


class Context(NamedTuple):
    """One sequence's blocks of one KV head."""

    cache: Cached
    table: Ints
    block_stride: int
    head_dim: int


class Scratch(NamedTuple):
    scores: Floats  # [TILE_ROWS, SCORES_STRIDE]
    pages: Longs
    states: Floats
    queries: Floats  # [rows, QUERY_STRIDE]


class QueryTile(NamedTuple):
    """Some rows of a task, and the positions of a span that any of them sees."""

    row: int
    rows: int
    start: int
    end: int


PAGES = TILE_ROWS * SCORES_STRIDE
STATES = PAGES + 2 * PAGE_WORDS * SPAN_BLOCKS


@inline
def _tile_width(rows: int) -> int:
    return 2 * PANEL if rows <= _WIDE_ROWS else PANEL


@inline
def _key_vector(context: Context, tile: QueryTile, position: int) -> Cached:
    """Where the keys of LANES positions begin. Outside the tile's positions, those of some block that exists."""
    block: int = context.table[max(tile.start, min(position, tile.end - 1)) // BLOCK_SIZE]
    return context.cache + block * context.block_stride + position % BLOCK_SIZE


@native
def score(context: Context, scratch: Scratch, tile: QueryTile, scores: Floats) -> None:
    """scores[row, position] for the whole panels that cover the tile's positions. Past those they may be anything."""
    shape, x = (tile.rows, context.head_dim), (scratch.queries + tile.row * QUERY_STRIDE, QUERY_STRIDE, 1)
    step, to_values = _tile_width(tile.rows), BLOCK_SIZE * context.head_dim
    for position in range(tile.start // step * step, tile.end, step):
        a, b = _key_vector(context, tile, position), _key_vector(context, tile, position + LANES)
        c, d = _key_vector(context, tile, position + 2 * LANES), _key_vector(context, tile, position + 3 * LANES)
        ahead = (BLOCK_SIZE, a + to_values, b + to_values, c + to_values, d + to_values)
        sums = (scores + position, SCORES_STRIDE, False)
        if tile.rows <= _WIDE_ROWS:
            _wide_keys_tile(shape, x, (BLOCK_SIZE, a, b, c, d), ahead, sums)
        else:
            _keys_tile(shape, x, (BLOCK_SIZE, a, b), ahead, sums)


@native
def score_later(context: Context, scratch: Scratch, tile: QueryTile, scores: Floats) -> None:
    """Like `score`, for a later tile of TILE_ROWS rows. Keys lie in the order of their use, and need no prefetch."""
    shape, x = (TILE_ROWS, context.head_dim), (scratch.queries + tile.row * QUERY_STRIDE, QUERY_STRIDE, 1)
    for position in range(tile.start // PANEL * PANEL, tile.end, PANEL):
        keys = (BLOCK_SIZE, _key_vector(context, tile, position), _key_vector(context, tile, position + LANES))
        _later_keys_tile(shape, x, keys, (0,), (scores + position, SCORES_STRIDE, False))


@inline
def _list_values(context: Context, tile: QueryTile, pages: Longs) -> int:
    """Write a page for each block, all but what to prefetch, and return their count.

    They cover the tile's positions exactly, since a slot past those may hold NaN.
    """
    count = 0
    for block in range(tile.start // BLOCK_SIZE, ceil_div(tile.end, BLOCK_SIZE)):
        page, skipped = pages + count * PAGE_WORDS, max(tile.start - block * BLOCK_SIZE, 0)
        page[0] = min(tile.end - block * BLOCK_SIZE, BLOCK_SIZE) - skipped
        page[1] = context.table[block] * context.block_stride + (BLOCK_SIZE + skipped) * context.head_dim
        count += 1
    return count


@native
def mix(context: Context, scratch: Scratch, tile: QueryTile, weights: Floats, following: Ints, last: int) -> None:
    """Add weights[row, position] * values[position], and prefetch the keys of following[0] to following[last]."""
    pages, count = scratch.pages, _list_values(context, tile, scratch.pages)
    for page in range(count):
        pages[page * PAGE_WORDS + 2] = following[min(page, last)] * context.block_stride
    x, state_size = (weights + tile.start, SCORES_STRIDE, 1), state_floats(context.head_dim)
    for column in range(0, context.head_dim, _tile_width(tile.rows)):
        columns = (context.head_dim, context.cache + column, context.cache + column + PANEL)
        sums = (scratch.states + tile.row * state_size + MIX + column, state_size, True)
        _values_tile((tile.rows, count, pages), x, columns, columns, sums)


@native
def mix_later(context: Context, scratch: Scratch, tile: QueryTile, weights: Floats) -> None:
    """Like `mix`, for a later tile of TILE_ROWS rows. Each block brings the same columns of the next into L1."""
    pages, count = scratch.pages, _list_values(context, tile, scratch.pages)
    for page in range(count):
        pages[page * PAGE_WORDS + 2] = pages[(page + 1) * PAGE_WORDS + 1] if page + 1 < count else pages[1] + PANEL
    x, state_size = (weights + tile.start, SCORES_STRIDE, 1), state_floats(context.head_dim)
    for column in range(0, context.head_dim, PANEL):
        columns = (context.head_dim, context.cache + column)
        sums = (scratch.states + tile.row * state_size + MIX + column, state_size, True)
        _later_values_tile((TILE_ROWS, count, pages), x, columns, columns, sums)

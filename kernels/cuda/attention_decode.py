"""Attention for sequences with one new token: their splits are spread over the card, then folded in order.

The scratch is a list of entries, each a partial for every query head, dealt out on the device from the context
lengths. Once its room is spent, each further sequence gets one entry, which one program a KV head folds whole.
"""

import triton
import triton.language as tl

from headrace.kernels.cuda.attention_math import NO_PEAK, SPLIT, attend_span, fold, normalise, oldest_seen
from headrace.kernels.cuda.loops import steps


@triton.jit(do_not_specialize=["room", "table_stride", "num_sequences"])
def attend_splits(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    mixes: tl.tensor,
    entry_ends: tl.tensor,
    room: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    num_sequences: tl.tensor,
    SEQUENCES: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Any number of programs share the (entry, KV head) pairs. Each works out the same deal, and the first notes it."""
    ids = tl.arange(0, SEQUENCES)
    live = ids < num_sequences
    lengths = tl.load(query_starts + ids + 1, live, other=0) - tl.load(query_starts + ids, live, other=0)
    contexts = tl.load(context_lens + ids, live, other=0)
    splits = tl.where(lengths == 1, (contexts + SPLIT - 1) // SPLIT - oldest_seen(contexts - 1, WINDOW) // SPLIT, 0)
    ends = tl.cumsum(tl.where(tl.cumsum(splits, 0) <= room, splits, tl.minimum(splits, 1)), 0)
    if tl.program_id(0) == 0:
        tl.store(entry_ends + ids, ends)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)
    real = (rows < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    for task in steps(tl.program_id(0), tl.max(ends, 0) * KV_HEADS, tl.num_programs(0)):
        entry, kv_head = task // KV_HEADS, task % KV_HEADS
        sequence = tl.sum((ends <= entry).to(tl.int32), 0)
        first_entry = tl.max(tl.where(ends <= entry, ends, 0), 0)
        is_last = tl.max((ends == entry + 1).to(tl.int32), 0) == 1
        token = tl.load(query_starts + sequence).to(tl.int64)
        context = tl.load(context_lens + sequence)
        oldest = oldest_seen(context - 1, WINDOW)
        boundary = (oldest // SPLIT + entry - first_entry) * SPLIT
        heads = kv_head * GROUP + rows
        query_rows = qkv + (token * ((GROUP + 2) * KV_HEADS) + heads) * HEAD_DIM
        peak, total, mix = attend_span(
            tl.load(query_rows[:, None] + dims[None, :], real, other=0.0),
            tl.full((ROWS,), -1, tl.int32) + context,
            tl.maximum(boundary, oldest),
            tl.where(is_last, context, boundary + SPLIT),
            block_tables + sequence.to(tl.int64) * table_stride,
            keys + kv_head * HEAD_DIM,
            values + kv_head * HEAD_DIM,
            KV_HEADS,
            HEAD_DIM,
            SCALE,
            WINDOW,
            SOFT_CAP,
            TILE,
        )
        places = entry * (GROUP * KV_HEADS) + heads
        tl.store(peaks + places, peak, rows < GROUP)
        tl.store(totals + places, total, rows < GROUP)
        tl.store(mixes + places[:, None] * HEAD_DIM + dims[None, :], mix, real)


@triton.jit
def fold_splits(
    peaks: tl.tensor,
    totals: tl.tensor,
    mixes: tl.tensor,
    entry_ends: tl.tensor,
    query_starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A program finishes ROWS query heads of one sequence. A padding sequence has no entries, and gets zeros."""
    sequence = tl.program_id(0)
    token = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - token
    first_entry = tl.load(entry_ends + sequence - 1, sequence > 0, other=0)
    end = tl.load(entry_ends + sequence)
    heads, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)
    real = (heads < HEADS)[:, None] & (dims < HEAD_DIM)[None, :]
    peak = tl.full((ROWS,), NO_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mix = tl.zeros((ROWS, DIMS), tl.float32)
    for entry in steps(first_entry, end, UNROLL):
        # The folds form a chain, but their loads do not, and unrolled they wait for memory together.
        for step in tl.static_range(UNROLL):
            places, present = (entry + step) * HEADS + heads, (entry + step < end) & (heads < HEADS)
            peak, total, mix = fold(
                peak,
                total,
                mix,
                tl.load(peaks + places, present, other=NO_PEAK),
                tl.load(totals + places, present, other=0.0),
                tl.load(mixes + places[:, None] * HEAD_DIM + dims[None, :], present[:, None] & real, other=0.0),
            )
    out_rows = out + (token.to(tl.int64) * HEADS + heads) * HEAD_DIM
    result = normalise(peak, total, mix, sinks, heads, heads < HEADS)
    tl.store(out_rows[:, None] + dims[None, :], result, real & (length == 1))

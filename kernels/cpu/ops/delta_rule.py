"""The gated delta rule, token by token.

The columns of a head's state never mix, so a task takes one sequence and a strip of columns, which stays in L1 for
all its tokens. A state lies in its slot strip by strip, each as [key_dim, columns].
"""

import math
from typing import NamedTuple

from numpy import float64

from headrace.kernels.cpu.codegen import strip
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats
from headrace.kernels.cpu.codegen.strip import STRIP
from headrace.kernels.cpu.codegen.vector import broadcast, fma, lane_sum, load_up_to, prefetch, store
from headrace.kernels.cpu.ops.states import NO_SLOT, Scan, slot_after, slot_before
from headrace.kernels.cpu.target import CACHE_LINE, LANES
from headrace.kernels.interface import UNIT_EPS

_LEAST_LOG_DECAY = -60.0  # a smaller decay counts as 0, since it would lead to denormals, which are slow


class DeltaRuleOp(NamedTuple):
    scan: Scan
    qkv: Floats
    gates: Floats
    rates: Floats
    rate_biases: Floats
    out: Floats
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int


class _Token(NamedTuple):
    """What one token brings to one strip."""

    query: Floats
    key: Floats
    value: Floats
    out: Floats
    query_scale: float
    key_scale: float
    overlap: float  # query @ key, before either is scaled
    decay: float
    strength: float


def scratch_bytes(key_dim: int) -> int:
    return 4 * key_dim * STRIP


@inline
def count_delta_rule(op: DeltaRuleOp) -> int:
    sequences: int = op.scan.sequences[0]
    return sequences * op.num_value_heads * ceil_div(op.value_dim, STRIP)


@inline
def _dot_products(query: Floats, key: Floats, size: int) -> tuple[float, float, float]:
    """Of each with itself, and then of one with the other."""
    queries = keys = both = broadcast(0.0)
    for i in range(0, size, LANES):
        q, k = load_up_to(query + i, size - i, 0.0), load_up_to(key + i, size - i, 0.0)
        queries, keys, both = fma(q, q, queries), fma(k, k, keys), fma(q, k, both)
    return lane_sum(queries), lane_sum(keys), lane_sum(both)


@inline
def _token(op: DeltaRuleOp, token: int, head: int, column: int) -> _Token:
    key_size, value_size = op.num_key_heads * op.key_dim, op.num_value_heads * op.value_dim
    qkv, gates = op.qkv + token * (2 * key_size + value_size), op.gates + token * 2 * op.num_value_heads
    query = qkv + head // (op.num_value_heads // op.num_key_heads) * op.key_dim
    a, b = float64(gates[head] + op.rate_biases[head]), float64(gates[op.num_value_heads + head])
    log_decay = -op.rates[head] * (max(a, 0.0) + math.log1p(math.exp(-abs(a))))
    query_squares, key_squares, overlap = _dot_products(query, query + key_size, op.key_dim)
    return _Token(
        query=query,
        key=query + key_size,
        value=qkv + 2 * key_size + head * op.value_dim + column,
        out=op.out + token * value_size + head * op.value_dim + column,
        query_scale=1.0 / math.sqrt((query_squares + UNIT_EPS) * op.key_dim),
        key_scale=1.0 / math.sqrt(key_squares + UNIT_EPS),
        overlap=overlap,
        decay=0.0 if log_decay < _LEAST_LOG_DECAY else math.exp(log_decay),
        strength=1.0 / (1.0 + math.exp(-b)),
    )


@inline
def _prefetch_half(ahead: Floats, i: int) -> None:
    """Over all the rows, this covers half a strip."""
    for line in range(0, STRIP // 2, CACHE_LINE // 4):
        prefetch(ahead + i * (STRIP // 2) + line)


@inline
def _advance(token: _Token, key_dim: int, width: int, before: Floats, after: Floats, ahead: Floats) -> None:
    """From the strip `before` the token to the one `after` it, which may be the same. Prefetches the strip `ahead`.

    The output is taken from the old state and then corrected, which gives the first loop enough independent sums to
    hide an FMA's latency.
    """
    recalled = answer = strip.zeros()
    for i in range(key_dim):
        _prefetch_half(ahead, i)
        row = strip.load(before + i * width, width)
        recalled, answer = strip.add_scaled(row, token.key[i], recalled), strip.add_scaled(row, token.query[i], answer)
    error = strip.add_scaled(recalled, -token.decay * token.key_scale, strip.load(token.value, width))
    change = strip.scaled(error, token.strength * token.key_scale)
    answer = strip.add_scaled(answer, token.decay, strip.scaled(change, token.overlap))
    strip.store(token.out, width, strip.scaled(answer, token.query_scale))
    for i in range(key_dim):
        _prefetch_half(ahead, key_dim + i)
        row = strip.load(before + i * width, width)
        strip.store(after + i * width, width, strip.add_scaled(row, token.decay, strip.scaled(change, token.key[i])))


@native
def run_delta_rule(op: DeltaRuleOp, task: int, scratch: Floats) -> None:
    scan, strips = op.scan, ceil_div(op.value_dim, STRIP)
    sequence, task = divmod(task, op.num_value_heads * strips)
    first, end = scan.query_starts[sequence], scan.query_starts[sequence + 1]
    if first == end:
        return
    head, column = task // strips, task % strips * STRIP
    width = min(STRIP, op.value_dim - column)
    states = scan.states + (head * op.value_dim + column) * op.key_dim

    slot = slot_before(scan, sequence)
    before = scratch if slot == NO_SLOT else states + slot * scan.state_size
    if slot == NO_SLOT:
        for i in range(0, op.key_dim * width, LANES):
            store(scratch + i, broadcast(0.0))
    for index in range(first, end):
        token, slot = _token(op, index, head, column), slot_after(scan, sequence, index)
        after = scratch if slot == NO_SLOT else states + slot * scan.state_size
        ahead = before + op.key_dim * width if end - first == 1 else after  # in decode, the next task's
        if width == STRIP:  # compiled without the tests for a ragged end
            _advance(token, op.key_dim, STRIP, before, after, ahead)
        else:
            _advance(token, op.key_dim, width, before, after, ahead)
        before = after

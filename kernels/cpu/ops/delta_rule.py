"""The gated delta rule, token by token.

The columns of a head's state never mix, so a task takes one sequence and a strip of columns, which stays in L1 for
all its tokens. A state lies in its slot strip by strip, each as [key_dim, columns].
"""

import math
from typing import NamedTuple, TypeAlias

from numpy import float64

from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats
from headrace.kernels.cpu.codegen.vector import (
    Vector,
    broadcast,
    fma,
    lane_sum,
    load_up_to,
    prefetch,
    store,
    store_up_to,
)
from headrace.kernels.cpu.ops.states import NO_SLOT, Scan, slot_after, slot_before
from headrace.kernels.cpu.target import CACHE_LINE, LANES
from headrace.kernels.interface import UNIT_EPS

Row: TypeAlias = tuple[Vector, Vector, Vector, Vector]  # of a strip

_STRIP = 4 * LANES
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
    decay: float
    strength: float


def scratch_bytes(key_dim: int) -> int:
    return 4 * key_dim * _STRIP


@inline
def count_delta_rule(op: DeltaRuleOp) -> int:
    sequences: int = op.scan.sequences[0]
    return sequences * op.num_value_heads * ceil_div(op.value_dim, _STRIP)


@inline
def _load_row(source: Floats, width: int) -> Row:
    return (
        load_up_to(source, width, 0.0),
        load_up_to(source + LANES, width - LANES, 0.0),
        load_up_to(source + 2 * LANES, width - 2 * LANES, 0.0),
        load_up_to(source + 3 * LANES, width - 3 * LANES, 0.0),
    )


@inline
def _store_row(target: Floats, width: int, row: Row) -> None:
    store_up_to(target, width, row[0])
    store_up_to(target + LANES, width - LANES, row[1])
    store_up_to(target + 2 * LANES, width - 2 * LANES, row[2])
    store_up_to(target + 3 * LANES, width - 3 * LANES, row[3])


@inline
def _scaled(row: Row, factor: Vector) -> Row:
    return row[0] * factor, row[1] * factor, row[2] * factor, row[3] * factor


@inline
def _add_scaled(row: Row, factor: Vector, addend: Row) -> Row:
    return (
        fma(row[0], factor, addend[0]),
        fma(row[1], factor, addend[1]),
        fma(row[2], factor, addend[2]),
        fma(row[3], factor, addend[3]),
    )


@inline
def _unit_scale(head: Floats, size: int) -> float:
    squares = broadcast(0.0)
    for i in range(0, size, LANES):
        values = load_up_to(head + i, size - i, 0.0)
        squares = fma(values, values, squares)
    return 1.0 / math.sqrt(lane_sum(squares) + UNIT_EPS)


@inline
def _token(op: DeltaRuleOp, token: int, head: int, column: int) -> _Token:
    key_size, value_size = op.num_key_heads * op.key_dim, op.num_value_heads * op.value_dim
    qkv, gates = op.qkv + token * (2 * key_size + value_size), op.gates + token * 2 * op.num_value_heads
    query = qkv + head // (op.num_value_heads // op.num_key_heads) * op.key_dim
    a, b = float64(gates[head] + op.rate_biases[head]), float64(gates[op.num_value_heads + head])
    log_decay = -op.rates[head] * (max(a, 0.0) + math.log1p(math.exp(-abs(a))))
    return _Token(
        query=query,
        key=query + key_size,
        value=qkv + 2 * key_size + head * op.value_dim + column,
        out=op.out + token * value_size + head * op.value_dim + column,
        query_scale=_unit_scale(query, op.key_dim) / math.sqrt(op.key_dim),
        key_scale=_unit_scale(query + key_size, op.key_dim),
        decay=0.0 if log_decay < _LEAST_LOG_DECAY else math.exp(log_decay),
        strength=1.0 / (1.0 + math.exp(-b)),
    )


@inline
def _advance(token: _Token, key_dim: int, width: int, before: Floats, after: Floats, ahead: Floats) -> None:
    """From the strip `before` the token to the one `after` it, which may be the same. Prefetches the strip `ahead`."""
    zero, decay = broadcast(0.0), broadcast(token.decay)
    recalled = out = zero, zero, zero, zero
    for i in range(key_dim):
        recalled = _add_scaled(_load_row(before + i * width, width), broadcast(token.key[i]), recalled)
    error = _add_scaled(recalled, broadcast(-token.decay * token.key_scale), _load_row(token.value, width))
    change = _scaled(error, broadcast(token.strength * token.key_scale))
    for i in range(key_dim):
        for line in range(0, _STRIP, CACHE_LINE // 4):
            prefetch(ahead + i * width + line)
        row = _add_scaled(_load_row(before + i * width, width), decay, _scaled(change, broadcast(token.key[i])))
        _store_row(after + i * width, width, row)
        out = _add_scaled(row, broadcast(token.query[i]), out)
    _store_row(token.out, width, _scaled(out, broadcast(token.query_scale)))


@native
def run_delta_rule(op: DeltaRuleOp, task: int, scratch: Floats) -> None:
    scan, strips = op.scan, ceil_div(op.value_dim, _STRIP)
    sequence, task = divmod(task, op.num_value_heads * strips)
    first, end = scan.query_starts[sequence], scan.query_starts[sequence + 1]
    if first == end:
        return
    head, column = task // strips, task % strips * _STRIP
    width = min(_STRIP, op.value_dim - column)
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
        if width == _STRIP:  # compiled without the tests for a ragged end
            _advance(token, op.key_dim, _STRIP, before, after, ahead)
        else:
            _advance(token, op.key_dim, width, before, after, ahead)
        before = after

"""Group-quantised panels: how they lie in memory, and the loops that widen their codes.

A panel is a run of groups. A group is a header of one word for each of the PANEL outputs, then its columns in quads.
The word is the scale as a float32, with the zero in low bits that a float16 leaves empty. A quad is LANES words, and
byte k of word i is for the quad's column k: output i in its low half, and output LANES + i in its high half. So a load
from k bytes into the quad and two masks give a column's codes, the high ones times 16, with no shift or shuffle.
An MXFP4 panel has the same quads, and a header of one byte for each output, which is its exponent.
FP8 panels, which `fp8` describes, take the same loops.

(code - zero) * scale is exact in float32, and every sum is the tile's chain of FMAs. So a layer gives the same bits
whether its weights are widened in registers, for a few rows, or a piece at a time into L1, for many.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from numba.core import types
from numba.core.types.containers import UniTuple

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.emit import FLOATS, WORDS
from headrace.kernels.cpu.codegen.jit import (
    Builder,
    Context,
    Definition,
    Type,
    Value,
    ceil_div,
    inline,
    native,
    primitive,
)
from headrace.kernels.cpu.codegen.pointers import Bytes, Floats, as_floats
from headrace.kernels.cpu.codegen.vector import VECTOR, Vector, broadcast, fma, load, prefetch, store
from headrace.kernels.cpu.ops import fp8, mxfp4
from headrace.kernels.cpu.ops.packing import FP8, MXFP4, GroupedPanels
from headrace.kernels.cpu.target import LANES, PANEL

Header: TypeAlias = Any  # native code only: the factor and the addend of the low codes, then of the high ones

QUAD = 4
FEW_ROWS = 4  # their sums and a header fill 16 registers
_ZERO_BITS = 31
_PREFETCH_BYTES = 1024


@inline
def header_bytes(kind: int) -> int:
    return PANEL if kind == MXFP4 else 4 * PANEL


@inline
def group_bytes(group_size: int, kind: int) -> int:
    return header_bytes(kind) + column_offset(group_size, kind)


@inline
def column_offset(column: int, kind: int) -> int:
    """From the end of a header to that column's first byte."""
    return column * PANEL if kind == FP8 else column // QUAD * QUAD * LANES + column % QUAD


@primitive
def _kind_of_codes(_: Context, panels: Type) -> Definition:
    """A constant, so that no loop tests it."""
    return types.int64(panels), lambda *_: emit.I64(panels.kind.codes)


def _vectors(count: int, source: Type, body: Callable[[Builder, Value], list[Value]]) -> Definition:
    result = UniTuple(VECTOR, count)
    return result(source), lambda context, builder, _, args: context.make_tuple(builder, result, body(builder, *args))


@primitive
def _load_scales_and_zeros(_: Context, group: Type) -> Definition:
    def body(builder: Builder, group: Value) -> list[Value]:
        header = []
        for side in range(2):
            words = emit.load(builder, builder.gep(group, [emit.I64(side * 4 * LANES)]), WORDS)
            scale = builder.bitcast(builder.and_(words, emit.words(~_ZERO_BITS)), FLOATS)
            zero = builder.and_(words, emit.words(_ZERO_BITS))
            offset = builder.fmul(builder.sitofp(builder.sub(WORDS(None), zero), FLOATS), scale)
            header += [builder.fmul(scale, FLOATS([16.0**-side] * LANES)), offset]
        return header

    return _vectors(4, group, body)


@primitive
def _load_codes(_: Context, step: Type) -> Definition:
    def body(builder: Builder, step: Value) -> list[Value]:
        words = emit.load(builder, step, WORDS)
        return [builder.sitofp(builder.and_(words, emit.words(mask)), FLOATS) for mask in (0x0F, 0xF0)]

    return _vectors(2, step, body)


@inline
def _load_header(group: Bytes, kind: int) -> Header:
    nothing = broadcast(0.0)
    if kind == FP8:
        return load(as_floats(group)), nothing, load(as_floats(group) + LANES), nothing
    if kind == MXFP4:
        return mxfp4.load_factors(group), nothing, mxfp4.load_factors(group + LANES), nothing
    return _load_scales_and_zeros(group)


@inline
def _widen(step: Bytes, header: Header, kind: int) -> tuple[Vector, Vector]:
    if kind == FP8:
        return fp8.load_codes(step) * header[0], fp8.load_codes(step + LANES) * header[2]
    if kind == MXFP4:
        return mxfp4.load_low_codes(step) * header[0], mxfp4.load_high_codes(step) * header[2]
    low, high = _load_codes(step)
    return fma(low, header[0], header[1]), fma(high, header[2], header[3])


@inline
def _add_products(x: float, weights: tuple[Vector, Vector], sums: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    return fma(x, weights[0], sums[0]), fma(x, weights[1], sums[1])


@inline
def _store_step(out: Floats, step: tuple[Vector, Vector]) -> None:
    store(out, step[0])
    store(out + LANES, step[1])


@native
def sum_one_row(x: Floats, columns: int, group_size: int, first: GroupedPanels, second: Bytes, sums: Floats) -> None:
    """Two panels at once, for enough independent sums to hide an FMA's latency. `sums` is [2, PANEL]."""
    kind = _kind_of_codes(first)
    first_sums = second_sums = broadcast(0.0), broadcast(0.0)
    for _ in range(columns // group_size):
        first_header, second_header = _load_header(first, kind), _load_header(second, kind)
        first, second = first + header_bytes(kind), second + header_bytes(kind)
        for _ in range(group_size // QUAD):
            prefetch(first + _PREFETCH_BYTES)
            prefetch(second + _PREFETCH_BYTES)
            for k in range(QUAD):
                at = column_offset(k, kind)
                first_sums = _add_products(x[k], _widen(first + at, first_header, kind), first_sums)
                second_sums = _add_products(x[k], _widen(second + at, second_header, kind), second_sums)
            x, first, second = x + QUAD, first + column_offset(QUAD, kind), second + column_offset(QUAD, kind)
    _store_step(sums, first_sums)
    _store_step(sums + PANEL, second_sums)


@native
def sum_few_rows(x: Floats, rows: int, columns: int, group_size: int, panel: GroupedPanels, sums: Floats) -> None:
    """`sums` is [FEW_ROWS, PANEL]. Fewer rows would only wait on their FMAs, so the last one is repeated."""
    kind = _kind_of_codes(panel)
    x1, x2, x3 = x + columns, x + min(2, rows - 1) * columns, x + (rows - 1) * columns
    sums0 = sums1 = sums2 = sums3 = broadcast(0.0), broadcast(0.0)
    for group in range(columns // group_size):
        header, panel = _load_header(panel, kind), panel + header_bytes(kind)
        for first in range(group * group_size, (group + 1) * group_size, QUAD):
            prefetch(panel + _PREFETCH_BYTES)
            for index in range(QUAD):
                k, weights = first + index, _widen(panel + column_offset(index, kind), header, kind)
                sums0, sums1 = _add_products(x[k], weights, sums0), _add_products(x1[k], weights, sums1)
                sums2, sums3 = _add_products(x2[k], weights, sums2), _add_products(x3[k], weights, sums3)
            panel = panel + column_offset(QUAD, kind)
    _store_step(sums, sums0)
    _store_step(sums + PANEL, sums1)
    _store_step(sums + 2 * PANEL, sums2)
    _store_step(sums + 3 * PANEL, sums3)


@native
def widen_piece(panel: GroupedPanels, group_size: int, start: int, depth: int, ahead: Bytes, out: Floats) -> None:
    """Write the panel's columns from `start` on as float32 steps, and prefetch as long a piece at `ahead`."""
    kind = _kind_of_codes(panel)
    ahead_step = ceil_div(group_bytes(group_size, kind), group_size)
    for index in range(start // group_size, ceil_div(start + depth, group_size)):
        group, first = panel + index * group_bytes(group_size, kind), index * group_size
        header = _load_header(group, kind)
        for k in range(max(start - first, 0), min(start + depth - first, group_size)):
            prefetch(ahead)
            _store_step(out, _widen(group + header_bytes(kind) + column_offset(k, kind), header, kind))
            ahead, out = ahead + ahead_step, out + PANEL

"""The register tile: the inner loop of the linear layers and of both halves of attention.

    sums[row, column] += x[row, k] * weights[k, column]    for k = 0, 1, ... depth - 1

Every sum is one chain of FMAs in the order of k. So its bits depend neither on the tile's shape, nor on
its neighbours, nor on where the chain was interrupted: this is what makes the kernels batch-invariant.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import cgutils, types

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I64
from headrace.kernels.cpu.formats import Widen
from headrace.kernels.cpu.jit import Builder, Context, Definition, Type, Value, primitive
from headrace.kernels.cpu.target import LANES, TILE_ROWS


class _Walk(NamedTuple):
    """Pointers that advance together as k does."""

    stride: Value
    pointers: list[Value]

    def at(self, builder: Builder, k: Value) -> list[Value]:
        return [_offset(builder, pointer, self.stride, k) for pointer in self.pointers]

    def moved(self, builder: Builder, stride: Value, count: Value) -> "_Walk":
        return _Walk(self.stride, [_offset(builder, pointer, stride, count) for pointer in self.pointers])


def define_tile(most_rows: int, *widens: Widen, variable_stride: bool = False) -> Callable[..., Any]:
    """Return the primitive `tile(shape, x, weights, ahead, sums, pages)`. Strides count a pointer's own elements.

    shape    (which of `widens`, rows, depth)
    x        (pointer, stride of a row, stride of k)
    weights  (stride of k, pointer, ...): side by side, as many of the pointers as the registers have room for
    ahead    (stride of k, pointer, ...): for each of those, memory to prefetch along the way
    sums     (pointer, stride of a row, whether to go on from what is there rather than from zero)
    pages    (), or (count, stride of a page, page numbers for `weights`, for `ahead`): `depth` steps in each page

    With `variable_stride`, each row of x gets its own register, or LLVM would add up their addresses at every k.
    """

    def tile(_: Context, shape: Type, x: Type, weights: Type, ahead: Type, sums: Type, pages: Type) -> Definition:
        def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
            (choice, rows, depth), (first, row_stride, k_stride), *rest = (
                cgutils.unpack_tuple(builder, arg) for arg in args
            )
            for index, widen in enumerate(widens):
                for height in range(1, most_rows + 1):
                    with emit.when_equal(builder, choice, index), emit.when_equal(builder, rows, height):
                        starts = [_offset(builder, first, row_stride, I64(row)) for row in range(height)]
                        if variable_stride:
                            starts = [emit.opaque(builder, start) for start in starts]
                        _emit_tile(builder, widen, depth, _Walk(k_stride, starts), *rest)

        return types.void(shape, x, weights, ahead, sums, pages), body

    return primitive(tile)


def _offset(builder: Builder, pointer: Value, stride: Value, count: Value) -> Value:
    return builder.gep(pointer, [builder.mul(stride, count)])


def _emit_tile(
    builder: Builder,
    widen: Widen,
    depth: Value,
    x: _Walk,
    weights: list[Value],
    ahead: list[Value],
    sums: list[Value],
    pages: list[Value],
) -> None:
    vectors_each = len(widen(builder, weights[1]))  # LLVM drops these loads
    room = 2 * TILE_ROWS // (len(x.pointers) * vectors_each)
    sources = _Walk(weights[0], weights[1:][:room])
    upcoming = _Walk(ahead[0], ahead[1:][: len(sources.pointers)])
    width = len(sources.pointers) * vectors_each
    registers = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(width)] for _ in x.pointers]
    homes = [
        (register, builder.gep(_offset(builder, sums[0], sums[1], I64(row)), [I64(column * LANES)]))
        for row, row_registers in enumerate(registers)
        for column, register in enumerate(row_registers)
    ]

    with builder.if_then(sums[2]):
        for register, home in homes:
            builder.store(emit.load(builder, home), register)
    if pages:
        count, page_stride, *tables = pages
        with cgutils.for_range(builder, count) as loop:
            page, next_page = (builder.sext(builder.load(builder.gep(table, [loop.index])), I64) for table in tables)
            x = x.moved(builder, x.stride, builder.mul(depth, loop.index))
            sources = sources.moved(builder, page_stride, page)
            _emit_steps(builder, widen, depth, x, sources, upcoming.moved(builder, page_stride, next_page), registers)
    else:
        _emit_steps(builder, widen, depth, x, sources, upcoming, registers)
    for register, home in homes:
        emit.store(builder, home, builder.load(register))


def _emit_steps(
    builder: Builder, widen: Widen, depth: Value, x: _Walk, weights: _Walk, ahead: _Walk, registers: list[list[Value]]
) -> None:
    with cgutils.for_range(builder, depth) as loop:
        for pointer in ahead.at(builder, loop.index):
            emit.prefetch(builder, pointer)
        for index, step in enumerate(weights.at(builder, loop.index)):
            vectors = widen(builder, step)
            for element, row_registers in zip(x.at(builder, loop.index), registers, strict=True):
                factor = emit.splat(builder, builder.load(element))
                for vector, register in zip(vectors, row_registers[index * len(vectors) :], strict=False):
                    builder.store(emit.fma(builder, factor, vector, builder.load(register)), register)

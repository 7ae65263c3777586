"""The register tile: the inner loop of the linear layers and of both halves of attention.

    sums[row, column] += x[row, k] * weights[k, column]    for k = 0, 1, ... depth - 1

Every sum is one chain of FMAs in the order of k. So its bits depend neither on the tile's shape, nor on
its neighbours, nor on where the chain was interrupted: this is what makes the kernels batch-invariant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba.core import cgutils, types

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I64
from headrace.kernels.cpu.formats import Widen
from headrace.kernels.cpu.jit import Builder, Context, Definition, Type, Value, primitive
from headrace.kernels.cpu.target import LANES, TILE_ROWS


def define_tile(most_rows: int, *widens: Widen, variable_stride: bool = False) -> Callable[..., Any]:
    """Return the primitive `tile(shape, x, weights, ahead, sums)`. Strides count the pointer's own elements.

    shape    (which of `widens`, rows, depth)
    x        (pointer, stride of a row, stride of k)
    weights  (stride of k, pointer, ...): side by side, as many of the pointers as the registers have room for
    ahead    (stride of k, pointer, ...): for each of those, memory to prefetch along the way
    sums     (pointer, stride of a row, whether to go on from what is there rather than from zero)

    With `variable_stride`, each row of x gets its own register, or LLVM would add up their addresses at every k.
    """

    def tile(_: Context, shape: Type, x: Type, weights: Type, ahead: Type, sums: Type) -> Definition:
        def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
            (choice, rows, depth), (first, row_stride, k_stride), *operands = (
                cgutils.unpack_tuple(builder, arg) for arg in args
            )
            for index, widen in enumerate(widens):
                with emit.when_equal(builder, choice, index):
                    for height in range(1, most_rows + 1):
                        with emit.when_equal(builder, rows, height):
                            starts = [_offset(builder, first, row_stride, I64(row)) for row in range(height)]
                            if variable_stride:
                                starts = [emit.opaque(builder, start) for start in starts]
                            _emit_tile(builder, widen, depth, starts, k_stride, *operands)

        return types.void(shape, x, weights, ahead, sums), body

    return primitive(tile)


def _offset(builder: Builder, pointer: Value, stride: Value, count: Value) -> Value:
    return builder.gep(pointer, [builder.mul(stride, count)])


def _emit_tile(
    builder: Builder,
    widen: Widen,
    depth: Value,
    x_rows: list[Value],
    x_stride: Value,
    weights: list[Value],
    ahead: list[Value],
    sums: list[Value],
) -> None:
    height, offset = len(x_rows), partial(_offset, builder)
    vectors_each = len(widen(builder, weights[1]))  # LLVM drops these loads
    sources = weights[1:][: 2 * TILE_ROWS // (height * vectors_each)]
    width = len(sources) * vectors_each
    registers = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(width)] for _ in range(height)]

    def homes() -> list[tuple[Value, Value]]:
        return [
            (register, builder.gep(offset(sums[0], sums[1], I64(row)), [I64(column * LANES)]))
            for row in range(height)
            for column, register in enumerate(registers[row])
        ]

    with builder.if_then(sums[2]):
        for register, home in homes():
            builder.store(emit.load(builder, home), register)
    with cgutils.for_range(builder, depth) as loop:
        for pointer in ahead[1:][: len(sources)]:
            emit.prefetch(builder, offset(pointer, ahead[0], loop.index))
        for index, source in enumerate(sources):
            vectors = widen(builder, offset(source, weights[0], loop.index))
            for x_row, row_registers in zip(x_rows, registers, strict=True):
                factor = emit.splat(builder, builder.load(offset(x_row, x_stride, loop.index)))
                for vector, register in zip(vectors, row_registers[index * vectors_each :], strict=False):
                    builder.store(emit.fma(builder, factor, vector, builder.load(register)), register)
    for register, home in homes():
        emit.store(builder, home, builder.load(register))

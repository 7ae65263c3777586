"""The register tile: the inner loop of the linear layers and of both halves of attention.

    sums[row, column] += x[row, k] * weights[k, column]    for k = 0, 1, ... depth - 1

Every sum is one chain of FMAs in the order of k. So its bits depend neither on the tile's shape, nor on
its neighbours, nor on where the chain was interrupted: this is what makes the kernels batch-invariant.
"""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I64
from headrace.kernels.cpu.formats import Widen
from headrace.kernels.cpu.jit import Builder, Context, Definition, Type, Value, primitive
from headrace.kernels.cpu.target import LANES


def define_tile(most_rows: int, *widens: Widen) -> Callable[..., Any]:
    """Return the primitive `tile(shape, x, weights, ahead, sums)`. Strides count the pointer's own elements.

    shape    (which of `widens`, rows, depth)
    x        (pointer, stride of a row, stride of k)
    weights  (stride of k, pointer, ...): the vectors of all the pointers lie side by side in the tile
    ahead    (stride of k, pointer, ...): memory to prefetch along the way
    sums     (pointer, stride of a row, whether to go on from what is there rather than from zero)
    """

    def tile(_: Context, shape: Type, x: Type, weights: Type, ahead: Type, sums: Type) -> Definition:
        def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
            (choice, rows, depth), *operands = (cgutils.unpack_tuple(builder, arg) for arg in args)
            for index, widen in enumerate(widens):
                with emit.when_equal(builder, choice, index):
                    for height in range(1, most_rows + 1):
                        with emit.when_equal(builder, rows, height):
                            _emit_tile(builder, widen, height, depth, *operands)

        return types.void(shape, x, weights, ahead, sums), body

    return primitive(tile)


def _emit_tile(
    builder: Builder,
    widen: Widen,
    height: int,
    depth: Value,
    x: list[Value],
    weights: list[Value],
    ahead: list[Value],
    sums: list[Value],
) -> None:
    def offset(pointer: Value, stride: Value, count: Value) -> Value:
        return builder.gep(pointer, [builder.mul(stride, count)])

    def weights_at(k: Value) -> list[Value]:
        return [vector for pointer in weights[1:] for vector in widen(builder, offset(pointer, weights[0], k))]

    width = len(weights_at(I64(0)))  # LLVM drops these loads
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
        for pointer in ahead[1:]:
            emit.prefetch(builder, offset(pointer, ahead[0], loop.index))
        vectors, column = weights_at(loop.index), offset(x[0], x[2], loop.index)
        for row in range(height):
            factor = emit.splat(builder, builder.load(offset(column, x[1], I64(row))))
            for vector, register in zip(vectors, registers[row], strict=True):
                builder.store(emit.fma(builder, factor, vector, builder.load(register)), register)
    for register, home in homes():
        emit.store(builder, home, builder.load(register))

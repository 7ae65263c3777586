"""AMX's eight matrix registers and their instructions, and the same in memory for any other processor.

Every register has ROWS rows, whatever the batch. One of inputs holds ROWS pairs of each of ROWS tokens. One of weights
has a row for each of those pairs, and one of sums a row for each token; both have a word for each of LANES outputs.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.emit import FLOATS, I8, I32, I64, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Value
from headrace.kernels.cpu.codegen.pair_dots import add_product, flushed, widen_pairs
from headrace.kernels.cpu.target import LANES

ROWS = 16
SUMS, INPUTS, WEIGHTS = range(4), range(4, 6), range(6, 8)  # what each register is for

_ROW_WORDS = tuple(ROWS if register in INPUTS else LANES for register in range(8))
# Palette 1, then for each of 16 possible registers the bytes of a row, and then for each its rows.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *(4 * words for words in _ROW_WORDS), *[ROWS] * 8)
_EMULATED_TOGETHER = 4  # rows, so that their chains of additions overlap


class NativeAmx:
    """Pointers are to bytes, and strides count them."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    @contextmanager
    def configured(self) -> Iterator[None]:
        """The configuration belongs to a thread, and other libraries may change it, so each use sets its own."""
        content = cgutils.make_bytearray(_CONFIGURATION)
        configuration = cgutils.global_constant(self._builder.module, "amx_configuration", content)
        self._call("ldtilecfg", self._builder.bitcast(configuration, cgutils.voidptr_t))
        yield
        self._call("tilerelease")

    def load(self, register: int, pointer: Value, stride: int) -> None:
        self._call("tileloadd64", I8(register), pointer, I64(stride))

    def store(self, register: int, pointer: Value, stride: int) -> None:
        self._call("tilestored64", I8(register), pointer, I64(stride))

    def multiply(self, sums: int, inputs: int, weights: int) -> None:
        self._call("tdpbf16ps", I8(sums), I8(inputs), I8(weights))

    def _call(self, name: str, *arguments: Value) -> None:
        emit.call(self._builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


class EmulatedAmx:
    """`NativeAmx`, with the arithmetic of Intel's manual."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._registers = [cgutils.alloca_once(builder, I32, size=ROWS * words) for words in _ROW_WORDS]

    @contextmanager
    def configured(self) -> Iterator[None]:
        yield

    def load(self, register: int, pointer: Value, stride: int) -> None:
        builder, whole_row = self._builder, ir.VectorType(I32, _ROW_WORDS[register])
        with cgutils.for_range(builder, I64(ROWS)) as row:
            source = builder.gep(pointer, [builder.mul(row.index, I64(stride))])
            emit.store(builder, self._row(register, row.index), emit.load(builder, source, whole_row))

    def store(self, register: int, pointer: Value, stride: int) -> None:
        builder, whole_row = self._builder, ir.VectorType(I32, _ROW_WORDS[register])
        with cgutils.for_range(builder, I64(ROWS)) as row:
            target = builder.gep(pointer, [builder.mul(row.index, I64(stride))])
            emit.store(builder, target, emit.load(builder, self._row(register, row.index), whole_row))

    def multiply(self, sums: int, inputs: int, weights: int) -> None:
        """The even inputs' products are summed from zero, and so are the odd ones'. Their total joins the old sum."""
        builder = self._builder
        with cgutils.for_range_slice(builder, I64(0), I64(ROWS), I64(_EMULATED_TOGETHER)) as (first, _):
            rows = [builder.add(first, I64(row)) for row in range(_EMULATED_TOGETHER)]
            partials = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in rows]
            with cgutils.for_range(builder, I64(ROWS)) as pair:
                factors = widen_pairs(builder, emit.load(builder, self._row(weights, pair.index), WORDS))
                for row, even_and_odd in zip(rows, partials, strict=True):
                    x = emit.splat(builder, builder.load(builder.gep(self._row(inputs, row), [pair.index])))
                    for partial, left, right in zip(even_and_odd, widen_pairs(builder, x), factors, strict=True):
                        builder.store(add_product(builder, builder.load(partial), left, right), partial)
            for row, (even, odd) in zip(rows, partials, strict=True):
                total, home = (
                    flushed(builder, builder.fadd(builder.load(even), builder.load(odd))),
                    self._row(sums, row),
                )
                emit.store(builder, home, flushed(builder, builder.fadd(emit.load(builder, home), total)))

    def _row(self, register: int, row: Value) -> Value:
        return self._builder.gep(self._registers[register], [self._builder.mul(row, I64(_ROW_WORDS[register]))])

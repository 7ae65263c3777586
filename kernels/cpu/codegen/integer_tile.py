"""The inner loop of integer layers, emitted for one format.

A panel is a run of blocks, and has two sides of LANES outputs. A block is the header of each side, with its scales and
floors, and then its groups. A group has, for each side, the multipliers, the floors' multipliers and the codes.
Codes go in quads: word i of a quad holds four neighbouring codes of output i, a byte each. Quads narrower than a byte
share words, in the `planes` of their format.

A side's group is unpacked into registers once, and serves all rows. Its dot products are exact integers, and a row's
groups are added in their order, so a result has the same bits among any rows.
"""

import itertools
from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.dots import dot, takes_nibbles
from headrace.kernels.cpu.codegen.emit import BYTES, FLOATS, I8, I32, I64, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Type, Value
from headrace.kernels.cpu.target import BYTE_LOOKUP, CACHE_LINE, HAS_BYTE_LOOKUP, IS_X86, LANES
from headrace.kernels.integer_weights import GROUP, TABLES, IntegerFormat

QUADS = GROUP // 4
# A record is a row's group of inputs: GROUP int8, then as float32 their unit, their sum, and the sum of each half.
UNIT, SUM, HALF_SUMS = range(GROUP // 4, GROUP // 4 + 3)
RECORD_BYTES = GROUP + 16
MOST_ROWS = 64  # in one call: their records of a group, their dot products and their sums stay in L1

_PREFETCH_BYTES = 1024


def planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each part of a code. A plane takes as many words as it is wide."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:index]), width) for index, width in enumerate(widths)]


def emit_tile(builder: Builder, format: IntegerFormat, arguments: Sequence[Value]) -> None:
    """sums[panel, row, output] += the products of some groups. Arguments are int64, and strides count bytes."""
    records, group_stride, rows, weights, panel_stride, panels, first_group, num_groups, sums = arguments
    records, weights, sums = (builder.inttoptr(each, I8.as_pointer()) for each in (records, weights, sums))
    header_bytes = LANES * format.header_bytes
    group_bytes = LANES * (format.multiplier_bytes + 4 * format.bits)

    by_nibbles, by_halves = takes_nibbles(_largest_code(format)), format.step == GROUP // 2
    num_passes, largest = 1 + (by_nibbles or by_halves), 15 if by_nibbles else _largest_code(format)
    dots = cgutils.alloca_once(builder, WORDS, size=MOST_ROWS * 2 * num_passes)

    def moved(pointer: Value, count: Value, stride: Value | int) -> Value:
        return builder.gep(pointer, [builder.mul(count, I64(stride) if isinstance(stride, int) else stride)])

    def dot_of(row: Value, side: int, part: int) -> Value:
        return _at(builder, moved(dots, row, 2 * num_passes), side * num_passes + part)

    with cgutils.for_range(builder, num_groups) as groups:
        index, per_block = builder.add(first_group, groups.index), I64(format.block // GROUP)
        first_block = moved(weights, builder.udiv(index, per_block), 2 * LANES * format.block_bytes)
        first_record = moved(records, groups.index, group_stride)
        with cgutils.for_range(builder, panels) as panel:
            block = moved(first_block, panel.index, panel_stride)
            group = moved(_at(builder, block, 2 * header_bytes), builder.urem(index, per_block), 2 * group_bytes)
            for start in range(0, 2 * (group_bytes + header_bytes * (format.block == GROUP)), CACHE_LINE):
                emit.prefetch(builder, _at(builder, group, _PREFETCH_BYTES + start))
            sides = [
                _Group(
                    builder, format, _at(builder, block, side * header_bytes), _at(builder, group, side * group_bytes)
                )
                for side in range(2)
            ]
            # Integers and floats have loops of their own, since on AMD they slow each other down in one.
            for side, part in itertools.product(range(2), range(num_passes)):
                quads = range(part * QUADS // 2, (part + 1) * QUADS // 2) if by_halves else range(QUADS)
                codes = [sides[side].codes(quad) for quad in quads]
                codes = [_nibbles(builder, each, part) for each in codes] if by_nibbles else codes
                with cgutils.for_range(builder, rows) as row:
                    record = moved(first_record, row.index, RECORD_BYTES)
                    inputs = [_field(builder, record, quad, I32) for quad in quads]
                    builder.store(dot(builder, codes, inputs, largest), dot_of(row.index, side, part))
            scalings = [side.scaling() for side in sides]
            first_sums = moved(sums, builder.mul(panel.index, rows), 8 * LANES)
            with cgutils.for_range(builder, rows) as row:
                record = moved(first_record, row.index, RECORD_BYTES)
                fields = {place: _field(builder, record, place) for place in (UNIT, SUM, HALF_SUMS, HALF_SUMS + 1)}
                for side, scaling in enumerate(scalings):
                    home = _at(builder, moved(first_sums, row.index, 8 * LANES), side * 4 * LANES)
                    own = [builder.load(dot_of(row.index, side, part)) for part in range(num_passes)]
                    own = [builder.add(own[0], builder.shl(own[1], emit.words(4)))] if by_nibbles else own
                    products = _scaled(builder, own, scaling, fields)
                    emit.store(builder, home, emit.fma(builder, products, fields[UNIT], emit.load(builder, home)))


def _largest_code(format: IntegerFormat) -> int:
    return max(TABLES[format.table]) + _zero(format) if format.table else int(2**format.bits - 1)


def _zero(format: IntegerFormat) -> int:
    """A table's values are moved up, since x86 multiplies unsigned codes."""
    return -min(TABLES[format.table]) if format.table else format.zero


def _nibbles(builder: Builder, codes: Value, which: int) -> Value:
    return builder.and_(builder.lshr(codes, emit.words(4 * which)), emit.words(0x0F0F0F0F))


def _field(builder: Builder, record: Value, place: int, kind: Type = FLOATS.element) -> Value:
    return emit.splat(builder, builder.load(builder.bitcast(_at(builder, record, 4 * place), kind.as_pointer())))


def _scaled(builder: Builder, dots: list[Value], scaling: list[tuple[Value, Value]], fields: dict[int, Value]) -> Value:
    """A group's products, in units of the row's inputs."""
    is_whole, total = len(scaling) == 1, None
    for half, (products, (factor, offset)) in enumerate(zip(dots, scaling, strict=True)):
        input_sum = fields[SUM if is_whole else HALF_SUMS + half]
        total = builder.fmul(offset, input_sum) if total is None else emit.fma(builder, offset, input_sum, total)
        total = emit.fma(builder, builder.sitofp(products, FLOATS), factor, total)
    return total


class _Group:
    """Reads one side's group into registers."""

    def __init__(self, builder: Builder, format: IntegerFormat, header: Value, group: Value) -> None:
        self._builder, self._format, self._header, self._group = builder, format, header, group

    def codes(self, quad: int) -> Value:
        """Unsigned, a byte each."""
        builder, format, codes = self._builder, self._format, WORDS(None)
        for lowest, width in planes(format.bits):
            word, place = divmod(quad * width, 8)
            start = LANES * (format.multiplier_bytes + 4 * (lowest + word))
            part = emit.load(builder, _at(builder, self._group, start), WORDS)
            if width < 8:
                shift = builder.lshr if place >= lowest else builder.shl
                mask = (2**width - 1 << lowest) * 0x01010101
                part = builder.and_(shift(part, emit.words(abs(place - lowest))), emit.words(mask))
            codes = builder.or_(codes, part)
        return (
            self._look_up(codes, [value + _zero(format) for value in TABLES[format.table]]) if format.table else codes
        )

    def scaling(self) -> list[tuple[Value, Value]]:
        """For the group or each half of it, a factor and an offset: weight = factor * code + offset."""
        builder, format, header = self._builder, self._format, self._header
        steps = GROUP // (format.step or GROUP)
        scale = self._exponents(header) if format.has_exponents else emit.load_halves(builder, header)
        factors = self._multiplied(scale, self._group, steps) if format.step else [scale]
        if not format.has_floors:
            return [(factor, builder.fmul(factor, FLOATS([-_zero(format)] * LANES))) for factor in factors]
        floor = builder.fneg(emit.load_halves(builder, _at(builder, header, 2 * LANES)))
        offsets = self._multiplied(floor, _at(builder, self._group, steps * LANES), steps) if format.step else [floor]
        return list(zip(factors, offsets, strict=True))

    def _look_up(self, quad: Value, table: list[int]) -> Value:
        builder, entries = self._builder, BYTES(table * (LANES // 4))
        codes = builder.bitcast(quad, BYTES)
        if HAS_BYTE_LOOKUP or not IS_X86:
            name = f"llvm.x86.{BYTE_LOOKUP}" if IS_X86 else "llvm.aarch64.neon.tbl1.v16i8"
            return builder.bitcast(emit.call(builder, name, BYTES, entries, codes), WORDS)
        found = BYTES(None)
        for code, entry in enumerate(table):
            is_it = builder.icmp_unsigned("==", codes, BYTES([code] * 4 * LANES))
            found = builder.select(is_it, BYTES([entry] * 4 * LANES), found)
        return builder.bitcast(found, WORDS)

    def _exponents(self, header: Value) -> Value:
        """A scale too small for a normal float32 counts as 0."""
        builder = self._builder
        stored = builder.zext(emit.load(builder, header, ir.VectorType(I8, LANES)), WORDS)
        lowered = builder.sub(stored, builder.zext(builder.icmp_unsigned("!=", stored, WORDS(None)), WORDS))
        return builder.bitcast(builder.shl(lowered, emit.words(23)), FLOATS)

    def _multiplied(self, scale: Value, multipliers: Value, steps: int) -> list[Value]:
        builder, stored = self._builder, ir.VectorType(I8, LANES)
        loaded = [emit.load(builder, _at(builder, multipliers, step * LANES), stored) for step in range(steps)]
        return [builder.fmul(scale, builder.sitofp(each, FLOATS)) for each in loaded]


def _at(builder: Builder, pointer: Value, offset: int) -> Value:
    return builder.gep(pointer, [I64(offset)])

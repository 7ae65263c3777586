"""The inner loop of bfloat16 layers, emitted for one multiplier.

Inputs go in groups of GROUP, which is what one AMX instruction takes. A record is one row's group, and the records of
a group lie row after row. A panel is a run of steps, one for each pair of inputs, and a step has a word for each of the
panel's outputs, with that output's two weights.

A row's groups are added in their order, by the same instruction for one row as for many. So a result has the same bits
among any rows, and wherever the run of groups is interrupted.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from numba.core import cgutils

from headrace.kernels.bfloat16_matmuls import Multiplier
from headrace.kernels.cpu.codegen import amx, emit
from headrace.kernels.cpu.codegen.emit import I8, I32, I64, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Value
from headrace.kernels.cpu.codegen.pair_dots import emulated_dots, native_dots
from headrace.kernels.cpu.target import CACHE_LINE, LANES, PANEL, TILE_ROWS

GROUP = 2 * amx.ROWS
RECORD_BYTES = 2 * GROUP
STEP_BYTES = 4 * PANEL  # and those of a row's sums of one panel
GROUP_BYTES = GROUP // 2 * STEP_BYTES
MOST_ROWS = 128  # in one call
PANEL_SUMS = MOST_ROWS * PANEL  # from one panel's sums to the next one's
# AMX works on whole registers, so it reads the records of up to so many rows too many. Their sums mean nothing.
SPARE_ROWS = amx.ROWS - 1

_LEAD_BYTES = 4096


def few_rows(multiplier: Multiplier) -> int:
    """So many rows leave registers for a second panel. They are bound by memory, which two streams use better."""
    return amx.ROWS if multiplier.instructions == "amx" else TILE_ROWS // 2


def emit_tile(builder: Builder, multiplier: Multiplier, arguments: Sequence[Value]) -> None:
    """sums[row, output] += the products of some groups of a panel. Arguments are int64, and strides count bytes.

    With `few_rows` or fewer, the panel that lies `apart` from the first is multiplied too. With many, the weights at
    `ahead` are prefetched.
    """
    records, group_stride, rows, weights, apart, groups, ahead, sums = arguments
    records, weights, ahead, sums = (builder.inttoptr(at, I8.as_pointer()) for at in (records, weights, ahead, sums))
    form = (_MatrixForm if multiplier.instructions == "amx" else _VectorForm)(builder, multiplier.is_emulated)
    bands = _ceil_div(builder, rows, I64(form.band_rows))

    def multiply(first_band: Value, height: int, panels: list[Value], prefetched: list[Value], lines: Value) -> None:
        """Each group also prefetches so many cache lines from each pointer."""
        first_sums = _moved(builder, sums, first_band, form.band_rows * STEP_BYTES)
        first_record = _moved(builder, records, first_band, form.band_rows * RECORD_BYTES)
        columns = [(panel, 4 * LANES * side) for panel in range(len(panels)) for side in range(2)]
        homes = [
            [
                _at(builder, first_sums, band * form.band_rows * STEP_BYTES + 4 * PANEL_SUMS * p + at)
                for p, at in columns
            ]
            for band in range(height)
        ]
        with form.holding(homes), cgutils.for_range(builder, groups) as group:
            with cgutils.for_range(builder, lines) as line:
                count = builder.add(builder.mul(group.index, lines), line.index)
                for pointer in prefetched:
                    emit.prefetch(builder, _moved(builder, pointer, count, CACHE_LINE), is_soon=False)
            record = builder.gep(first_record, [builder.mul(group.index, group_stride)])
            steps = [_at(builder, _moved(builder, panels[p], group.index, GROUP_BYTES), at) for p, at in columns]
            form.add_group(
                [_at(builder, record, band * form.band_rows * RECORD_BYTES) for band in range(height)], steps
            )

    group_lines = I64(GROUP_BYTES // CACHE_LINE)
    is_few = builder.icmp_signed("<=", rows, I64(few_rows(multiplier)))
    with form.prepared(), builder.if_else(is_few) as (few, many):
        with few:
            both = [weights, builder.gep(weights, [apart])]
            for height in range(1, few_rows(multiplier) // form.band_rows + 1):
                with emit.when_equal(builder, bands, height):
                    multiply(I64(0), height, both, [_at(builder, each, _LEAD_BYTES) for each in both], group_lines)
        with many:
            # The bands are shared evenly among passes over the panel, and so is the prefetching of the next.
            passes = _ceil_div(builder, bands, I64(form.most_bands))
            lines = _ceil_div(builder, group_lines, passes)
            ahead = builder.select(builder.icmp_signed("==", passes, I64(1)), _at(builder, weights, _LEAD_BYTES), ahead)
            with cgutils.for_range(builder, passes) as turn:
                turns = turn.index, builder.add(turn.index, I64(1))
                first, end = (builder.udiv(builder.mul(each, bands), passes) for each in turns)
                share = _moved(builder, ahead, builder.mul(builder.mul(turn.index, groups), lines), CACHE_LINE)
                for height in range(1, form.most_bands + 1):
                    with emit.when_equal(builder, builder.sub(end, first), height):
                        multiply(first, height, [weights], [share], lines)


class _VectorForm:
    """AVX-512 BF16. A band is the rows that one register of sums covers, and a column is LANES outputs."""

    band_rows = 1
    most_bands = TILE_ROWS
    prepared = nullcontext

    def __init__(self, builder: Builder, is_emulated: bool) -> None:
        self._builder = builder
        self._dots = emulated_dots if is_emulated else native_dots
        self._sums: list[list[Value]] = []

    @contextmanager
    def holding(self, homes: list[list[Value]]) -> Iterator[None]:
        """`homes` has the address of the sums of each band and column."""
        builder = self._builder
        self._sums = [[cgutils.alloca_once_value(builder, emit.load(builder, at)) for at in band] for band in homes]
        yield
        for band, registers in zip(homes, self._sums, strict=True):
            for home, register in zip(band, registers, strict=True):
                emit.store(builder, home, builder.load(register))

    def add_group(self, records: list[Value], steps: list[Value]) -> None:
        """The first record of each band, and the first step of each column."""
        builder = self._builder
        with cgutils.for_range(builder, I64(GROUP // 2)) as pair:
            columns = [emit.load(builder, _moved(builder, step, pair.index, STEP_BYTES), WORDS) for step in steps]
            for record, registers in zip(records, self._sums, strict=True):
                x = emit.splat(builder, emit.load(builder, _moved(builder, record, pair.index, 4), I32))
                for column, register in zip(columns, registers, strict=True):
                    builder.store(self._dots(builder, builder.load(register), x, column), register)


class _MatrixForm:
    """The same with AMX."""

    band_rows = amx.ROWS
    most_bands = len(amx.INPUTS)

    def __init__(self, builder: Builder, is_emulated: bool) -> None:
        self._amx = amx.EmulatedAmx(builder) if is_emulated else amx.NativeAmx(builder)
        self.prepared = self._amx.configured

    @contextmanager
    def holding(self, homes: list[list[Value]]) -> Iterator[None]:
        held = list(zip(amx.SUMS, (home for band in homes for home in band), strict=False))
        for register, home in held:
            self._amx.load(register, home, STEP_BYTES)
        yield
        for register, home in held:
            self._amx.store(register, home, STEP_BYTES)

    def add_group(self, records: list[Value], steps: list[Value]) -> None:
        for register, record in zip(amx.INPUTS, records, strict=False):
            self._amx.load(register, record, RECORD_BYTES)
        for column, step in enumerate(steps):
            weights = amx.WEIGHTS[column % len(amx.WEIGHTS)]
            self._amx.load(weights, step, STEP_BYTES)
            for band in range(len(records)):
                self._amx.multiply(amx.SUMS[band * len(steps) + column], amx.INPUTS[band], weights)


def _at(builder: Builder, pointer: Value, num_bytes: int) -> Value:
    return builder.gep(pointer, [I64(num_bytes)])


def _moved(builder: Builder, pointer: Value, count: Value, stride: int) -> Value:
    return builder.gep(pointer, [builder.mul(count, I64(stride))])


def _ceil_div(builder: Builder, count: Value, size: Value) -> Value:
    return builder.udiv(builder.add(count, builder.sub(size, I64(1))), size)

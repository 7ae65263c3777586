"""int8 layers: their packing, and rounding a row of activations to int16 for integer dot products.

Sixteen bits leave room for a row's outliers, so one unit serves the whole row and a dot product is one exact sum.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import types

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.formats import INT8_PAIRS
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, ceil_div, native, primitive
from headrace.kernels.cpu.codegen.pointers import Floats, Longs, as_shorts
from headrace.kernels.cpu.codegen.vector import VECTOR, broadcast, fma, lane_max, lane_sum, load_up_to, maximum
from headrace.kernels.cpu.ops.packing import Pack, PackedMatrix, pack_biases, plan_packing
from headrace.kernels.cpu.ops.rowwise import task_rows
from headrace.kernels.cpu.pages import Arena
from headrace.kernels.cpu.target import LANES
from headrace.kernels.layer_weights import Int8Weight, Weight

MOST_UNITS = 32767  # in one activation
MOST_ROW_UNITS = 16e6  # in a whole row: times 127, that fits an int32
LEAST_UNIT = 1e-30
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class Round(NamedTuple):
    rows: Longs
    x: Floats
    pairs: Floats  # [rows, num_pairs]: the bits of two int16 each
    units: Floats  # [rows]
    width: int
    num_pairs: int


def count_pairs(width: int) -> int:
    """A row is padded with zeros to whole vectors."""
    return ceil_div(width, LANES) * LANES // 2


def plan_int8_packing(parts: Sequence[Int8Weight], arena: Arena) -> tuple[PackedMatrix, list[Pack]]:
    dense = []
    for part in parts:
        if part.codes.dtype != torch.int8 or part.codes.dim() != 2 or part.scales.shape != part.codes.shape[:1]:
            raise ValueError("expected int8 codes, [outputs, inputs], and one scale for each output")
        padding = 2 * count_pairs(part.codes.shape[1]) - part.codes.shape[1]
        codes = torch.nn.functional.pad(part.codes, (0, padding)) if padding else part.codes
        dense.append(Weight(codes.contiguous().view(torch.int16), part.bias))
    matrix, ops = plan_packing(dense, arena, INT8_PAIRS)
    return replace(matrix, scales=pack_biases([part.scales for part in parts], matrix.panels)), ops


@primitive
def _store_low_halves(_: Context, pointer: Type, vector: Type) -> Definition:
    def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
        halves = builder.trunc(builder.bitcast(args[1], emit.WORDS), ir.VectorType(ir.IntType(16), LANES))
        emit.store(builder, args[0], halves)

    return types.void(pointer, VECTOR), body


@primitive
def from_int32_bits(_: Context, vector: Type) -> Definition:
    def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return builder.sitofp(builder.bitcast(args[0], emit.WORDS), emit.FLOATS)

    return VECTOR(VECTOR), body


@native
def run_round(op: Round, task: int, scratch: Floats) -> None:
    for row in task_rows(op.rows, task):
        x, codes = op.x + row * op.width, as_shorts(op.pairs + row * op.num_pairs)
        peak = total = broadcast(0.0)
        for i in range(0, op.width, LANES):
            values = load_up_to(x + i, op.width - i, 0.0)
            sizes = maximum(values, 0.0 - values)
            peak, total = maximum(sizes, peak), total + sizes
        # A sum, not the larger of the two, so that a NaN reaches the outputs.
        op.units[row] = lane_max(peak) / MOST_UNITS + lane_sum(total) / MOST_ROW_UNITS + LEAST_UNIT
        per_unit = broadcast(1.0 / op.units[row])
        for i in range(0, op.width, LANES):
            _store_low_halves(codes + i, fma(load_up_to(x + i, op.width - i, 0.0), per_unit, ROUNDER))

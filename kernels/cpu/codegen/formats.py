"""How weights lie in memory, and how they are widened in registers.

A matrix is cut into panels of PANEL outputs. A panel is a run of steps, one for each input, and a step
holds that input's weight for each of the panel's outputs. A new format is an entry in FORMATS, whose kind
of pointer can `widen` its steps, and a way to write them in `packing`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba.core import types

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.emit import FLOATS, I32, I64, PAIRS, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, primitive
from headrace.kernels.cpu.codegen.pointers import Bytes, define_cast
from headrace.kernels.cpu.target import LANES, PANEL, WIDENS_FLOAT16


class Panels(Bytes):
    """Each format has a subclass, so that a kernel is compiled only for the formats that it meets."""

    @staticmethod
    def widen(builder: Builder, step: Value) -> list[Value]:
        """From a step's address to its vectors."""
        raise NotImplementedError


class Float32Panels(Panels):
    @staticmethod
    def widen(builder: Builder, step: Value) -> list[Value]:
        return _load_two(builder, step, FLOATS)


class Float16Panels(Panels):
    @staticmethod
    def widen(builder: Builder, step: Value) -> list[Value]:
        return [builder.fpext(half, FLOATS) for half in _load_two(builder, step, ir.VectorType(ir.HalfType(), LANES))]


class Bfloat16Panels(Panels):
    @staticmethod
    def widen(builder: Builder, step: Value) -> list[Value]:
        """A bfloat16 is the top half of a float32, so a shift and a mask split each pair."""
        pairs = emit.load(builder, step, WORDS)
        with builder.goto_entry_block():
            # LLVM turns a mask that it knows into a blend, which on AMD takes a quarter of the FMA throughput.
            top_half = emit.splat(builder, emit.opaque(builder, I32(-1 << 16)))
        halves = builder.shl(pairs, emit.words(16)), builder.and_(pairs, top_half)
        return [builder.bitcast(half, FLOATS) for half in halves]


class Int8PairPanels(Panels):
    @staticmethod
    def widen(builder: Builder, step: Value) -> list[Value]:
        return [builder.sext(codes, PAIRS) for codes in _load_two(builder, step, ir.VectorType(emit.I8, 2 * LANES))]


as_float32_panels = define_cast(Float32Panels)


def _load_two(builder: Builder, step: Value, vector: Type) -> list[Value]:
    first = builder.bitcast(step, vector.as_pointer())
    return [emit.load(builder, builder.gep(first, [I64(side)]), vector) for side in range(2)]


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    pointer: type[Panels]
    paired: bool = False  # outputs i and i + LANES are neighbours

    @property
    def step_bytes(self) -> int:
        return PANEL * self.dtype.itemsize


FORMATS = (
    Format(torch.float32, Float32Panels),
    Format(torch.bfloat16, Bfloat16Panels, paired=True),
    *([Format(torch.float16, Float16Panels)] if WIDENS_FLOAT16 else []),
    Format(torch.int16, Int8PairPanels),  # two neighbouring inputs count as one
)
INT8_PAIRS = len(FORMATS) - 1


def format_index(*dtypes: torch.dtype) -> int:
    """The narrowest format that holds all of these exactly."""
    if not set(dtypes) <= {torch.float32, torch.bfloat16, torch.float16}:
        raise ValueError(f"weights must be bfloat16, float16 or float32, not {', '.join(map(str, dtypes))}")
    return next((index for index, format in enumerate(FORMATS) if set(dtypes) == {format.dtype}), 0)


@primitive
def widen_step(_: Context, step: Type, out: Type) -> Definition:
    """Write a step's PANEL weights to `out`."""

    def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> None:
        for side, vector in enumerate(step.kind.widen(builder, args[0])):
            emit.store(builder, builder.gep(args[1], [I64(side * LANES)]), vector)

    return types.void(step, out), body

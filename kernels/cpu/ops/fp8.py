"""FP8 layers, in grouped panels like those that `int4` describes.

A group's header is a float32 scale for each of the PANEL outputs, and each of its columns is a byte for each.
"""

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.formats import format_index
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, ceil_div, primitive
from headrace.kernels.cpu.codegen.pointers import Op
from headrace.kernels.cpu.codegen.vector import VECTOR
from headrace.kernels.cpu.ops.packing import FP8, PackedMatrix, in_panels, pack_biases
from headrace.kernels.cpu.pages import Arena
from headrace.kernels.cpu.target import LANES, PANEL
from headrace.kernels.layer_rows import are_alike, row_chunks
from headrace.kernels.layer_weights import ByteWeight

_WIDENED_UNIT = 2**8  # the exponent of a float16 has a bias larger by 8


@primitive
def load_codes(_: Context, codes: Type) -> Definition:
    """LANES of them, over _WIDENED_UNIT: each becomes a float16 with the same sign, exponent and fraction."""

    def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        signed = builder.sext(emit.load(builder, args[0], ir.VectorType(emit.I8, LANES)), emit.SHORTS)
        halves = builder.and_(builder.shl(signed, emit.SHORTS([7] * LANES)), emit.SHORTS([~0x4000] * LANES))
        return emit.widen_halves(builder, halves)

    return VECTOR(codes), body


def plan_fp8_packing(parts: Sequence[ByteWeight], arena: Arena) -> tuple[PackedMatrix, list[Op]]:
    """The matrix is filled already, so there are no ops."""
    first, width = parts[0], PANEL // len(parts)
    (outputs, inputs), size = first.codes.shape, first.group_size
    if not all(are_alike(first, part) and part.codes.shape == first.codes.shape for part in parts):
        raise ValueError("the halves of a quantised gated layer must have the same shape and group size")
    if first.codes.dtype != torch.float8_e4m3fn or size % 4 or inputs % size:
        raise ValueError(f"expected FP8 codes in whole groups of a multiple of 4, got {first.codes.dtype} in {size}")
    panels, groups = ceil_div(outputs, width), inputs // size
    weights = arena.take(panels * groups * (4 + size) * PANEL)
    for chunks in zip(*(row_chunks(part, width) for part in parts), strict=True):
        rows = chunks[0][0]
        target = weights.view(panels, groups, -1)[rows.start // width : rows.stop // width]
        headers, columns = target.tensor_split([4 * PANEL], dim=2)
        headers.view(torch.float32).copy_(in_panels([part.scales * _WIDENED_UNIT for _, part in chunks]).mT)
        codes = in_panels([part.codes.view(torch.uint8) for _, part in chunks])
        columns.unflatten(2, (size, PANEL)).copy_(codes.unflatten(2, (groups, size)).permute(0, 2, 3, 1))
    bias, widened = pack_biases([part.bias for part in parts], panels), format_index(torch.float32)
    return PackedMatrix(weights, bias, widened, panels, outputs, inputs, len(parts) == 2, size, kind=FP8), []

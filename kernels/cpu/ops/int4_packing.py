"""Copying a group-quantised layer into panels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.formats import format_index
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Bytes, Floats, as_ints, as_shorts
from headrace.kernels.cpu.ops.int4 import QUAD, column_offset, group_bytes, header_bytes
from headrace.kernels.cpu.ops.packing import INT4, MXFP4, PackedMatrix, pack_biases
from headrace.kernels.cpu.pages import Arena
from headrace.kernels.cpu.target import LANES, PANEL
from headrace.kernels.layer_rows import are_alike
from headrace.kernels.layer_weights import MXFP4_GROUP, Int4Weight, Mxfp4Weight


class PackInt4(NamedTuple):
    """Fills `width` columns of every zeroed panel, from `first_column` on, with consecutive outputs."""

    codes: Bytes
    headers: Bytes  # [outputs, groups]: words, or for MXFP4 bytes
    target: Bytes
    outputs: int
    groups: int
    group_size: int
    kind: int
    first_column: int
    width: int


def plan_int4_packing(parts: Sequence[Int4Weight], arena: Arena) -> tuple[PackedMatrix, list[PackInt4]]:
    """An empty matrix and the ops that fill it. The parts, one layer or a gate and its up, share each panel."""
    _check(parts)
    matrix, ops = _plan(parts, [_headers(part) for part in parts], parts[0].group_size, arena)
    order = parts[0].order
    return replace(matrix, order=None if order is None else order.to(torch.int32, copy=True).contiguous()), ops


def plan_mxfp4_packing(parts: Sequence[Mxfp4Weight], arena: Arena) -> tuple[PackedMatrix, list[PackInt4]]:
    """Like `plan_int4_packing`."""
    outputs, groups = parts[0].exponents.shape
    for part in parts:
        shapes = part.codes.shape, part.exponents.shape
        if 0 in (outputs, groups) or shapes != ((outputs, groups * MXFP4_GROUP // 2), (outputs, groups)):
            raise ValueError(f"expected an exponent for every {MXFP4_GROUP} codes, in matrices of one shape")
        if part.exponents.dtype != torch.uint8:
            raise ValueError(f"exponents must be uint8, not {part.exponents.dtype}")
    return _plan(parts, [part.exponents.contiguous() for part in parts], MXFP4_GROUP, arena)


def _plan(
    parts: Sequence[Int4Weight | Mxfp4Weight], headers: Sequence[Tensor], group_size: int, arena: Arena
) -> tuple[PackedMatrix, list[PackInt4]]:
    (outputs, groups), kind = headers[0].shape, MXFP4 if isinstance(parts[0], Mxfp4Weight) else INT4
    width = PANEL // len(parts)
    panels = ceil_div(outputs, width)
    weights = arena.take(panels * groups * group_bytes(group_size, kind))
    ops = [
        PackInt4(
            Bytes(part.codes.contiguous()),
            Bytes(headers[side].view(-1).view(torch.uint8)),
            Bytes(weights),
            outputs,
            groups,
            group_size,
            kind,
            side * width,
            width,
        )
        for side, part in enumerate(parts)
    ]
    matrix = PackedMatrix(
        weights,
        pack_biases([part.bias for part in parts], panels),
        format_index(torch.float32),
        panels,
        outputs,
        groups * group_size,
        gated=len(parts) == 2,
        group_size=group_size,
        kind=kind,
    )
    return matrix, ops


def _headers(part: Int4Weight) -> Tensor:
    return part.scales.half().float().contiguous().view(torch.int32).bitwise_or_(part.zeros)


def _check(parts: Sequence[Int4Weight]) -> None:
    first = parts[0]
    outputs, columns = len(first.codes), 2 * first.codes.shape[1]
    if first.group_size < 1 or first.group_size % 32 or columns % first.group_size:
        raise ValueError(f"a group size must be a multiple of 32 that divides {columns}, not {first.group_size}")
    groups = (outputs, columns // first.group_size)
    for part in parts:
        if not are_alike(first, part):
            raise ValueError("the halves of a quantised gated layer must have the same group size and column order")
        if 0 in groups or (part.codes.shape, part.zeros.shape, part.scales.shape) != (
            first.codes.shape,
            groups,
            groups,
        ):
            raise ValueError(f"expected codes of {list(first.codes.shape)}, and zeros and scales of {list(groups)}")
    if first.order is not None and first.order.shape != (columns,):
        raise ValueError(f"expected an order of {columns} columns, got {list(first.order.shape)}")


@inline
def count_pack_int4(op: PackInt4) -> int:
    return ceil_div(op.outputs, op.width)


@native
def run_pack_int4(op: PackInt4, panel: int, scratch: Floats) -> None:
    for index in range(op.groups):
        group = op.target + (panel * op.groups + index) * group_bytes(op.group_size, op.kind)
        for row in range(min(op.width, op.outputs - panel * op.width)):
            column, stored = op.first_column + row, (panel * op.width + row) * op.groups + index
            if op.kind == MXFP4:
                group[column] = op.headers[stored]
            else:
                as_ints(group)[column] = as_ints(op.headers)[stored]
            pairs, shift = op.codes + stored * (op.group_size // 2), column // LANES * 4
            lane = group + header_bytes(op.kind) + column % LANES * QUAD
            for pair in range(op.group_size // 2):
                both = as_shorts(lane + column_offset(2 * pair, op.kind))
                both[0] |= (pairs[pair] & 15 | pairs[pair] >> 4 << 8) << shift

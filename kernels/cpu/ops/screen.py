"""Greedy choice without reading the whole output layer.

An int8 copy gives every logit to within a proven bound, at half the bytes and half the arithmetic. Only panels
that could hold a row's largest allowed logit are then computed exactly. Every other logit keeps its estimate, which
is below that largest one, so the token is the one that the exact layer would give.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Floats, Ints, Longs
from headrace.kernels.cpu.codegen.system import compare_and_swap
from headrace.kernels.cpu.codegen.vector import (
    Vector,
    any_between,
    broadcast,
    fma,
    keep_lanes,
    lane_max,
    lane_sum,
    load_up_to,
    maximum,
)
from headrace.kernels.cpu.ops.int8 import MOST_ROW_UNITS, MOST_UNITS
from headrace.kernels.cpu.ops.matmul import EVERY_ROW, NO_ROW
from headrace.kernels.cpu.ops.packing import PackedMatrix
from headrace.kernels.cpu.target import LANES, PANEL
from headrace.kernels.layer_weights import Int8Weight

SAFE_NORM = 1e10  # between this and its inverse, nothing overflows and underflow is negligible
_MARGIN = 1.02  # for the rounding of the bound itself


@dataclass(frozen=True)
class Screen:
    estimate: PackedMatrix
    errors: Tensor  # [outputs]: how far an estimate can be from the exact logit, for an input of length 1


class Triage(NamedTuple):
    """Estimates serve a step only if all its rows are greedy, and need no logit but the largest allowed one."""

    rows: Longs
    temperature: Floats
    history_lens: Ints
    bias_lens: Ints
    num_top: Ints
    estimated_rows: Longs
    wanted: Longs  # as in the exact layer's op
    panels: int


class Shortlist(NamedTuple):
    rows: Longs
    x: Floats
    logits: Floats
    errors: Floats
    masks: Ints
    has_mask: Ints
    wanted: Longs
    width: int
    vocabulary: int
    mask_width: int


def error_bounds(matrix: Tensor, rounded: Int8Weight) -> Tensor:
    """By Cauchy-Schwarz, from the weights' rounding, the input's, and that of the exact layer's float32 sums."""
    width = matrix.shape[1]
    unit = 1 / MOST_UNITS + math.sqrt(width) / MOST_ROW_UNITS
    relative = 0.51 * unit * math.sqrt(width) + (width + 8) * 2**-24
    errors, step = torch.empty(len(matrix)), ceil_div(1 << 17, width)
    for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
        exact = matrix[rows].float()
        lost = (exact - rounded.codes[rows] * rounded.scales[rows, None]).norm(dim=1)
        errors[rows] = lost + relative * (exact.norm(dim=1) + lost)
    return errors * _MARGIN + 1 / SAFE_NORM


@inline
def count_triage(op: Triage) -> int:
    return 1


@native
def run_triage(op: Triage, task: int, scratch: Floats) -> None:
    rows = op.rows[0]
    for row in range(op.rows[0]):
        if op.temperature[row] > 0 or op.history_lens[row] or op.bias_lens[row] or op.num_top[row] >= 0:
            rows = 0
    op.estimated_rows[0] = rows
    for panel in range(op.panels + 1):
        op.wanted[panel] = NO_ROW if rows else EVERY_ROW


@inline
def _bound(op: Shortlist, row: int, token: int, reach: Vector) -> Vector:
    left = op.vocabulary - token
    estimates = load_up_to(op.logits + row * op.vocabulary + token, left, -math.inf)
    bounds = fma(load_up_to(op.errors + token, left, 0.0), reach, estimates)
    if op.has_mask[row]:
        return keep_lanes(bounds, op.masks[row * op.mask_width + token // 32] >> token % 32, -math.inf)
    return bounds


@native
def run_shortlist(op: Shortlist, row: int, scratch: Floats) -> None:
    squares = broadcast(0.0)
    for i in range(0, op.width, LANES):
        values = load_up_to(op.x + row * op.width + i, op.width - i, 0.0)
        squares = fma(values, values, squares)
    norm = math.sqrt(lane_sum(squares))
    floors, reach = broadcast(-math.inf), broadcast(norm)
    for token in range(0, op.vocabulary, LANES):
        floors = maximum(_bound(op, row, token, 0.0 - reach), floors)
    floor, is_safe = lane_max(floors), 1 / SAFE_NORM < norm < SAFE_NORM
    for token in range(0, op.vocabulary, LANES):
        if not is_safe or any_between(_bound(op, row, token, reach), floor, math.inf):
            wanted = op.wanted + token // PANEL
            if not compare_and_swap(wanted, NO_ROW, row) and wanted[0] != row:
                wanted[0] = EVERY_ROW

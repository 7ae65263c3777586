"""Copying a stored layer into panels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.formats import FORMATS, Panels, format_index
from headrace.kernels.cpu.codegen.jit import ceil_div, inline, native
from headrace.kernels.cpu.codegen.pointers import Bytes, Floats, Ints, Shorts, as_ints, as_shorts
from headrace.kernels.cpu.pages import Arena
from headrace.kernels.cpu.target import LANES, PANEL
from headrace.kernels.layer_weights import Weight

Elements = TypeVar("Elements", Shorts, Ints)

INT4, MXFP4, FP8 = range(3)

_BLOCK_DEPTH = 256  # steps written together, which stay in L1


class GroupedPanels(Panels):
    """Those that `int4` describes."""

    codes: ClassVar[int]


class Int4Panels(GroupedPanels):
    codes = INT4


class Mxfp4Panels(GroupedPanels):
    codes = MXFP4


class Fp8Panels(GroupedPanels):
    codes = FP8


@dataclass(frozen=True)
class PackedMatrix:
    weights: Tensor  # bytes; the last panel is padded with zeros
    bias: Tensor | None  # [panels, PANEL]
    format: int  # an index into FORMATS; for grouped panels, the one that they are widened to
    panels: int
    outputs: int
    inputs: int
    gated: bool
    group_size: int = 0  # of grouped panels; 0 for dense ones
    order: Tensor | None = None  # as in `Int4Weight`, whose columns are `inputs` here
    scales: Tensor | None = None  # [panels, PANEL] for int8 panels, whose `inputs` are pairs
    kind: int = INT4  # of the codes in grouped panels
    # If not 0, so many layers lie end to end in `weights`, and the other tensors have a first dimension for them.
    num_experts: int = 0

    @property
    def step_bytes(self) -> int:
        return FORMATS[self.format].step_bytes

    @property
    def panel_bytes(self) -> int:
        return len(self.weights) // (self.panels * max(self.num_experts, 1))

    def pointer(self) -> Panels:
        if self.group_size:
            return (Int4Panels, Mxfp4Panels, Fp8Panels)[self.kind](self.weights)
        return FORMATS[self.format].pointer(self.weights)


class Pack(NamedTuple):
    """Fills `width` columns of every panel, from `first_column` on, with consecutive rows of `source`."""

    source: Bytes
    target: Bytes
    element_bytes: int
    paired: int
    outputs: int
    inputs: int
    first_column: int
    width: int


def plan_packing(parts: Sequence[Weight], arena: Arena, index: int | None = None) -> tuple[PackedMatrix, list[Pack]]:
    """An empty matrix and the ops that fill it. The parts, one layer or a gate and its up, share each panel."""
    shapes = [tuple(part.matrix.shape) for part in parts]
    if len(set(shapes)) != 1 or len(shapes[0]) != 2 or 0 in shapes[0]:
        raise ValueError(f"expected matrices of one shape, [outputs, inputs], got {shapes}")
    outputs, inputs = shapes[0]
    index = format_index(*(part.matrix.dtype for part in parts)) if index is None else index
    format, width = FORMATS[index], PANEL // len(parts)
    panels = ceil_div(outputs, width)
    weights = arena.take(panels * inputs * format.step_bytes)
    ops = []
    for side, part in enumerate(parts):
        source = Bytes(part.matrix.detach().to(format.dtype).contiguous().view(-1).view(torch.uint8))
        ops.append(
            Pack(source, Bytes(weights), format.dtype.itemsize, format.paired, outputs, inputs, side * width, width)
        )
    bias = pack_biases([part.bias for part in parts], panels)
    return PackedMatrix(weights, bias, index, panels, outputs, inputs, len(parts) == 2), ops


def in_panels(parts: Sequence[Tensor]) -> Tensor:
    """One tensor with a row for each output, or a gate's and its up's, as [panels, PANEL, ...]. Zeros pad the last."""
    width = PANEL // len(parts)
    if padding := -len(parts[0]) % width:
        parts = [torch.cat([part, part.new_zeros(padding, *part.shape[1:])]) for part in parts]
    return torch.cat([part.unflatten(0, (-1, width)) for part in parts], dim=1)


def pack_biases(biases: Sequence[Tensor | None], panels: int) -> Tensor | None:
    if all(bias is None for bias in biases):
        return None
    padded = torch.zeros(len(biases), panels * PANEL // len(biases), dtype=torch.float32)
    for row, bias in zip(padded, biases, strict=True):
        if bias is not None:
            row[: len(bias)] = bias.detach()
    return padded.view(len(biases), panels, -1).transpose(0, 1).reshape(panels, PANEL).contiguous()


@inline
def count_pack(op: Pack) -> int:
    return ceil_div(op.outputs, op.width)


@inline
def _transpose(op: Pack, panel: int, source: Elements, target: Elements) -> None:
    for start in range(0, op.inputs, _BLOCK_DEPTH):
        for row in range(min(op.width, op.outputs - panel * op.width)):
            column = op.first_column + row
            if op.paired:
                column = column % LANES * 2 + column // LANES
            stored = source + (panel * op.width + row) * op.inputs
            packed = target + panel * op.inputs * PANEL + column
            for k in range(start, min(start + _BLOCK_DEPTH, op.inputs)):
                packed[k * PANEL] = stored[k]


@native
def run_pack(op: Pack, panel: int, scratch: Floats) -> None:
    if op.element_bytes == 2:
        _transpose(op, panel, as_shorts(op.source), as_shorts(op.target))
    else:
        _transpose(op, panel, as_ints(op.source), as_ints(op.target))

"""Copying integer layers into the panels that `integer_tile` describes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.kernels.cpu.codegen.integer_tile import QUADS, planes
from headrace.kernels.cpu.codegen.jit import ceil_div
from headrace.kernels.cpu.ops.packing import in_panels, pack_biases
from headrace.kernels.cpu.pages import Arena
from headrace.kernels.cpu.target import LANES, PANEL
from headrace.kernels.integer_weights import GROUP, IntegerFormat, IntegerWeight
from headrace.kernels.layer_rows import are_alike, row_chunks


@dataclass(frozen=True)
class IntegerMatrix:
    """Its fields mean what those of `PackedMatrix` do."""

    weights: Tensor
    bias: Tensor | None
    format: IntegerFormat
    panels: int
    outputs: int
    inputs: int
    gated: bool
    order: Tensor | None
    num_experts: int = 0

    @property
    def panel_bytes(self) -> int:
        return self.inputs // self.format.block * self.format.block_bytes * PANEL


def pack_integers(parts: Sequence[IntegerWeight], arena: Arena) -> IntegerMatrix:
    """The parts, one layer or a gate and its up, share each panel."""
    first, width = parts[0], PANEL // len(parts)
    format, (outputs, inputs) = first.format, first.codes.shape
    if not all(are_alike(first, part) and part.codes.shape == first.codes.shape for part in parts):
        raise ValueError("the halves of a gated layer must have the same shape, format and column order")
    if not outputs or not inputs or inputs % format.block:
        raise ValueError(f"expected whole blocks of {format.block} codes, got {[outputs, inputs]}")
    panels, blocks = ceil_div(outputs, width), inputs // format.block
    weights = arena.take(panels * blocks * PANEL * format.block_bytes)
    by_block = weights.view(panels, blocks, -1)
    for chunks in zip(*(row_chunks(part, width) for part in parts), strict=True):
        rows = chunks[0][0]
        _fill(by_block[rows.start // width : rows.stop // width], [part for _, part in chunks])
    order = None if first.order is None else first.order.to(torch.int32, copy=True).contiguous()
    bias = pack_biases([part.bias for part in parts], panels)
    return IntegerMatrix(weights, bias, format, panels, outputs, inputs, len(parts) == 2, order)


def _fill(blocks: Tensor, parts: Sequence[IntegerWeight]) -> None:
    format = parts[0].format
    headers, groups = blocks.tensor_split([PANEL * format.header_bytes], dim=2)
    _write(headers.unflatten(2, (1, 2, -1)), [(part.scales, part.floors) for part in parts])
    fields = [(part.multipliers, part.floor_multipliers, _words(part.codes, format.bits)) for part in parts]
    _write(groups.unflatten(2, (format.block // GROUP, 2, -1)), fields)


def _write(records: Tensor, fields_of_parts: Sequence[Sequence[Tensor | None]]) -> None:
    """`records` is [panels, blocks, records a block, sides, bytes], and gets each field's vectors in turn."""
    panels, blocks, count = records.shape[:3]
    for field in zip(*fields_of_parts, strict=True):
        if field[0] is not None:
            vectors = in_panels(field).view(panels, 2, LANES, blocks, count, -1).permute(0, 3, 4, 1, 5, 2)
            target, records = records.tensor_split([vectors.shape[4] * LANES * vectors.element_size()], dim=4)
            target.view(vectors.dtype).unflatten(4, (-1, LANES)).copy_(vectors)


def _words(codes: Tensor, bits: int) -> Tensor:
    """[outputs, groups, bits] int32: the planes of each group."""
    quads, words = codes.contiguous().view(torch.int32).view(len(codes), -1, QUADS), []
    if bits == 8:
        return quads
    for lowest, width in planes(bits):
        part = (quads >> lowest & (2**width - 1) * 0x01010101).unflatten(2, (width, -1))
        shifted = (part[..., index] << index * width for index in range(8 // width))
        words.append(functools.reduce(torch.bitwise_or, shifted))
    return torch.cat(words, dim=2)

"""From other formats to integer layers, and from those to what a back end without integer matmuls takes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.integer_weights import (
    EIGHT_BITS,
    FOUR_BIT_FLOATS,
    FOUR_BITS,
    GROUP,
    IntegerFormat,
    IntegerWeight,
    padding_order,
)
from headrace.kernels.layer_rows import are_alike, row_chunks
from headrace.kernels.layer_weights import AnyWeight, ByteWeight, ExpertWeight, Int4Weight, Mxfp4Weight, Weight

_LARGEST_BLOCK = 256


def round_to_integers(weight: Weight, format: IntegerFormat) -> IntegerWeight:
    """To EIGHT_BITS or FOUR_BITS. Each code is the nearest, and a group's largest weight sets its scale."""
    outputs, inputs = weight.matrix.shape
    padding = -inputs % GROUP
    codes = torch.empty(outputs, inputs + padding, dtype=torch.uint8)
    scales = torch.empty(outputs, (inputs + padding) // GROUP, dtype=torch.float16)
    for rows, part in row_chunks(weight):
        groups = functional.pad(part.matrix.detach().float(), (0, padding)).unflatten(1, (-1, GROUP))
        low, high = groups.amin(-1), groups.amax(-1)
        if format == EIGHT_BITS:
            scales[rows] = torch.maximum(-low, high) / 127
        else:  # few codes, so the one that has no opposite is used too
            scales[rows] = torch.where(-low > high, low, high) / -format.zero
        units = (groups / scales[rows, :, None]).nan_to_num_(0, 0, 0).round_()
        codes[rows] = units.add_(format.zero).clamp_(0, 2 * format.zero - 1).flatten(1)
    return IntegerWeight(format, codes, scales, order=padding_order(inputs, inputs + padding), bias=weight.bias)


def int4_format(group_size: int) -> IntegerFormat:
    """The one that holds an `Int4Weight` of this group size exactly."""
    return IntegerFormat(4, block=math.gcd(group_size, _LARGEST_BLOCK), step=GROUP, has_floors=True)


def as_integers(weight: Int4Weight | Mxfp4Weight) -> IntegerWeight:
    """The same values."""
    codes = torch.stack([weight.codes & 15, weight.codes >> 4], dim=-1).flatten(1)
    if isinstance(weight, Mxfp4Weight):
        return IntegerWeight(FOUR_BIT_FLOATS, codes, weight.exponents, bias=weight.bias)
    format = int4_format(weight.group_size)
    scales = weight.scales.repeat_interleave(weight.group_size // format.block, dim=1)
    zeros = weight.zeros.to(torch.int8).repeat_interleave(weight.group_size // GROUP, dim=1)
    return IntegerWeight(format, codes, scales, torch.ones_like(zeros), scales, zeros, weight.order, weight.bias)


def for_float_matmuls(parts: Sequence[IntegerWeight], dtype: torch.dtype) -> list[AnyWeight]:
    """Layers of one matmul, in the smallest format that holds their values, or else dense in `dtype`."""
    if all(are_alike(parts[0], part) for part in parts):
        format = parts[0].format
        if format == FOUR_BITS:
            return [_as_int4(part) for part in parts]
        if not format.has_floors and parts[0].order is None:
            return [ByteWeight(part.values(), part.factors(), format.step or format.block, part.bias) for part in parts]
    return [Weight(part.widened(dtype), part.bias) for part in parts]


def expert_for_float_matmuls(parts: Sequence[IntegerWeight], dtype: torch.dtype) -> Sequence[ExpertWeight]:
    if all(part.format == FOUR_BIT_FLOATS and part.order is None for part in parts):
        return [Mxfp4Weight(_in_pairs(part.codes), part.scales, part.bias) for part in parts]
    return for_float_matmuls(parts, dtype)


def float_matmul_bits(format: IntegerFormat) -> float:
    """About what a weight of this format takes after `for_float_matmuls` to a 16-bit type."""
    if format in (FOUR_BITS, FOUR_BIT_FLOATS):
        return 5
    return 16 if format.has_floors else 8 + 32 / (format.step or format.block)


def _as_int4(weight: IntegerWeight) -> Int4Weight:
    zeros = torch.full_like(weight.scales, FOUR_BITS.zero, dtype=torch.uint8)
    return Int4Weight(_in_pairs(weight.codes), zeros, weight.scales, GROUP, weight.order, weight.bias)


def _in_pairs(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4

"""A linear layer in each of the formats that every back end packs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MXFP4_GROUP = 32  # inputs that share an exponent
MXFP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of a code's three low bits; the fourth is the sign


@dataclass(frozen=True)
class Weight:
    """A linear layer as stored, or one rank's slice of it."""

    matrix: Tensor  # [outputs, inputs]: bfloat16, float16 or float32, and never rounded by the CPU back ends
    bias: Tensor | None = None


@dataclass(frozen=True)
class Int4Weight:
    """A group-quantised linear layer: weight[n, k] = (code[n, k] - zeros[n, g]) * scales[n, g], g = k // group_size.

    Back ends keep the codes at four bits each.
    """

    codes: Tensor  # [outputs, columns / 2] uint8: column 2i in the low four bits, 2i + 1 in the high four
    zeros: Tensor  # [outputs, groups] uint8, 0 to 16
    scales: Tensor  # [outputs, groups] float16
    group_size: int  # a multiple of 32 that divides the columns
    # [columns] int32: the input that each column multiplies, or -1 for a column of padding. None: column k, input k.
    order: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class Int8Weight:
    """A linear layer with one scale for each output: weight[n, k] = codes[n, k] * scales[n].

    A back end may round each row of its input to 16-bit integers, by that row's values alone.
    """

    codes: Tensor  # [outputs, inputs] int8
    scales: Tensor  # [outputs] float32
    bias: Tensor | None = None

    @classmethod
    def of(cls, weight: Weight) -> Self:
        """Round to the nearest code, a few rows at a time, so that no float32 copy of the layer is made."""
        codes = torch.empty(weight.matrix.shape, dtype=torch.int8)
        scales = torch.empty(len(codes), dtype=torch.float32)
        step = max(1, (1 << 17) // codes.shape[1])
        for start in range(0, len(codes), step):
            rows = weight.matrix[start : start + step].detach().float()
            scale = scales[start : start + step] = rows.abs().amax(dim=1) / 127
            codes[start : start + step] = (rows / scale[:, None]).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
        return cls(codes, scales, weight.bias)


@dataclass(frozen=True)
class Mxfp4Weight:
    """A linear layer of 4-bit floats: weight[n, k] = value(code[n, k]) * 2 ** (exponents[n, k // 32] - 127).

    Back ends keep the codes at four bits each.
    """

    codes: Tensor  # [outputs, inputs / 2] uint8: input 2i in the low four bits, 2i + 1 in the high four
    exponents: Tensor  # [outputs, inputs / MXFP4_GROUP] uint8
    bias: Tensor | None = None


@dataclass(frozen=True)
class ByteWeight:
    """A linear layer of one-byte codes in groups: weight[n, k] = codes[n, k] * scales[n, k // group_size].

    Back ends keep the codes at a byte each. One with integer matmuls is only ever given FP8.
    """

    codes: Tensor  # [outputs, inputs] float8_e4m3fn or int8
    scales: Tensor  # [outputs, groups] float32
    group_size: int  # a multiple of 4 that divides the inputs
    bias: Tensor | None = None


AnyWeight = Weight | Int4Weight | Int8Weight | ByteWeight
ExpertWeight = AnyWeight | Mxfp4Weight

"""Layers of four-bit floats, which stay packed and are widened in registers. Only experts come in this format."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from headrace.kernels.cuda import nibbles
from headrace.kernels.cuda.loops import steps
from headrace.kernels.cuda.nibbles import in_columns, spread
from headrace.kernels.layer_weights import MXFP4_GROUP, Mxfp4Weight

_GROUP = tl.constexpr(MXFP4_GROUP)


@dataclass(frozen=True)
class Mxfp4Matrix:
    words: Tensor  # [outputs, inputs / 8] int32, padded to whole blocks
    deal: int
    # [blocks, outputs] int32: a block's four exponents, the first lowest. Triton prefetches nothing under four bytes.
    exponents: Tensor
    inputs: int
    bias: Tensor | None


def pack(weight: Mxfp4Weight, device: torch.device, dtype: torch.dtype) -> Mxfp4Matrix:
    outputs, groups = weight.exponents.shape
    deal = nibbles.deal_of(device)
    padded = functional.pad(weight.exponents.to(device), (0, -groups % 4))
    exponents = padded.flatten().view(torch.int32).view(outputs, -1).T.contiguous()
    bias = None if weight.bias is None else weight.bias.to(device, dtype, copy=True).contiguous()
    return Mxfp4Matrix(nibbles.pack(weight.codes.to(device), deal), deal, exponents, groups * MXFP4_GROUP, bias)


def unpack(matrix: Mxfp4Matrix) -> Mxfp4Weight:
    codes = nibbles.unpack(matrix.words, matrix.deal, matrix.inputs)
    exponents = matrix.exponents.T.flatten().view(torch.uint8).view(len(codes), -1)[:, : matrix.inputs // MXFP4_GROUP]
    return Mxfp4Weight(codes, exponents, None if matrix.bias is None else matrix.bias.float())


@triton.jit
def _widen(words: tl.tensor, exponents: tl.tensor, dtype: tl.constexpr, DEAL: tl.constexpr) -> tl.tensor:
    """[outputs, depth / 8] words and the [outputs, groups] exponents of their columns, as [outputs, depth] weights."""
    OUTPUTS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    # A code's two exponent bits and one fraction bit, laid across the same boundary of a wider float, give its value
    # times that float's least normal number. This holds for the subnormal code, 0.5, as well.
    HALF: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    FRACTION_BITS: tl.constexpr = 7 if dtype == tl.bfloat16 else 10
    LEAST_NORMAL: tl.constexpr = 2.0**-126 if dtype == tl.bfloat16 else 2.0**-14

    codes = spread(words)
    pairs = (codes & 0x00070007) << (FRACTION_BITS - 1) | (codes & 0x00080008) << 12
    values = in_columns(pairs, HALF, DEAL).to(dtype) * tl.full((), 1 / LEAST_NORMAL, dtype)
    scales = (exponents << 23).to(tl.float32, bitcast=True).to(dtype)
    return tl.reshape(tl.reshape(values, (OUTPUTS, GROUPS, _GROUP)) * scales[:, :, None], (OUTPUTS, GROUPS * _GROUP))


@triton.jit
def mxfp4_sums(
    x_rows: tl.tensor,
    real_rows: tl.tensor,
    words: tl.tensor,
    exponents: tl.tensor,
    output_ids: tl.tensor,
    real_outputs: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    DEAL: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, outputs] float32, for the rows that start at the addresses `x_rows`."""
    row_words = tl.cdiv(inputs, 128) * 16
    depths, word_depths, groups = tl.arange(0, DEPTH), tl.arange(0, DEPTH // 8), tl.arange(0, DEPTH // _GROUP)
    x_tile = x_rows[None, :] + depths[:, None]
    word_tile = words + output_ids.to(tl.int64)[:, None] * row_words + word_depths[None, :]

    sums = tl.zeros((output_ids.shape[0], x_rows.shape[0]), tl.float32)
    stages = tl.cdiv(inputs, DEPTH)
    tl.assume(stages > 0)  # keeps wgmma asynchronous, as in the dense matmul
    for stage in steps(0, stages, 1):
        start = stage * DEPTH
        first_word = stage * (DEPTH // 8)
        group_starts = start + _GROUP * groups
        exponent_tile = exponents + (group_starts // 128).to(tl.int64)[None, :] * outputs + output_ids[:, None]
        fours = tl.load(exponent_tile, mask=real_outputs[:, None] & (group_starts < inputs)[None, :], other=0)
        real_words = real_outputs[:, None] & (word_depths < row_words - first_word)[None, :]
        left = _widen(
            tl.load(word_tile + first_word, mask=real_words, other=0),
            fours >> (groups % 4 * 8)[None, :] & 255,
            x_rows.dtype.element_ty,
            DEAL,
        )
        right = tl.load(x_tile + start, mask=(depths < inputs - start)[:, None] & real_rows[None, :], other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return tl.trans(sums)

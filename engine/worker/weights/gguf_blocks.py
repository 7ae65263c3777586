"""From the bytes of GGUF's quantised blocks to `IntegerWeight`. The `gguf` package is the oracle for their values."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from headrace.engine.checkpoints.gguf.tensor_types import INTEGER_FORMATS
from headrace.engine.worker.weights.checkpoint import transient_tensor
from headrace.kernels.integer_weights import IntegerWeight

Fields = dict[str, Tensor]  # of `IntegerWeight`, each with a row for each block

_CHUNK_BYTES = 1 << 18  # whose passing copies stay in the processor's cache


def decode_blocks(kind: str, blocks: Tensor) -> IntegerWeight:
    """`blocks` is [outputs, blocks, bytes]."""
    by_block, fields = blocks.flatten(0, 1), Fields()
    step = _CHUNK_BYTES // blocks.shape[2]
    for start in range(0, len(by_block), step):
        for name, part in _DECODERS[kind](by_block[start : start + step]).items():
            if name not in fields:
                fields[name] = transient_tensor((len(by_block), part.shape[1]), part.dtype)
            fields[name][start : start + step] = part
    return IntegerWeight(INTEGER_FORMATS[kind], **{name: each.view(len(blocks), -1) for name, each in fields.items()})


def _fields(stored: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold several runs of values of so many bits, the first in their lowest bits."""
    runs = stored.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def _half(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.float16)


def _signed(stored: Tensor, zero: int = 0) -> Tensor:
    return (stored - zero).view(torch.int8)


def _q8_0(block: Tensor) -> Fields:
    return {"scales": _half(block[:, :2]), "codes": block[:, 2:] ^ 128}


def _q4_0(block: Tensor) -> Fields:
    return {"scales": _half(block[:, :2]), "codes": _fields(block[:, -16:], 4, 16)}


def _q4_1(block: Tensor) -> Fields:
    return _q4_0(block) | {"floors": -_half(block[:, 2:4])}


def _with_fifth_bits(decode: Callable[[Tensor], Fields]) -> Callable[[Tensor], Fields]:
    def with_them(block: Tensor) -> Fields:
        fields = decode(block)
        fields["codes"] |= _fields(block[:, -20:-16], 1, 1) << 4
        return fields

    return with_them


def _q2_k(block: Tensor) -> Fields:
    both, codes, scale, floor = block.split([16, 64, 2, 2], dim=1)
    multipliers = {"multipliers": _signed(both & 15), "floor_multipliers": _signed(both >> 4)}
    return {"codes": _fields(codes, 2, 32), "scales": _half(scale), "floors": _half(floor)} | multipliers


def _q3_k(block: Tensor) -> Fields:
    high, low, low_multipliers, high_multipliers, scale = block.split([32, 64, 8, 4, 2], dim=1)
    multipliers = _signed(_fields(low_multipliers, 4, 8) | _fields(high_multipliers, 2, 4) << 4, 32)
    return {
        "codes": _fields(low, 2, 32) | _fields(high, 1, 32) << 2,
        "scales": _half(scale),
        "multipliers": multipliers,
    }


def _q4_k(block: Tensor) -> Fields:
    """Of eight 6-bit multipliers and eight for the floor, the last four of each are spread over two bytes."""
    first, first_floors, rest = block[:, 4:16].chunk(3, dim=1)
    return {
        "codes": _fields(block[:, -128:], 4, 32),
        "scales": _half(block[:, :2]),
        "floors": _half(block[:, 2:4]),
        "multipliers": _signed(torch.cat([first & 63, rest & 15 | first >> 6 << 4], dim=1)),
        "floor_multipliers": _signed(torch.cat([first_floors & 63, rest >> 4 | first_floors >> 6 << 4], dim=1)),
    }


def _q5_k(block: Tensor) -> Fields:
    fields = _q4_k(block)
    fields["codes"] |= _fields(block[:, 16:48], 1, 32) << 4
    return fields


def _q6_k(block: Tensor) -> Fields:
    low, high, multipliers, scale = block.split([128, 64, 16, 2], dim=1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return {"codes": codes, "scales": _half(scale), "multipliers": _signed(multipliers)}


def _iq4_xs(block: Tensor) -> Fields:
    scale, high, low, codes = block.split([2, 2, 4, 128], dim=1)
    multipliers = _signed(_fields(low, 4, 1) | _fields(high, 2, 1) << 4, 32)
    return {"codes": _fields(codes, 4, 16), "scales": _half(scale), "multipliers": multipliers}


def _mxfp4(block: Tensor) -> Fields:
    return {"scales": block[:, :1], "codes": _fields(block[:, 1:], 4, 16)}


_DECODERS: Mapping[str, Callable[[Tensor], Fields]] = MappingProxyType(
    {
        "Q8_0": _q8_0,
        "Q4_0": _q4_0,
        "Q4_1": _q4_1,
        "Q5_0": _with_fifth_bits(_q4_0),
        "Q5_1": _with_fifth_bits(_q4_1),
        "Q2_K": _q2_k,
        "Q3_K": _q3_k,
        "Q4_K": _q4_k,
        "Q5_K": _q5_k,
        "Q6_K": _q6_k,
        "IQ4_NL": _q4_0,
        "IQ4_XS": _iq4_xs,
        "MXFP4": _mxfp4,
    }
)

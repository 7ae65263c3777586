"""Exact dot products of unsigned codes and signed 8-bit inputs, four to a lane, on each kind of processor."""

import functools
from collections.abc import Sequence

from llvmlite import ir

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.emit import BYTES, I32, PAIRS, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Value
from headrace.kernels.cpu.target import BYTE_DOTS, BYTE_PAIR_PRODUCTS, LANES, PAIR_PRODUCTS

_LARGEST_INPUT = 127
_LARGEST_PAIR_SUM = 2**15 - 1


def takes_nibbles(largest_code: int) -> bool:
    """Whether `dot` needs such codes a nibble at a time: a pair's sum would saturate, and Arm's are signed."""
    return largest_code > 127 and BYTE_DOTS in ("pairs", "neon")


def dot(builder: Builder, codes: Sequence[Value], inputs: Sequence[Value], largest_code: int) -> Value:
    """For each lane, the sum over all these vectors of its four codes times its four inputs."""
    if BYTE_DOTS == "pairs":
        return _by_pairs(builder, codes, inputs, largest_code)
    sums = WORDS(None)
    for four_codes, four_inputs in zip(codes, inputs, strict=True):
        sums = _add_quads(builder, sums, four_codes, four_inputs)
    return sums


def _by_pairs(builder: Builder, codes: Sequence[Value], inputs: Sequence[Value], largest: int) -> Value:
    """Sums stay in 16 bits for as long as they surely fit, which saves widening each."""
    products = [
        emit.call(builder, f"llvm.x86.{BYTE_PAIR_PRODUCTS}", PAIRS, *(builder.bitcast(each, BYTES) for each in pair))
        for pair in zip(codes, inputs, strict=True)
    ]
    run = _LARGEST_PAIR_SUM // (2 * largest * _LARGEST_INPUT)
    runs = [functools.reduce(builder.add, products[start : start + run]) for start in range(0, len(products), run)]
    widened = [emit.call(builder, f"llvm.x86.{PAIR_PRODUCTS}", WORDS, each, PAIRS([1] * 2 * LANES)) for each in runs]
    return functools.reduce(builder.add, widened)


def _add_quads(builder: Builder, sums: Value, codes: Value, inputs: Value) -> Value:
    if BYTE_DOTS == "vnni":
        return emit.call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, codes, inputs)
    codes, inputs = builder.bitcast(codes, BYTES), builder.bitcast(inputs, BYTES)
    if BYTE_DOTS == "neon":
        return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, sums, codes, inputs)
    wide = ir.VectorType(I32, 4 * LANES)
    products = builder.mul(builder.zext(codes, wide), builder.sext(inputs, wide))
    for place in range(4):
        sums = builder.add(sums, builder.shuffle_vector(products, products, WORDS(list(range(place, 4 * LANES, 4)))))
    return sums

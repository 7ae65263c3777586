"""Widening MXFP4 codes and exponents, which lie in the panels that `int4` describes."""

from typing import Any

from llvmlite import ir

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.emit import BYTES, FLOATS, I8, I64, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Context, Definition, Type, Value, primitive
from headrace.kernels.cpu.codegen.vector import VECTOR
from headrace.kernels.cpu.target import BYTE_LOOKUP, HAS_BYTE_LOOKUP, LANES
from headrace.kernels.integer_weights import TABLES

# A code is widened through twice its value, which is an integer, in the top byte of a word.
_DOUBLED = TABLES["fp4"]
_WIDENED_BITS = 25


@primitive
def load_factors(_: Context, exponents: Type) -> Definition:
    """What to multiply the widened codes of LANES outputs by. A scale of 2 ** -102 or less counts as 0."""

    def body(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        stored = builder.zext(emit.load(builder, args[0], ir.VectorType(I8, LANES)), WORDS)
        lowered = _larger(builder, builder.sub(stored, emit.words(_WIDENED_BITS)), emit.words(0))
        return builder.bitcast(builder.shl(lowered, emit.words(23)), FLOATS)

    return VECTOR(exponents), body


@primitive
def load_low_codes(_: Context, step: Type) -> Definition:
    return VECTOR(step), lambda context, builder, _, args: _widen(builder, args[0], 0)


@primitive
def load_high_codes(_: Context, step: Type) -> Definition:
    return VECTOR(step), lambda context, builder, _, args: _widen(builder, args[0], 4)


def _widen(builder: Builder, step: Value, shift: int) -> Value:
    # Loading from three bytes earlier, which the group's header allows, puts the step in each word's top byte.
    words = builder.lshr(emit.load(builder, builder.gep(step, [I64(-3)]), WORDS), emit.words(shift))
    doubled = _look_up(builder, words) if HAS_BYTE_LOOKUP else _calculate(builder, words)
    return builder.sitofp(doubled, FLOATS)


def _look_up(builder: Builder, words: Value) -> Value:
    """The other bytes of a word become code 0, whose entry is 0."""
    codes = builder.bitcast(builder.and_(words, emit.words(15 << 24)), BYTES)
    table = BYTES(list(_DOUBLED) * (LANES // 4))
    return builder.bitcast(emit.call(builder, f"llvm.x86.{BYTE_LOOKUP}", BYTES, table, codes), WORDS)


def _calculate(builder: Builder, words: Value) -> Value:
    """For low bits n, the doubled value is the largest of n, 2n - 4 and 4n - 16."""
    low_bits = size = builder.and_(words, emit.words(7 << 24))
    for shift, offset in ((1, 4), (2, 16)):
        size = _larger(builder, size, builder.sub(builder.shl(low_bits, emit.words(shift)), emit.words(offset << 24)))
    sign = builder.ashr(builder.shl(words, emit.words(4)), emit.words(31))
    return builder.sub(builder.xor(size, sign), sign)


def _larger(builder: Builder, left: Value, right: Value) -> Value:
    return builder.select(builder.icmp_signed(">", left, right), left, right)

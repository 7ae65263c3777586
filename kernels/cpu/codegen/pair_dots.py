"""Products of bfloat16 pairs in vectors: AVX-512's instruction, and its arithmetic for any other processor.

A pair is a word, with the even input in its low half. The arithmetic is that of Intel's manual: each product is
added in float32 and rounded to the nearest, and subnormal numbers count as zero, going in and coming out.
"""

from headrace.kernels.cpu.codegen import emit
from headrace.kernels.cpu.codegen.emit import FLOATS, WORDS
from headrace.kernels.cpu.codegen.jit import Builder, Value

_SIGN, _EXPONENT = -1 << 31, 0xFF << 23


def native_dots(builder: Builder, sums: Value, left: Value, right: Value) -> Value:
    """`vdpbf16ps`, on FLOATS and two WORDS. Newer releases of LLVM convert the words to their own type for it."""
    return emit.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, left, right)


def emulated_dots(builder: Builder, sums: Value, left: Value, right: Value) -> Value:
    """The odd inputs come first."""
    (left_even, left_odd), (right_even, right_odd) = widen_pairs(builder, left), widen_pairs(builder, right)
    return add_product(builder, add_product(builder, sums, left_odd, right_odd), left_even, right_even)


def widen_pairs(builder: Builder, pairs: Value) -> tuple[Value, Value]:
    """The even inputs and the odd ones, as FLOATS."""
    even, odd = builder.shl(pairs, emit.words(16)), builder.and_(pairs, emit.words(-1 << 16))
    return flushed(builder, even), flushed(builder, odd)


def add_product(builder: Builder, sums: Value, left: Value, right: Value) -> Value:
    return flushed(builder, emit.fma(builder, left, right, sums))


def flushed(builder: Builder, vector: Value) -> Value:
    """FLOATS, with a zero of the same sign for each subnormal number."""
    bits = builder.bitcast(vector, WORDS)
    is_tiny = builder.icmp_signed("==", builder.and_(bits, emit.words(_EXPONENT)), emit.words(0))
    lost = builder.and_(builder.sext(is_tiny, WORDS), emit.words(~_SIGN))
    return builder.bitcast(builder.and_(bits, builder.not_(lost)), FLOATS)

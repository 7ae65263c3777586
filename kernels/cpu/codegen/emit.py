"""LLVM IR for vectors of LANES float32, shared by the primitives. All of it is portable between CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from headrace.kernels.cpu.codegen.jit import Builder, Type, Value
from headrace.kernels.cpu.target import HAS_FMA, HAS_PAIR_PRODUCTS, LANES, PAIR_PRODUCTS, WIDENS_FLOAT16

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
SHORTS, BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(I8, 4 * LANES)


def call(builder: Builder, name: str, result: Type, *args: Value) -> Value:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def words(value: int) -> Value:
    return WORDS([value] * LANES)


def splat(builder: Builder, scalar: Value) -> Value:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, words(0))


def load(builder: Builder, pointer: Value, vector: Type = FLOATS) -> Value:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def store(builder: Builder, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def widen_halves(builder: Builder, bits: Value) -> Value:
    """SHORTS that hold finite float16."""
    if WIDENS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    moved = builder.and_(builder.shl(builder.sext(bits, WORDS), words(13)), words(~0x70000000))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS([2.0**112] * LANES))


def load_halves(builder: Builder, pointer: Value) -> Value:
    return widen_halves(builder, load(builder, pointer, SHORTS))


def fma(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    """Fused always or never: leaving the choice to LLVM could round two tile shapes differently."""
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, left, right, addend)
    return builder.fadd(builder.fmul(left, right), addend)


def multiply_add(builder: Builder, x: Value, weights: Value, sums: Value) -> Value:
    """For weights that are PAIRS, `x` holds the bits of pairs too, and `sums` those of int32."""
    if weights.type != PAIRS:
        return fma(builder, x, weights, sums)
    x = builder.bitcast(x, PAIRS)
    if HAS_PAIR_PRODUCTS:
        dots = call(builder, f"llvm.x86.{PAIR_PRODUCTS}", WORDS, x, weights)
    else:
        products = builder.mul(*(builder.sext(pairs, ir.VectorType(I32, 2 * LANES)) for pairs in (x, weights)))
        sides = (WORDS(list(range(side, 2 * LANES, 2))) for side in range(2))
        dots = builder.add(*(builder.shuffle_vector(products, products, side) for side in sides))
    return builder.bitcast(builder.add(builder.bitcast(sums, WORDS), dots), FLOATS)


def larger(builder: Builder, left: Value, right: Value) -> Value:
    """Where either is NaN, `right`."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def opaque(builder: Builder, scalar: Value) -> Value:
    """The same value, through empty assembly that LLVM cannot see into and so cannot be clever about."""
    return builder.asm(ir.FunctionType(scalar.type, [scalar.type]), "", "=r,0", [scalar], side_effect=False)


def prefetch(builder: Builder, pointer: Value, *, is_soon: bool = True) -> None:
    """Into L1 if it is read soon, and otherwise into L2. Never faults, whatever the address."""
    for_reading, keep_near, as_data = I32(0), I32(3 if is_soon else 2), I32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, keep_near, as_data)


@contextmanager
def when_equal(builder: Builder, value: Value, constant: int) -> Iterator[None]:
    with builder.if_then(builder.icmp_signed("==", value, value.type(constant))):
        yield

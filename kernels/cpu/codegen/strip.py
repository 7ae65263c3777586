"""A strip: four vectors side by side, for loops that one vector would leave waiting on its own results.

Loads and stores touch at most `width` floats. Where that is the constant STRIP, they compile to plain ones.
"""

from typing import TypeAlias

from headrace.kernels.cpu.codegen.jit import inline
from headrace.kernels.cpu.codegen.pointers import Floats
from headrace.kernels.cpu.codegen.vector import Vector, broadcast, fma, load_up_to, store_up_to
from headrace.kernels.cpu.target import LANES

Strip: TypeAlias = tuple[Vector, Vector, Vector, Vector]

STRIP = 4 * LANES


@inline
def zeros() -> Strip:
    zero = broadcast(0.0)
    return zero, zero, zero, zero


@inline
def load(source: Floats, width: int) -> Strip:
    return (
        load_up_to(source, width, 0.0),
        load_up_to(source + LANES, width - LANES, 0.0),
        load_up_to(source + 2 * LANES, width - 2 * LANES, 0.0),
        load_up_to(source + 3 * LANES, width - 3 * LANES, 0.0),
    )


@inline
def store(target: Floats, width: int, strip: Strip) -> None:
    store_up_to(target, width, strip[0])
    store_up_to(target + LANES, width - LANES, strip[1])
    store_up_to(target + 2 * LANES, width - 2 * LANES, strip[2])
    store_up_to(target + 3 * LANES, width - 3 * LANES, strip[3])


@inline
def scaled(strip: Strip, factor: float) -> Strip:
    factors = broadcast(factor)
    return strip[0] * factors, strip[1] * factors, strip[2] * factors, strip[3] * factors


@inline
def add_product(left: Strip, right: Strip, addend: Strip) -> Strip:
    return (
        fma(left[0], right[0], addend[0]),
        fma(left[1], right[1], addend[1]),
        fma(left[2], right[2], addend[2]),
        fma(left[3], right[3], addend[3]),
    )


@inline
def add_scaled(strip: Strip, factor: float, addend: Strip) -> Strip:
    factors = broadcast(factor)
    return add_product(strip, (factors, factors, factors, factors), addend)

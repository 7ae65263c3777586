"""What a float32 back end offers if its processor multiplies bfloat16."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeGuard, runtime_checkable

from headrace.kernels.layer_weights import Weight


@dataclass(frozen=True)
class Multiplier:
    """Instructions that multiply bfloat16. Each kind adds its products in another order, and so gives other bits."""

    instructions: Literal["amx", "avx512"]
    is_emulated: bool = False  # by code that any processor runs, slowly

    def __str__(self) -> str:
        return "emulated " * self.is_emulated + ("AMX" if self.instructions == "amx" else "AVX-512 BF16")


@runtime_checkable
class Bfloat16Matmuls(Protocol):
    """A back end that can round a dense layer and each row of its input to bfloat16. The sums are float32.

    What it packs serves `linear`, `gated_linear` and `run_experts` like any other matrix.
    """

    multipliers: tuple[Multiplier, ...]  # the one in use, then those to fall back on; none if it is to round nothing

    def pack_bfloat16(self, parts: Sequence[Weight]) -> Any:
        """One layer, or a gate and its up."""

    def pack_bfloat16_experts(self, experts: Iterable[Sequence[Weight]], count: int) -> Any:
        """Like `pack_experts`."""

    def with_next_multiplier(self) -> Self:
        """The same back end without its first multiplier. What is already packed keeps the one that it has."""


def multiplies_bfloat16(kernels: object) -> TypeGuard[Bfloat16Matmuls]:
    return multiplier_of(kernels) is not None


def multiplier_of(kernels: object) -> Multiplier | None:
    return kernels.multipliers[0] if isinstance(kernels, Bfloat16Matmuls) and kernels.multipliers else None

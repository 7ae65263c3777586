"""Layers of small integers with a scale for every few inputs, as GGUF files hold them.

A back end with `IntegerMatmuls` multiplies them as they are. The others get them in one of their own formats.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from headrace.kernels.layer_rows import row_chunks
from headrace.kernels.layer_weights import MXFP4_VALUES

GROUP = 32  # inputs of a row that are rounded to 8 bits by one scale
TABLES = MappingProxyType(
    {
        "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
        "fp4": tuple(int(2 * sign * value) for sign in (1, -1) for value in MXFP4_VALUES),  # doubled
    }
)


@dataclass(frozen=True)
class IntegerFormat:
    """weight = scale * multiplier * value(code) - floor * floor_multiplier, without the parts that it lacks."""

    bits: int  # of a code
    zero: int = 0  # value(code) = code - zero
    table: Literal["iq4", "fp4"] | None = None  # or else value(code) = TABLES[table][code]
    block: int = GROUP  # inputs that share a scale and a floor
    step: int = 0  # inputs that share the multipliers: GROUP, half of that, or 0 if there are none
    has_floors: bool = False

    @property
    def has_exponents(self) -> bool:
        """Its scales are stored as bytes e, which stand for 2 ** (e - 128)."""
        return self.table == "fp4"

    @property
    def header_bytes(self) -> int:
        """Of one output's block."""
        return (1 if self.has_exponents else 2) + 2 * self.has_floors

    @property
    def multiplier_bytes(self) -> int:
        """Of one output's group."""
        return GROUP // self.step * (1 + self.has_floors) if self.step else 0

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block // GROUP * (self.multiplier_bytes + self.bits * GROUP // 8)


EIGHT_BITS = IntegerFormat(8, zero=128)
FOUR_BITS = IntegerFormat(4, zero=8)
FOUR_BIT_FLOATS = IntegerFormat(4, table="fp4")


@dataclass(frozen=True)
class IntegerWeight:
    format: IntegerFormat
    codes: Tensor  # [outputs, columns] uint8, one a byte; the columns are whole blocks
    scales: Tensor  # [outputs, blocks] float16, or uint8 exponents
    multipliers: Tensor | None = None  # [outputs, steps] int8
    floors: Tensor | None = None  # [outputs, blocks] float16
    floor_multipliers: Tensor | None = None  # [outputs, steps] int8
    order: Tensor | None = None  # as in `Int4Weight`
    bias: Tensor | None = None

    def values(self) -> Tensor:
        """[outputs, columns] int8."""
        if self.format.table:
            return self.codes.new_tensor(TABLES[self.format.table], dtype=torch.int8)[self.codes.int()]
        return (self.codes - self.format.zero).view(torch.int8)

    def factors(self) -> Tensor:
        """[outputs, steps or blocks] float32: scale * multiplier."""
        scales = (self.scales - 128.0).exp2() if self.format.has_exponents else self.scales.float()
        return _times(scales, self.multipliers)

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[outputs, inputs]."""
        order = self.order
        columns = slice(None) if order is None else order.argsort()[int((order < 0).sum()) :]
        out = self.codes.new_empty(len(self.codes), len(self.codes[0, columns]), dtype=dtype)
        for rows, part in row_chunks(self):
            matrix = _times(part.factors(), part.values())
            if part.floors is not None:
                floors = _times(part.floors.float(), part.floor_multipliers)
                matrix.unflatten(1, (floors.shape[1], -1)).sub_(floors[..., None])
            out[rows] = matrix[:, columns]
        return out


@runtime_checkable
class IntegerMatmuls(Protocol):
    """A back end that rounds each GROUP of a row's inputs to 8 bits, and multiplies in integers.

    What it packs serves `linear`, `gated_linear`, `embed` and `run_experts` like any other matrix.
    """

    def pack_integers(self, parts: Sequence[IntegerWeight]) -> Any:
        """One layer, or a gate and its up of one format."""

    def side_by_side(self, matrices: Sequence[Any]) -> Any:
        """For `linear`: packed layers of one input and any formats, as one whose outputs follow each other."""

    def pack_integer_experts(self, experts: Iterable[Sequence[IntegerWeight]], count: int) -> Any:
        """Like `pack_experts`."""


def blank_integers(format: IntegerFormat, outputs: int, inputs: int) -> IntegerWeight:
    """A layer of zeros, padded to whole blocks."""
    columns = inputs + -inputs % format.block

    def field(is_present: object, share: int, dtype: torch.dtype) -> Any:
        return torch.zeros(outputs, columns // share, dtype=dtype) if is_present else None

    return IntegerWeight(
        format,
        codes=field(True, 1, torch.uint8),
        scales=field(True, format.block, torch.uint8 if format.has_exponents else torch.float16),
        multipliers=field(format.step, format.step, torch.int8),
        floors=field(format.has_floors, format.block, torch.float16),
        floor_multipliers=field(format.step and format.has_floors, format.step, torch.int8),
        order=padding_order(inputs, columns),
    )


def padding_order(inputs: int, columns: int) -> Tensor | None:
    """For a layer whose inputs are followed by columns of padding, if any."""
    order = torch.arange(columns, dtype=torch.int32)
    return order.where(order < inputs, -1) if columns > inputs else None


def _times(coarse: Tensor, fine: Tensor | None) -> Tensor:
    """Each column of `coarse` multiplies its share of those of `fine`."""
    return coarse if fine is None else (fine.unflatten(1, (coarse.shape[1], -1)) * coarse[..., None]).flatten(1)

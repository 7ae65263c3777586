"""Random integer layers, and inputs that their matmuls take without loss."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.integer_weights import GROUP, IntegerWeight, blank_integers
from headrace.kernels.layer_rows import pick_rows
from headrace.kernels.selftest.shapes import LinearShape, Shapes
from headrace.kernels.selftest.trial import Trial

# Between an expert's two layers, the values are rounded to 8 bits where no check can choose them.
ROUNDED_PRECISION = 3e-2


def in_integer_formats(layers: Iterable[LinearShape], shapes: Shapes) -> list[LinearShape]:
    """Each layer in each of the model's formats, grown to whole blocks."""
    return [
        LinearShape(each.outputs, each.inputs + -each.inputs % form.block, each.bias, each.activation, integers=form)
        for each in layers
        for form in shapes.integer_formats
        if not each.is_precise
    ]


def integer_weight(trial: Trial, shape: LinearShape) -> IntegerWeight:
    """Its outputs have about unit variance."""
    if (format := shape.integers) is None:
        raise ValueError("the shape has no integer format")
    blank = blank_integers(format, 1, shape.inputs)
    fields: dict[str, Any] = {}
    for name in ("scales", "floors", "multipliers", "floor_multipliers"):
        if (like := getattr(blank, name)) is not None:
            fields[name] = trial.integers(8, shape.outputs, like.shape[1]).add_(4).to(like.dtype)
    codes = trial.integers(2**format.bits, shape.outputs, shape.inputs, dtype=torch.uint8)
    weight = replace(blank, codes=codes, bias=trial.noise(shape.outputs) if shape.bias else None, **fields)
    if format.has_exponents:
        return replace(weight, scales=weight.scales % 3 + (124 - shape.inputs.bit_length() // 2))
    if weight.floors is not None:
        weight = replace(weight, floors=weight.floors * 2 ** (format.bits - 1))
    size = float(pick_rows(weight, slice(1)).widened().norm())
    return replace(weight, scales=weight.scales / size, floors=None if weight.floors is None else weight.floors / size)


def in_eight_bits(x: Tensor) -> Tensor:
    """Whole multiples of a power of two, with 127 of them at the start of every group."""
    units = (x * 32).round_().clamp_(-127, 127)
    units[:, ::GROUP] = 127
    return units / 32

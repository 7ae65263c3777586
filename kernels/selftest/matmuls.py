"""Checks of the kernels that read a packed layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.interface import AnyWeight, Count, Int4Weight, Int8Weight, Kernels, Weight
from headrace.kernels.selftest.shapes import LinearShape, Shapes
from headrace.kernels.selftest.trial import ELEMENT_TOLERANCE, LEAST_PRECISION, Trial

# The reference widens a layer to float32, so it gets a large one in slices of so many weights.
SLICE_WEIGHTS = 1 << 25
NARROW_OUTPUTS = 64
NARROW_ROWS = 20
# A back end may round the inputs of an int8 layer to 16 bits.
INT8_PRECISION = 5e-4
# A back end may round int4 scales and weights to the activations' type, which the reference does not. Where one half
# of a gated layer is large and the other near zero, the first magnifies that error in a product that stays small.
GATED_INT4_ELEMENT_TOLERANCE = 16


def check_embed(trial: Trial, shapes: Shapes) -> None:
    shape = _sized(trial, LinearShape(shapes.table_rows or shapes.vocab_size, shapes.hidden_size))
    table = _dense_weight(trial, shape, shapes.weight_dtype)
    packed = trial.kernels.pack(table)
    for ids in ([shape.outputs - 1], [shape.outputs // 2, 0, shape.outputs - 1, shape.outputs // 3, 0]):
        rows, case = Count(len(ids)), f"{len(ids)} tokens"
        ours, theirs = (trial.blank(len(ids), shape.inputs) for _ in range(2))
        trial.kernels.embed(rows, trial.ints(ids), packed, shapes.embedding_scale, ours)
        trial.reference.embed(rows, trial.ints(ids), table, shapes.embedding_scale, theirs)
        trial.expect_close(trial.live_rows(ours, case), theirs[: len(ids)], case)


def check_linear(trial: Trial, shapes: Shapes) -> None:
    for shape in dict.fromkeys(_sized(trial, shape) for shape in shapes.linears if shape.activation is None):
        if shape.is_precise:
            _check_layer(trial, shape, row_counts(trial), shapes.weight_dtype, torch.float32)
        else:
            _check_layer(trial, shape, row_counts(trial), weight_dtype(shapes), trial.kernels.dtype)
    head = _sized(trial, LinearShape(shapes.table_rows or shapes.vocab_size, shapes.hidden_size))
    counts = [count for count in row_counts(trial) if count <= shapes.max_sequences]
    _check_layer(trial, head, counts, weight_dtype(shapes), torch.float32)


def check_gated_linear(trial: Trial, shapes: Shapes) -> None:
    for shape in dict.fromkeys(_sized(trial, shape) for shape in shapes.linears if shape.activation is not None):
        _check_layer(trial, shape, row_counts(trial), weight_dtype(shapes), trial.kernels.dtype)


def weight_dtype(shapes: Shapes) -> torch.dtype:
    return torch.int8 if shapes.int8 else shapes.weight_dtype


def row_counts(trial: Trial) -> list[int]:
    """Largest first."""
    counts = {1, *([threshold + 1 for threshold in trial.row_thresholds] or [3, NARROW_ROWS])}
    return sorted((count for count in counts if trial.is_full_size or count <= NARROW_ROWS), reverse=True)


def _check_layer(
    trial: Trial, shape: LinearShape, counts: list[int], stored: torch.dtype, out_dtype: torch.dtype
) -> None:
    x = trial.noise(counts[0], shape.inputs)
    parts = random_layer(trial, shape, stored)
    theirs = _expected(trial, shape, parts, x)
    matrix = _packed(trial.kernels, parts)
    precision = INT8_PRECISION if isinstance(parts[0], Int8Weight) else LEAST_PRECISION
    is_gated_int4 = shape.activation is not None and shape.group_size is not None
    element_tolerance = GATED_INT4_ELEMENT_TOLERANCE if is_gated_int4 else ELEMENT_TOLERANCE
    together = None
    for count in counts:
        # The last rows, so that each has another place in its tile than it had among all.
        case = f"{count} rows by {_describe(shape, parts[0])}"
        out = trial.blank(count, shape.outputs, out_dtype)
        _multiply(trial.kernels, shape, count, trial.buffer_of(x[-count:]), matrix, out)
        ours = trial.live_rows(out, case)
        trial.expect_close(ours, theirs[-count:], case, precision, element_tolerance)
        together = ours if together is None else together
        trial.expect_same(ours, together[-count:], f"{case}, against {counts[0]} rows")


def _expected(trial: Trial, shape: LinearShape, parts: list[AnyWeight], x: Tensor) -> Tensor:
    out = torch.empty(len(x), shape.outputs, dtype=torch.float32, device=x.device)
    step = max(1, SLICE_WEIGHTS // shape.inputs)
    for first in range(0, shape.outputs, step):
        outputs = slice(first, first + step)
        matrix = _packed(trial.reference, [_sliced(part, outputs) for part in parts])
        _multiply(trial.reference, shape, len(x), x, matrix, out[:, outputs])
    return out


def _multiply(kernels: Kernels[Any, Any], shape: LinearShape, rows: int, x: Tensor, matrix: Any, out: Tensor) -> None:
    if shape.activation is None:
        kernels.linear(Count(rows), x, matrix, out)
    else:
        kernels.gated_linear(Count(rows), x, matrix, shape.activation, out)


def _packed(kernels: Kernels[Any, Any], parts: list[Any]) -> Any:
    return kernels.pack(*parts) if len(parts) == 1 else kernels.pack_gated(*parts)


def _sized(trial: Trial, shape: LinearShape) -> LinearShape:
    """A narrowed layer keeps its inputs, and the ragged end of its outputs."""
    if trial.is_full_size:
        return shape
    return replace(shape, outputs=min(shape.outputs, NARROW_OUTPUTS + shape.outputs % NARROW_OUTPUTS))


def random_layer(trial: Trial, shape: LinearShape, stored: torch.dtype) -> list[AnyWeight]:
    """One layer, or a gate and its up projection. Outputs have about unit variance."""
    halves = range(1 if shape.activation is None else 2)
    if shape.group_size is None:
        return [
            _int8_weight(trial, shape) if stored == torch.int8 else _dense_weight(trial, shape, stored) for _ in halves
        ]
    order = trial.shuffled(shape.inputs) if shape.reordered else None
    return [_int4_weight(trial, shape, shape.group_size, order) for _ in halves]


def _dense_weight(trial: Trial, shape: LinearShape, stored: torch.dtype) -> Weight:
    dtype = stored if trial.kernels.dtype == torch.float32 else trial.kernels.dtype
    return Weight(trial.noise(shape.outputs, shape.inputs, dtype=dtype).mul_(shape.inputs**-0.5), _bias(trial, shape))


def _int8_weight(trial: Trial, shape: LinearShape) -> Int8Weight:
    codes = trial.integers(255, shape.outputs, shape.inputs, dtype=torch.uint8).sub_(127).view(torch.int8)
    spread = 1 + trial.integers(64, shape.outputs) / 64
    return Int8Weight(codes, spread * shape.inputs**-0.5 / 110, _bias(trial, shape))


def _int4_weight(trial: Trial, shape: LinearShape, group_size: int, order: Tensor | None) -> Int4Weight:
    groups = shape.outputs, shape.inputs // group_size
    spread = 1 + trial.integers(64, *groups) / 64
    return Int4Weight(
        codes=trial.integers(256, shape.outputs, shape.inputs // 2, dtype=torch.uint8),
        zeros=trial.integers(17, *groups, dtype=torch.uint8),
        scales=(spread * shape.inputs**-0.5 / 10).half(),
        group_size=group_size,
        order=order,
        bias=_bias(trial, shape),
    )


def _bias(trial: Trial, shape: LinearShape) -> Tensor | None:
    return trial.noise(shape.outputs) if shape.bias else None


def _sliced(weight: AnyWeight, outputs: slice) -> AnyWeight:
    bias = None if weight.bias is None else weight.bias[outputs]
    if isinstance(weight, Weight):
        return Weight(weight.matrix[outputs], bias)
    if isinstance(weight, Int8Weight):
        return Int8Weight(weight.codes[outputs], weight.scales[outputs], bias)
    codes, zeros, scales = weight.codes[outputs], weight.zeros[outputs], weight.scales[outputs]
    return replace(weight, codes=codes, zeros=zeros, scales=scales, bias=bias)


def _describe(shape: LinearShape, weight: AnyWeight) -> str:
    kind = "an int8" if isinstance(weight, Int8Weight) else "an int4" if shape.group_size else "a"
    return f"{kind} layer of [{shape.outputs}, {shape.inputs}]"

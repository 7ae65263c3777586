"""Checks of the kernels that choose experts and run them."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.conversions import expert_for_float_matmuls
from headrace.kernels.integer_weights import IntegerMatmuls, IntegerWeight
from headrace.kernels.interface import Count, Kernels, Router, Routes
from headrace.kernels.layer_weights import MXFP4_GROUP, ExpertWeight, Mxfp4Weight
from headrace.kernels.selftest.integers import ROUNDED_PRECISION, in_eight_bits, in_integer_formats
from headrace.kernels.selftest.matmuls import (
    GATED_INT4_ELEMENT_TOLERANCE,
    INT8_PRECISION,
    random_layer,
    row_counts,
    weight_dtype,
)
from headrace.kernels.selftest.shapes import ExpertsShape, LinearShape, RouterShape, Shapes
from headrace.kernels.selftest.trial import ELEMENT_TOLERANCE, LEAST_PRECISION, Disagreement, Trial

NUM_ROWS = 5
NARROW_EXPERTS = 4
NARROW_WIDTH = 128
DISTINCT_EXPERTS = 3  # the others repeat them
FIRST_EXPERT = 1  # as on a rank that holds neither the first expert nor the last


def check_route(trial: Trial, shapes: Shapes) -> None:
    for shape in shapes.routers:
        _check_router(trial, shape)


def check_run_experts(trial: Trial, shapes: Shapes) -> None:
    for shape in dict.fromkeys(_sized(trial, shape) for shape in shapes.experts):
        _check_experts(trial, shape, weight_dtype(shapes))
        for up, down in zip(*(in_integer_formats([each], shapes) for each in (shape.up, shape.down)), strict=True):
            layers = replace(up, outputs=down.inputs), replace(down, outputs=up.inputs)
            _check_experts(trial, ExpertsShape(shape.count, shape.per_token, *layers), weight_dtype(shapes))


def _check_router(trial: Trial, shape: RouterShape) -> None:
    case = f"{shape.per_token} of {shape.num_experts} experts"
    logits = trial.noise(NUM_ROWS, shape.num_experts, dtype=torch.float32)
    gains, bias = (1 + trial.noise(shape.num_experts, dtype=torch.float32) / 8 for _ in range(2))
    if shape.scoring == "softmax":
        logits[0] = logits[0].round()  # ties
    groups = shape.num_groups, shape.top_groups
    router = Router(shape.scoring, shape.normalises, gains, bias if shape.scoring == "sigmoid" else None, *groups)

    def run(kernels: Kernels[Any, Any], count: int) -> tuple[Tensor, Tensor]:
        shares = trial.blank(count, shape.per_token, torch.float32)
        routes = Routes(trial.integers(1, *shares.shape), shares)
        kernels.route(Count(count), trial.buffer_of(logits[-count:]), router, routes)
        return routes.experts[:count], trial.live_rows(shares, case)

    (experts, shares), (their_experts, their_shares) = (run(k, NUM_ROWS) for k in (trial.kernels, trial.reference))
    if not torch.equal(experts, their_experts):
        raise Disagreement(f"it chose other experts for {case}")
    trial.expect_close(shares, their_shares, case)
    trial.expect_same(run(trial.kernels, 1)[1], shares[-1:], case)


def _check_experts(trial: Trial, shape: ExpertsShape, stored: torch.dtype) -> None:
    counts, activation = row_counts(trial), shape.up.activation or "silu"
    x = trial.noise(counts[0], shape.up.inputs)
    x = in_eight_bits(x) if shape.up.integers else x
    # The first of the rank's experts is popular, so that it gets more rows than one tile holds.
    tastes = trial.noise(counts[0], max(shape.count + 2, shape.per_token), dtype=torch.float32)
    tastes[:, FIRST_EXPERT] += 2
    tastes[-1, FIRST_EXPERT] += 100
    chosen = tastes.topk(shape.per_token).indices.int()
    shares = trial.noise(*chosen.shape, dtype=torch.float32).abs()
    layers = [
        [_expert(trial, layer, stored, shape.is_mxfp4) for _ in range(DISTINCT_EXPERTS)]
        for layer in (shape.up, shape.down)
    ]

    def packed(kernels: Kernels[Any, Any]) -> list[Any]:
        return [_packed(kernels, list(islice(cycle(experts), shape.count))) for experts in layers]

    def run(kernels: Kernels[Any, Any], matrices: list[Any], count: int, case: str) -> Tensor:
        out, (up, down) = trial.blank(count, shape.down.outputs), matrices
        spare = trial.integers(1, len(out) - count, shape.per_token)
        routes = Routes(torch.cat([chosen[-count:], spare]), trial.buffer_of(shares[-count:]))
        kernels.run_experts(Count(count), trial.buffer_of(x[-count:]), routes, FIRST_EXPERT, up, down, activation, out)
        return trial.live_rows(out, case)

    theirs = run(trial.reference, packed(trial.reference), counts[0], "the reference")
    precision = INT8_PRECISION if stored == torch.int8 else LEAST_PRECISION
    if shape.up.integers and isinstance(trial.kernels, IntegerMatmuls):
        precision = ROUNDED_PRECISION
    tolerance = GATED_INT4_ELEMENT_TOLERANCE if shape.up.group_size or shape.up.integers else ELEMENT_TOLERANCE
    matrices, together = packed(trial.kernels), None
    for count in counts:
        case = f"{count} rows by {shape.count} experts of [{shape.up.outputs}, {shape.up.inputs}]"
        ours = run(trial.kernels, matrices, count, case)
        trial.expect_close(ours, theirs[-count:], case, precision, tolerance)
        together = ours if together is None else together
        trial.expect_same(ours, together[-count:], f"{case}, against {counts[0]} rows")


def _packed(kernels: Kernels[Any, Any], experts: list[Any]) -> Any:
    if isinstance(experts[0][0], IntegerWeight):
        if isinstance(kernels, IntegerMatmuls):
            return kernels.pack_integer_experts(experts, len(experts))
        return kernels.pack_experts((expert_for_float_matmuls(each, kernels.dtype) for each in experts), len(experts))
    return kernels.pack_experts(experts, len(experts))


def _expert(trial: Trial, shape: LinearShape, stored: torch.dtype, is_mxfp4: bool) -> list[ExpertWeight]:
    if not is_mxfp4:
        return [*random_layer(trial, shape, stored)]
    least_exponent = 125 - shape.inputs.bit_length() // 2  # for outputs of about unit variance
    return [
        Mxfp4Weight(
            trial.integers(256, shape.outputs, shape.inputs // 2, dtype=torch.uint8),
            trial.integers(3, shape.outputs, shape.inputs // MXFP4_GROUP, dtype=torch.uint8) + least_exponent,
            trial.noise(shape.outputs) if shape.bias else None,
        )
        for _ in range(2 if shape.activation else 1)
    ]


def _sized(trial: Trial, shape: ExpertsShape) -> ExpertsShape:
    """Narrowed widths keep their ragged ends, in whole groups."""

    def width(full: int, group_size: int | None) -> int:
        narrow = full if trial.is_full_size else min(full, NARROW_WIDTH + full % NARROW_WIDTH)
        return narrow + -narrow % (group_size or 1)

    hidden, channels = width(shape.up.inputs, shape.up.group_size), width(shape.down.inputs, shape.down.group_size)
    return replace(
        shape,
        count=shape.count if trial.is_full_size else min(shape.count, NARROW_EXPERTS),
        up=replace(shape.up, outputs=channels, inputs=hidden),
        down=replace(shape.down, outputs=hidden, inputs=channels),
    )

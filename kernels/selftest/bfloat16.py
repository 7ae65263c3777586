"""The check of a back end's bfloat16 matmuls."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any, cast

import torch

from headrace.kernels.bfloat16_matmuls import Bfloat16Matmuls
from headrace.kernels.interface import Count, Routes
from headrace.kernels.layer_weights import Weight
from headrace.kernels.selftest.matmuls import expected_outputs, multiply, narrowed, random_layer
from headrace.kernels.selftest.shapes import LinearShape, Shapes
from headrace.kernels.selftest.trial import Trial

# Between them, they fill AMX's registers in each of its ways, and the most and the fewest of AVX-512's.
ROW_COUNTS = (36, 17, 16, 6, 1)
EXPERT_WIDTH = 64
# Between an expert's two layers, the values are rounded, which the reference does not do.
EXPERT_PRECISION = 1e-2


def check_bfloat16(trial: Trial, shapes: Shapes) -> None:
    layers = [*shapes.linears, *(layer for experts in shapes.experts for layer in (experts.up, experts.down))]
    for shape in dict.fromkeys(narrowed(trial, shape) for shape in layers if not shape.is_precise):
        _check_layer(trial, shape)
    if shapes.experts:
        _check_experts(trial)


def _check_layer(trial: Trial, shape: LinearShape) -> None:
    """The reference gets its input rounded, so the two differ only by the order of their sums."""
    x, parts = trial.noise(ROW_COUNTS[0], shape.inputs), random_layer(trial, shape, torch.bfloat16)
    theirs = expected_outputs(trial, shape, parts, x.bfloat16().float())
    matrix, together = cast(Bfloat16Matmuls, trial.kernels).pack_bfloat16(parts), None
    for count in ROW_COUNTS:
        case, out = f"{count} rows by a layer of [{shape.outputs}, {shape.inputs}]", trial.blank(count, shape.outputs)
        multiply(trial.kernels, shape, count, trial.buffer_of(x[-count:]), matrix, out)
        ours = trial.live_rows(out, case)
        trial.expect_close(ours, theirs[-count:], case)
        together = ours if together is None else together
        trial.expect_same(ours, together[-count:], f"{case}, against {ROW_COUNTS[0]} rows")


def _check_experts(trial: Trial) -> None:
    """Their arithmetic is that of any layer. What is theirs alone is that each has its own run of the rows."""
    down = LinearShape(EXPERT_WIDTH, EXPERT_WIDTH, bias=True)
    layers: list[list[list[Weight]]] = [
        [random_layer(trial, shape, torch.bfloat16) for _ in range(2)]
        for shape in (replace(down, activation="silu"), down)
    ]
    rows, x = Count(ROW_COUNTS[0]), trial.noise(ROW_COUNTS[0], EXPERT_WIDTH).bfloat16().float()
    routes = Routes(trial.ints(list(islice(cycle([[0], [1], [1]]), len(x)))), torch.ones(len(x), 1))

    def run(kernels: Any, pack: Any) -> torch.Tensor:
        out = trial.blank(len(x), EXPERT_WIDTH)
        kernels.run_experts(rows, x, routes, 0, *(pack(layer, len(layer)) for layer in layers), "silu", out)
        return trial.live_rows(out, "two experts")

    ours = run(trial.kernels, cast(Bfloat16Matmuls, trial.kernels).pack_bfloat16_experts)
    trial.expect_close(ours, run(trial.reference, trial.reference.pack_experts), "two experts", EXPERT_PRECISION)

"""Copying dense layers into the panels that `bfloat16_tile` describes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.bfloat16_matmuls import Multiplier
from headrace.kernels.cpu.codegen.bfloat16_tile import GROUP
from headrace.kernels.cpu.ops.packing import Pack, plan_packing
from headrace.kernels.cpu.pages import Arena
from headrace.kernels.layer_weights import Weight


@dataclass(frozen=True)
class Bfloat16Matrix:
    """Its fields mean what those of `PackedMatrix` do."""

    weights: Tensor
    bias: Tensor | None
    multiplier: Multiplier
    panels: int
    outputs: int
    inputs: int
    gated: bool
    num_experts: int = 0


def plan_bfloat16_packing(
    parts: Sequence[Weight], multiplier: Multiplier, arena: Arena
) -> tuple[Bfloat16Matrix, list[Pack]]:
    """An empty matrix and the ops that fill it. A pair of weights lies where a float32 layer has one weight."""
    if len(shapes := {part.matrix.shape for part in parts}) != 1:
        raise ValueError(f"expected matrices of one shape, got {[list(shape) for shape in shapes]}")
    words, ops = plan_packing([Weight(_as_pairs(part.matrix), part.bias) for part in parts], arena)
    outputs, inputs = parts[0].matrix.shape
    return Bfloat16Matrix(words.weights, words.bias, multiplier, words.panels, outputs, inputs, words.gated), ops


def _as_pairs(matrix: Tensor) -> Tensor:
    rounded = matrix.detach().to(torch.bfloat16)
    if padding := -matrix.shape[-1] % GROUP:
        rounded = functional.pad(rounded, (0, padding))
    return rounded.contiguous().view(torch.float32)

"""Checks of the kernels that treat each row by itself."""

from typing import Any

import torch
from torch import Tensor

from headrace.kernels.interface import Count, Kernels
from headrace.kernels.selftest.shapes import Shapes
from headrace.kernels.selftest.trial import Trial

NUM_ROWS = 5


def check_add_rms_norm(trial: Trial, shapes: Shapes) -> None:
    weight = 1 + trial.noise(shapes.hidden_size, dtype=torch.float32) / 4
    # The first row is small enough for eps to count, and the second's squares would overflow float16.
    sizes = torch.tensor([shapes.norm_eps**0.5, 300, *[1] * (NUM_ROWS - 2)], device=weight.device)[:, None]
    deltas, residuals = ((trial.noise(NUM_ROWS, shapes.hidden_size) * sizes).to(trial.kernels.dtype) for _ in range(2))

    def run(kernels: Kernels[Any, Any], count: int, adds: bool, case: str) -> Tensor:
        residual, out = trial.buffer_of(residuals[-count:]), trial.blank(count, shapes.hidden_size)
        delta = trial.buffer_of(deltas[-count:]) if adds else None
        kernels.add_rms_norm(Count(count), delta, residual, weight, shapes.norm_eps, out)
        return torch.stack([trial.live_rows(residual, case), trial.live_rows(out, case)], dim=1)

    for adds in (True, False):
        case = f"rows of {shapes.hidden_size} {'with' if adds else 'without'} a delta"
        together, alone = (run(trial.kernels, count, adds, case) for count in (NUM_ROWS, 1))
        theirs = run(trial.reference, NUM_ROWS, adds, case)
        trial.expect_close(together, theirs, case)
        trial.expect_close(alone, theirs[-1:], case)
        trial.expect_same(alone, together[-1:], case)


def check_gather(trial: Trial, shapes: Shapes) -> None:
    for width in sorted({shapes.hidden_size, *(shape.num_heads * shape.head_dim for shape in shapes.attentions)}):
        x = trial.noise(NUM_ROWS, width)
        for indices in ([NUM_ROWS - 1], [2, NUM_ROWS - 1, 0, 2]):
            case = f"{len(indices)} rows of {width}"
            out = trial.blank(len(indices), width)
            trial.kernels.gather(Count(len(indices)), trial.ints(indices), x, out)
            trial.expect_close(trial.live_rows(out, case), x[trial.ints(indices)], case)
